/* Does an fo_mirror. A block of a few rows moves and is transposed in registers, 16 bytes at a
 * time. */
#pragma once

#include "core/symmetric.h"
#include "formats/formats.h"

typedef union __attribute__((aligned(FO_MIRROR_BYTES), may_alias)) {
    uint16_t halves[8];
    float floats[4];
    double doubles[2];
} mirror_row;

#ifdef __CUDACC__
#define MOVE_ROW(to, from) (*(uint4 *)(to) = *(const uint4 *)(from))
#else
#define MOVE_ROW(to, from) (*(mirror_row *)(to) = *(const mirror_row *)(from))
#endif

/* In these `bytes` is a constant. */
FO_INLINE void transpose_element(int bytes, mirror_row *to, const mirror_row *from, int i, int j) {
    if (bytes == 2) to[i].halves[j] = from[j].halves[i];
    else if (bytes == 4) to[i].floats[j] = from[j].floats[i];
    else to[i].doubles[j] = from[j].doubles[i];
}

FO_INLINE void transpose_block(int bytes, mirror_row *to, const mirror_row *from) {
#if !defined(__CUDACC__) && !defined(__clang__)
    /* gcc would move halves one by one. Each round interleaves the upper rows with the lower. */
    if (bytes == 2) {
        typedef uint16_t row __attribute__((vector_size(FO_MIRROR_BYTES)));
        const row first_halves = {0, 8, 1, 9, 2, 10, 3, 11};
        row rows[8], next[8];
        FO_EACH (i, 8) memcpy(&rows[i], &from[i], sizeof(row));
        FO_EACH (round, 3) {
            FO_EACH (i, 8)
                next[i] = __builtin_shuffle(rows[i / 2], rows[i / 2 + 4],
                                            i % 2 ? first_halves + 4 : first_halves);
            FO_EACH (i, 8) rows[i] = next[i];
        }
        FO_EACH (i, 8) memcpy(&to[i], &rows[i], sizeof(row));
        return;
    }
#endif
    FO_EACH (i, FO_MIRROR_BYTES / bytes)
        FO_EACH (j, FO_MIRROR_BYTES / bytes) transpose_element(bytes, to, from, i, j);
}

FO_INLINE void store_mirrored(int bytes, const fo_mirror *work, char *to, const mirror_row *block,
                              double diagonal) {
    FO_EACH (i, FO_MIRROR_BYTES / bytes) {
        mirror_row row = block[i];
        if (diagonal != 0 && bytes == 8) row.doubles[i] += diagonal;
        if (diagonal != 0 && bytes == 4) row.floats[i] += (float)diagonal;
        if (diagonal != 0 && bytes == 2)
            row.halves[i] = encode_nearest(work->format, decode_half(work->format, row.halves[i]) +
                                                             (float)diagonal);
        MOVE_ROW(to + (int64_t)i * work->side * bytes, &row);
    }
}

FO_INLINE void mirror_block(int bytes, const fo_mirror *work, int64_t matrix, int64_t row,
                            int64_t column) {
    if (row > column || column >= FO_MIRROR_BLOCKS(work, bytes)) return;
    const int64_t line = (int64_t)work->side * bytes, first = matrix * work->side * line;
    const int64_t above = first + (row * work->side + column) * FO_MIRROR_BYTES,
                  below = first + (column * work->side + row) * FO_MIRROR_BYTES;
    mirror_row upper[8], lower[8];
    FO_EACH (i, FO_MIRROR_BYTES / bytes) MOVE_ROW(&upper[i], work->source + above + i * line);
    if (row == column) {
        FO_EACH (i, FO_MIRROR_BYTES / bytes)
            FO_EACH (j, FO_MIRROR_BYTES / bytes)
                if (j < i) transpose_element(bytes, upper, upper, i, j);
    }
    transpose_block(bytes, lower, upper);
    FO_EACH (i, FO_MIRROR_TARGETS) {
        const fo_mirror_target *target = &work->targets[i];
        if (!target->data) continue;
        if (row == column)
            store_mirrored(bytes, work, target->data + above, upper, target->diagonal);
        if (row < column && target->upper)
            store_mirrored(bytes, work, target->data + above, upper, 0);
        if (row < column && target->lower)
            store_mirrored(bytes, work, target->data + below, lower, 0);
    }
}

/* Member `member` of `members` does its share of a tile. */
FO_INLINE void mirror_tile_of(int bytes, const fo_mirror *work, int64_t tile, int member,
                              int members) {
    const int64_t tiles = FO_MIRROR_TILES(work, bytes), column = tile % tiles,
                  row = tile / tiles % tiles;
    FO_NO_UNROLL
    for (int i = member; row <= column && i < FO_MIRROR_TILE * FO_MIRROR_TILE; i += members)
        mirror_block(bytes, work, tile / tiles / tiles,
                     row * FO_MIRROR_TILE + i / 8 % FO_MIRROR_TILE,
                     column * FO_MIRROR_TILE + i / (8 * FO_MIRROR_TILE) * 8L + i % 8);
}

FO_INLINE void mirror_tile(const fo_mirror *work, int64_t tile, int member, int members) {
    if (work->format == FO_F64) mirror_tile_of(8, work, tile, member, members);
    else if (work->format == FO_F32) mirror_tile_of(4, work, tile, member, members);
    else mirror_tile_of(2, work, tile, member, members);
}
