/* Runs every elementwise rule and format through the C API on the instruction set named by the
 * argument, and prints a hash of each result. All instruction sets must print the same. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fused_optim/job.h"

enum { SIZE = 1037, STEPS = 4 };

static void run_serially(int64_t count, int64_t grain, fo_range_function run, void *context) {
    run(context, 0, count);
}

static uint32_t next_random(uint32_t *state) {
    return (*state = *state * 1664525U + 1013904223U) >> 8;
}

/* Numbers from 0.5 to 1. */
static void fill(void *data, fo_format format, uint32_t *random) {
    for (int i = 0; i < SIZE; i++) {
        const uint32_t fraction = next_random(random);
        if (format == FO_F64) ((double *)data)[i] = 0.5 + fraction * 0x1p-25;
        else if (format == FO_F32) ((float *)data)[i] = 0.5F + (float)fraction * 0x1p-25F;
        else
            ((uint16_t *)data)[i] =
                format == FO_BF16 ? 0x3F00 | fraction >> 17 : 0x3800 | fraction >> 14;
    }
}

typedef struct {
    fo_format param, state;
    int other;  /* one more array, or 0 */
    int states; /* how many */
    bool stochastic;
} storage;

static uint64_t run_rule(const fo_backend *backend, int rule, storage as) {
    double arrays[FO_ARRAYS][SIZE] = {{0}};
    float counters[FO_OPERANDS] = {[FO_SCALAR] = 0.5F, 0.5F};
    uint32_t random = 1;
    const bool int8 = as.state == FO_INT8;
    fo_tensor tensor = {.size = SIZE,
                        .arrays = ((1U << (FO_STATE + as.states)) - 1) | 1U << as.other};
    for (int array = 0; array < FO_ARRAYS; array++) {
        if (!(tensor.arrays >> array & 1)) continue;
        tensor.data[array] = arrays[array];
        tensor.format[array] = array < FO_STATE || array == FO_MASTER ? as.param
                               : array < FO_ACCUMULATOR && !int8      ? as.state
                                                                      : FO_F32;
        fill(arrays[array], tensor.format[array], &random);
    }
    uint8_t scale_bytes[FO_MAX_STATES][SIZE / 8];
    memset(scale_bytes, 126, sizeof scale_bytes);
    fo_scales scales = {{0}};
    for (int state = 0; int8 && state < as.states; state++) {
        tensor.size = SIZE / 8 * 8L;
        tensor.format[FO_STATE + state] = FO_INT8;
        tensor.blocked |= 1U << (FO_STATE + state);
        scales.of_state[state] = scale_bytes[state];
        /* Positive and finite: the sign of a NaN differs between machines. */
        for (int i = 0; i < SIZE; i++)
            ((uint8_t *)arrays[FO_STATE + state])[i] = 1 + next_random(&random) % 127;
    }
    for (int i = FO_ARRAYS; i < FO_OPERANDS; i++) tensor.data[i] = &counters[i];
    fo_group group = {.value = {[FO_LR] = 0.01, [FO_WEIGHT_DECAY] = 0.1},
                      .stochastic_rounding = as.stochastic};
    for (int option = FO_COMMON_OPTIONS; option < FO_MAX_OPTIONS; option++)
        group.value[option] =
            option == FO_COMMON_OPTIONS && strcmp(fo_rules[rule]->name, "ftrl") == 0 ? -0.5 : 0.5;

    fo_job job = {.backend = backend,
                  .runtime = {run_serially},
                  .rule = rule,
                  .tensor_count = 1,
                  .group_count = 1,
                  .scales_count = 1,
                  .scales = &scales,
                  .tensors = &tensor,
                  .groups = &group,
                  .stages = {.accumulation_steps = as.other == FO_ACCUMULATOR ? 2 : 0,
                             .ema_decay = as.other == FO_AVERAGE ? 0.5 : 0}};
    job.host_memory = malloc(fo_memory_needed(&job).host_bytes);
    for (int i = 0; i < STEPS; i++)
        if (fo_begin(&job) || fo_prepare(&job) || fo_update(&job)) abort();
    if (!fo_measure_gradients(&job)) abort(); /* no stage has asked for room for a norm */
    free(job.host_memory);

    uint64_t hash = 0;
    const size_t bytes = sizeof arrays;
    for (size_t i = 0; i < bytes; i++)
        hash = hash * 1099511628211U + ((const unsigned char *)arrays)[i];
    for (int i = 0; i < FO_MAX_STATES * (SIZE / 8); i++)
        hash = hash * 1099511628211U + ((const uint8_t *)scale_bytes)[i];
    return hash;
}

static void print_hash(const fo_backend *backend, int rule, storage as) {
    printf("%s %d %d %d %d %llx\n", fo_rules[rule]->name, as.param, as.state, as.other, as.states,
           (unsigned long long)run_rule(backend, rule, as));
}

/* With just their usual states, these rules have loops of their own for many mixes of formats. */
static void print_mixes(const fo_backend *backend, int rule) {
    const char *name = fo_rules[rule]->name;
    const int states = strcmp(name, "adam") == 0                               ? 2
                       : strcmp(name, "sgd") == 0 || strcmp(name, "lion") == 0 ? 1
                                                                               : 0;
    const fo_format formats[] = {FO_F32, FO_BF16, FO_INT8};
    const int others[] = {0, FO_ACCUMULATOR, FO_AVERAGE, FO_MASTER};
    for (int param = 0; states && param < 2; param++)
        for (int state = 0; state < 3; state++)
            for (int other = 0; other < (formats[param] == FO_BF16 ? 4 : 3); other++)
                print_hash(backend, rule,
                           (storage){formats[param], formats[state], others[other], states, true});
}

int main(int count, char **arguments) {
    const fo_backend *backend = count == 2 ? fo_cpu_backend(arguments[1]) : NULL;
    if (!backend) return 1;
    for (int rule = 0; rule < fo_rule_count; rule++) {
        if (fo_rules[rule]->kind != FO_ELEMENTWISE) continue;
        for (fo_format format = FO_F32; format <= FO_F16; format++) {
            print_hash(backend, rule, (storage){format, format, 0, FO_MAX_STATES});
            if (format != FO_F64 && !(fo_rules[rule]->traits & FO_ROW_STATE))
                print_hash(backend, rule, (storage){format, FO_INT8, 0, FO_MAX_STATES});
        }
        print_mixes(backend, rule);
    }
    return 0;
}
