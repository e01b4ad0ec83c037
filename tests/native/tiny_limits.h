/* Limits so small that a handful of short tensors crosses every boundary of the CUDA back end. */
#pragma once

enum {
    FO_BLOCK_THREADS = 3,
    FO_MIN_CHUNK = 32,
    FO_MAX_CHUNK = 64,
    FO_ENOUGH_BLOCKS = 16,
    FO_SHORT_TABLE_BYTES = 560,
    FO_LONG_TABLE_BYTES = 592,
    FO_STRIP_ROWS = 8,
    FO_BATCH_ELEMENTS = 4096,
};
