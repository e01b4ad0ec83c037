/* Batches the matrices whose directions are orthogonalised between a rule's two passes. */
#include "rules/list.h"
#include "step/step.h"

enum { MOST_STEPS = 100, DIRECTION = FO_STATE + muon_state_count - 1 };
enum { ORIGINAL, MATCH_RMS_ADAMW, SPECTRAL_UNCLAMPED };

static double lr_scale(double adjustment, double rows, double columns) {
    if (adjustment == MATCH_RMS_ADAMW) return 0.2 * sqrt(fmax(rows, columns));
    return sqrt(adjustment == SPECTRAL_UNCLAMPED ? rows / columns : fmax(1.0, rows / columns));
}

fo_batch fo_batch_of(const fo_work *step, int32_t position, const fo_param *param,
                     fo_group *options) {
    const fo_view *view = &param->view[FO_PARAM];
    if (view->dims != 2)
        REFUSE(step, FO_BAD_TENSOR, position, "Muon takes only dense matrices, but its shape is %s",
               fo_shape_text(step, view->sizes, view->dims));
    for (int option = FO_OPTION(muon, a); option < FO_MAX_OPTIONS; option++)
        if (options->source[option])
            REFUSE(step, FO_BAD_OPTION, -1, "Muon's %s must be a number, not a CUDA tensor",
                   fo_option_name(fo_rules[FO_RULE_muon], option));
    muon_options *own = (muon_options *)&options->value[FO_COMMON_OPTIONS];
    if (!(own->ns_steps < MOST_STEPS))
        REFUSE(step, FO_BAD_OPTION, -1, "Number of steps must be less than %d, but ns_steps is %g",
               MOST_STEPS, own->ns_steps);
    own->lr_scale =
        lr_scale(own->adjust_lr, (double)param->whole_sizes[0], (double)param->whole_sizes[1]);
    return (fo_batch){.device = param->device,
                      .rows = view->sizes[0],
                      .columns = view->sizes[1],
                      .transposed = view->strides[0] < view->strides[1],
                      .is_double = view->format == FO_F64,
                      .shard = param->split ? position : -1,
                      .a = own->a,
                      .b = own->b,
                      .c = own->c,
                      .eps = own->eps,
                      .steps = own->ns_steps};
}

bool fo_same_batch(const fo_batch *a, const fo_batch *b) {
    return a->device == b->device && a->rows == b->rows && a->columns == b->columns &&
           a->transposed == b->transposed && a->is_double == b->is_double && a->a == b->a &&
           a->b == b->b && a->c == b->c && a->eps == b->eps && a->steps == b->steps;
}

bool fo_batch_is_full(const fo_table *table) {
    /* A CPU gains from a batch that stays in its cache, a GPU from one that fills it with work. */
    const int64_t most_elements = table->device->is_host ? 1 << 19 : 1 << 25;
    return table->split ||
           (table->tensors.count + 1) * table->batch.rows * table->batch.columns > most_elements;
}

/* The iteration runs in bf16, so that is all that a direction needs. fp64 kernels know no other
 * format. */
static int64_t direction_bytes(const fo_batch *batch) {
    return batch->rows * batch->columns * format_bytes(batch->is_double ? FO_F64 : FO_BF16);
}

/* The batches of a device take turns in one workspace. */
void fo_place_directions(const fo_work *step) {
    for (fo_table *first = step->tables; first; first = first->next) {
        if (!first->batch.device || first->batch.workspace) continue;
        int64_t bytes = 256;
        for (const fo_table *table = first; table; table = table->next) {
            const int64_t needed = direction_bytes(&table->batch) * table->tensors.count;
            if (table->batch.device == first->device && needed > bytes)
                bytes = (needed + 255) / 256 * 256;
        }
        char *workspace =
            SERVICE(step, allocate, first->device, (size_t)bytes * FO_WORKSPACE_PARTS);
        for (fo_table *table = first; table; table = table->next) {
            if (table->batch.device != first->device) continue;
            table->batch.workspace = workspace;
            table->batch.part_bytes = bytes;
            table->batch.count = table->tensors.count;
            for (int32_t i = 0; i < table->tensors.count; i++) {
                fo_tensor *tensor = &table->tensors.items[i];
                tensor->data[DIRECTION] = workspace + i * direction_bytes(&table->batch);
                tensor->format[DIRECTION] = table->batch.is_double ? FO_F64 : FO_BF16;
                tensor->arrays |= FO_BIT(DIRECTION);
            }
        }
    }
}
