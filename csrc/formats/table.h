/* The one table of storage formats and their traits. */
#pragma once

#include "fused_optim/rules.h"
#include "lanes/compiler.h"

/* int8 state has a scale for each block of this many elements. */
enum { FO_INT8_BLOCK = 8 };

/* Each row has: its name; bytes an element; epsilon; and the elements that share a scale. */
// clang-format off
#define FO_FORMATS(X) \
    X(FO_F64, "float64", 8, 0x1p-52, 1) \
    X(FO_F32, "float32", 4, 0x1p-23, 1) \
    X(FO_BF16, "bfloat16", 2, 0x1p-7, 1) \
    X(FO_F16, "float16", 2, 0x1p-10, 1) \
    X(FO_INT8, "int8", 1, 0x1p-7, FO_INT8_BLOCK)
// clang-format on

/* Chains of comparisons, which fold for a constant and need no table in a GPU's memory. Each names
 * only the formats that differ from its last value. */
// NOLINTBEGIN(bugprone-macro-parentheses, misc-redundant-expression, bugprone-branch-clone)
#define FO_BYTES(id, name, bytes, epsilon, block) bytes != 2 && format == id ? bytes:
#define FO_EPSILON(id, name, bytes, epsilon, block) format == id ? epsilon:
#define FO_BLOCK(id, name, bytes, epsilon, block) block > 1 && format == id ? block:
FO_INLINE int format_bytes(int format) { return FO_FORMATS(FO_BYTES) 2; }
FO_INLINE double format_epsilon(int format) { return FO_FORMATS(FO_EPSILON) 0; }
FO_INLINE int format_block(int format) { return FO_FORMATS(FO_BLOCK) 1; }
// NOLINTEND(bugprone-macro-parentheses, misc-redundant-expression, bugprone-branch-clone)
