/* A back end's task between matrix products: it completes symmetric matrices from their upper
 * triangles, and copies them to where they are needed next. */
#pragma once

#include "fused_optim/rules.h"

enum { FO_MIRROR_BYTES = 16, FO_MIRROR_TARGETS = 3 };

typedef struct {
    char *data; /* NULL if unused; it may be the source */
    bool upper, lower;
    double diagonal; /* is added */
} fo_mirror_target;

/* All are as many dense matrices, aligned to 16 bytes. A row is a whole number of 16 bytes. */
typedef struct {
    const char *source;
    fo_mirror_target targets[FO_MIRROR_TARGETS];
    int64_t tiles; /* in all */
    int32_t side, format;
} fo_mirror;

/* Blocks along one side. */
#define FO_MIRROR_BLOCKS(work, bytes) ((work)->side / (FO_MIRROR_BYTES / (bytes)))

/* Work comes in tiles of blocks. On a GPU a tile's rows of 8 blocks read whole cache lines, and a
 * warp's 4 such rows write whole sectors. */
enum { FO_MIRROR_TILE = 16 };
#define FO_MIRROR_TILES(work, bytes) \
    ((FO_MIRROR_BLOCKS(work, bytes) + FO_MIRROR_TILE - 1) / FO_MIRROR_TILE)
