/* The closed list of compiled layouts. Kernels are compiled once for each, with FO_LAYOUT set. */
#pragma once

#define FO_LAYOUT_f32 0   /* all arrays fp32, no stage that costs work per element */
#define FO_LAYOUT_bf16 1  /* the same in bf16 */
#define FO_LAYOUT_mixed 2 /* anything else that is computed in fp32 */
#define FO_LAYOUT_f64 3
#define FO_LAYOUT_COUNT 4

#define FO_LAYOUTS(X, argument) \
    X(f32, argument) X(bf16, argument) X(mixed, argument) X(f64, argument)

#define FO_LAYOUT_ID_(name) FO_LAYOUT_##name
#define FO_LAYOUT_ID(name) FO_LAYOUT_ID_(name)

#ifdef FO_LAYOUT
#define FO_THIS_LAYOUT FO_LAYOUT_ID(FO_LAYOUT)
#define FO_DOUBLE (FO_THIS_LAYOUT == FO_LAYOUT_f64)
#define FO_PLAIN (FO_THIS_LAYOUT == FO_LAYOUT_f32 || FO_THIS_LAYOUT == FO_LAYOUT_bf16)
#else
#define FO_DOUBLE 0
#endif
