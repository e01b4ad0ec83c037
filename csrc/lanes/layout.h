/* The closed list of compiled layouts. Kernels are compiled once for each, with FO_LAYOUT set. */
#pragma once

/* The first four have no stage that costs work per element. */
#define FO_LAYOUT_f32 0      /* all arrays fp32 */
#define FO_LAYOUT_bf16 1     /* all arrays bf16 */
#define FO_LAYOUT_f16 2      /* parameter and gradient fp16, state fp32 */
#define FO_LAYOUT_bf16plus 3 /* as bf16, with master bits or int8 state */
#define FO_LAYOUT_mixed 4    /* anything else that is computed in fp32 */
#define FO_LAYOUT_f64 5
#define FO_LAYOUT_COUNT 6

// clang-format off
#define FO_LAYOUTS(X, with) X(f32, with) X(bf16, with) X(f16, with) X(bf16plus, with) \
    X(mixed, with) X(f64, with)
// clang-format on

#define FO_LAYOUT_ID_(name) FO_LAYOUT_##name
#define FO_LAYOUT_ID(name) FO_LAYOUT_ID_(name)

#ifdef FO_LAYOUT
#define FO_THIS_LAYOUT FO_LAYOUT_ID(FO_LAYOUT)
#define FO_DOUBLE (FO_THIS_LAYOUT == FO_LAYOUT_f64)
#define FO_NO_ELEMENT_STAGES (FO_THIS_LAYOUT < FO_LAYOUT_mixed)
#define FO_MASTER_OR_INT8 \
    (FO_THIS_LAYOUT == FO_LAYOUT_bf16plus || FO_THIS_LAYOUT == FO_LAYOUT_mixed)
#else
#define FO_DOUBLE 0
#endif
