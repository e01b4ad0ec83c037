/* Checks one parameter's operands against each other, and enters them in a table. Nothing that
 * passes can lead a kernel astray. */
#include "step/step.h"

typedef struct {
    fo_work *step;
    fo_table *table;
    int32_t position;
    fo_param *param;
    fo_tensor *tensor;
    unsigned
        plain; /* the operands left that are single numbers, or arrays in the parameter's shape */
} entering;

#define FAIL(at, operand, format, ...)                              \
    REFUSE((at)->step, FO_BAD_TENSOR, (at)->position, "%s " format, \
           fo_operand_text((at)->step, (at)->table->rule, (int)(operand)), ##__VA_ARGS__)

static const char *dtype_text(const entering *at, const fo_view *view) {
#define X(id, name, bytes, epsilon, block) [id] = (name),
    static const char *const names[] = {FO_FORMATS(X)};
#undef X
    return fo_text(at->step, "%s%s", view->is_complex ? "complex " : "", names[view->format]);
}

static inline bool equal(const int64_t *a, const int64_t *b, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (a[i] != b[i]) return false;
    return true;
}

static inline void check_shape(const entering *at, int operand, const int64_t *sizes,
                               int32_t dims) {
    const fo_view *view = &at->param->view[operand];
    if (view->dims != dims || !equal(view->sizes, sizes, dims))
        FAIL(at, operand, "has shape %s, but the parameter needs %s",
             fo_shape_text(at->step, view->sizes, view->dims),
             fo_shape_text(at->step, sizes, dims));
}

static inline void check_dtype(const entering *at, int operand) {
    const fo_view *view = &at->param->view[operand], *param = &at->param->view[FO_PARAM];
    bool fits = view->is_complex == param->is_complex && format_block(view->format) == 1 &&
                (view->format == FO_F64) == (param->format == FO_F64);
    if (operand == FO_MASTER) fits &= view->format == (param->format == FO_F16 ? FO_F32 : FO_BF16);
    if (!fits)
        FAIL(at, operand, "has dtype %s, which does not go with the parameter's %s",
             dtype_text(at, view), dtype_text(at, param));
}

static inline void check_number(const entering *at, int operand) {
    const fo_view *view = &at->param->view[operand];
    if (view->is_complex || (view->format != FO_F32 && view->format != FO_F64))
        FAIL(at, operand, "has dtype %s, but must be float32 or float64", dtype_text(at, view));
    if (view->count != 1)
        FAIL(at, operand, "has shape %s, but must be a single number",
             fo_shape_text(at->step, view->sizes, view->dims));
}

static inline int64_t extent_key(const fo_view *view) {
    return (view->count * 2 + view->is_complex) * 8 + view->format;
}

/* In locals, since a store of a format could alias anything. */
static inline void enter_alike(const entering *at, unsigned arrays) {
    const fo_view *views = at->param->view;
    const int64_t key = extent_key(&views[FO_PARAM]);
    const uint8_t format = views[FO_PARAM].format;
    const unsigned written = at->table->written;
    fo_tensor *tensor = at->tensor;
    uint64_t of_written = at->step->hashes.written, of_read = at->step->hashes.read;
    EACH_BIT (array, arrays) {
        void *data = tensor->data[array] = views[array].data;
        tensor->format[array] = format;
        if (written & FO_BIT(array)) hash_range(&of_written, data, key);
        else hash_range(&of_read, data, key);
    }
    at->step->hashes.written = of_written;
    at->step->hashes.read = of_read;
}

/* `place` differs from `operand` only for the states of rows and columns. */
static inline void enter(const entering *at, int operand, int place) {
    const fo_view *view = &at->param->view[operand];
    range_hashes *hashes = &at->step->hashes;
    at->tensor->data[place] = view->data;
    at->tensor->format[place] = view->format;
    at->table->offloads |= view->is_offloaded;
    hash_range(at->table->written & FO_BIT(operand) ? &hashes->written : &hashes->read, view->data,
               extent_key(view));
}

static void add_blocked(entering *at, int operand, const fo_rule *rule) {
    const fo_view *view = &at->param->view[operand];
    if ((rule->traits & FO_ROW_STATE) || rule->kind == FO_EXTERNAL_DIRECTION ||
        at->param->view[FO_PARAM].format == FO_F64)
        FAIL(at, operand, "is int8, which needs an elementwise rule and at most float32 weights");
    const int which = FO_SCALES + operand - FO_STATE;
    const fo_view *param = &at->param->view[FO_PARAM], *scales = &at->param->view[which];
    check_shape(at, operand, param->sizes, param->dims);
    if (param->is_complex || param->count % FO_INT8_BLOCK != 0)
        FAIL(at, operand, "is int8, which needs real weights in whole blocks of 8");
    if (scales->count != param->count / FO_INT8_BLOCK)
        FAIL(at, which, "has shape %s, but must have one element for each 8 of the parameter's %s",
             fo_shape_text(at->step, scales->sizes, scales->dims),
             fo_shape_text(at->step, param->sizes, param->dims));
    if (view->order != FO_ROW_MAJOR)
        SERVICE(at->step, make_dense, operand, &at->param->view[operand]);
    if (scales->order != FO_ROW_MAJOR)
        SERVICE(at->step, make_dense, which, &at->param->view[which]);
    if ((uintptr_t)view->data % FO_INT8_BLOCK != 0)
        FAIL(at, operand, "is int8, and must start at a multiple of 8 bytes; clone it");
    if (!at->tensor->blocked) {
        at->tensor->scales = at->table->scales.count;
        *APPEND(at->step, at->table->scales) = (fo_scales){0};
    }
    at->table->scales.items[at->tensor->scales].of_state[operand - FO_STATE] = scales->data;
    hash_range(&at->step->hashes.written, scales->data, scales->count);
    at->tensor->blocked |= FO_BIT(operand);
    at->plain &= ~FO_BIT(operand);
    enter(at, operand, operand);
}

static fo_zero_grad zero_grad(const fo_rule *rule, const fo_group *options) {
    const bool matters = is_set(options, FO_WEIGHT_DECAY) ||
                         (rule->zero_grad_unless && is_set(options, rule->zero_grad_unless));
    return matters ? FO_ZERO_MATTERS : rule->zero_grad;
}

static void add_sparse(entering *at, const fo_rule *rule) {
    const fo_view *param = &at->param->view[FO_PARAM];
    check_shape(at, FO_GRAD, param->sizes, param->dims);
    check_dtype(at, FO_GRAD);
    fo_sparse sparse = fo_sort_entries(at->step, at->position, at->param);
    const bool splits_blocks = at->tensor->blocked && sparse.width % FO_INT8_BLOCK != 0;
    if (splits_blocks && (rule->traits & FO_SKIPS_ABSENT_ROWS))
        FAIL(at, FO_GRAD, "has rows of %d, but with int8 state they must be a multiple of 8",
             (int)sparse.width);
    if (splits_blocks || param->count == 0) {
        SERVICE(at->step, make_dense, FO_GRAD, &at->param->view[FO_GRAD]);
        return;
    }
    sparse.zero_grad = zero_grad(rule, &at->table->groups.items[at->tensor->group]);
    *APPEND(at->step, at->table->sparse) = sparse;
    at->tensor->sparse = at->table->sparse.count;
    at->tensor->data[FO_GRAD] = at->param->view[FO_GRAD].data;
    at->tensor->format[FO_GRAD] = param->format == FO_F64 ? FO_F64 : FO_F32;
    at->plain &= ~FO_BIT(FO_GRAD);
}

static void add_lines(entering *at, const fo_rule *rule) {
    const fo_view *param = &at->param->view[FO_PARAM];
    const int lines = rule->traits & FO_COLUMN_STATE ? 2 : 1;
    if (at->param->split && lines == 2)
        FAIL(at, FO_PARAM, "is sharded, but this optimizer takes means over whole columns");
    if (param->dims < 2 || !(at->plain & FO_BIT(FO_STATE))) return;
    const int64_t columns = param->sizes[param->dims - 1];
    if (param->count && columns != at->param->whole_sizes[param->dims - 1])
        FAIL(at, FO_PARAM, "is sharded along its rows, but this optimizer takes their means");
    at->tensor->form = FO_UNIT_MATRICES;
    if (param->sizes[param->dims - 1] == 1 && param->sizes[param->dims - 2] == 1) return;
    int64_t *shape = SERVICE(at->step, allocate, NULL, (size_t)param->dims * sizeof *shape);
    for (int which = 0; which < lines; which++) {
        const int operand = FO_STATE + which;
        memcpy(shape, param->sizes, (size_t)param->dims * sizeof *shape);
        shape[param->dims - 1 - which] = 1;
        check_dtype(at, operand);
        check_shape(at, operand, shape, param->dims);
        if (at->param->view[operand].order != FO_ROW_MAJOR)
            SERVICE(at->step, make_dense, operand, &at->param->view[operand]);
        at->plain &= ~FO_BIT(operand);
        at->tensor->arrays &= ~FO_BIT(operand);
        if (param->count == 0) continue;
        at->tensor->form = FO_MATRICES;
        enter(at, operand, FO_STORED_ROWS + which);
    }
    if (!at->tensor->sparse) return;
    fo_sparse *sparse = &at->table->sparse.items[at->tensor->sparse - 1];
    sparse->splits_rows = lines == 2 || sparse->width % columns != 0;
    /* A row that moves may move as a whole, the elements without an entry too. */
    if (lines == 1 && sparse->splits_rows) sparse->zero_grad = FO_ZERO_MATTERS;
}

/* Enters the operands that are not arrays in the parameter's shape. */
__attribute__((noinline)) static void add_unusual(entering *at, const fo_rule *rule) {
    const fo_view *views = at->param->view;
    if (views[FO_PARAM].is_complex &&
        ((rule->traits & FO_ROW_STATE) || rule->kind == FO_EXTERNAL_DIRECTION))
        FAIL(at, FO_PARAM, "is complex, which this optimizer does not support");
    EACH_BIT (operand, at->plain & (FO_BIT(FO_ACCUMULATOR) - FO_BIT(FO_STATE)))
        if (format_block(views[operand].format) > 1) add_blocked(at, (int)operand, rule);
    if (at->param->sparse) add_sparse(at, rule);
    if (rule->traits & FO_ROW_STATE) add_lines(at, rule);
}

/* Joins neighbouring axes that every array walks as one. A dimension of -1 is a complex pair. */
static void add_axis(const entering *at, int32_t dim) {
    const fo_view *views = at->param->view;
    const int64_t parts = views[FO_PARAM].is_complex ? 2 : 1;
    fo_axis axis = {dim < 0 ? parts : views[FO_PARAM].sizes[dim]};
    EACH_BIT (array, at->plain & (FO_BIT(FO_ARRAYS) - 1))
        axis.stride[array] = dim < 0 ? 1 : views[array].strides[dim] * parts;
    const int32_t count = at->table->axes.count - at->tensor->first_axis;
    const int32_t kept_apart = at->tensor->form == FO_MATRICES ? 2 : 0;
    if (count >= kept_apart && axis.size == 1) return;
    fo_axis *last = count > kept_apart ? &at->table->axes.items[at->table->axes.count - 1] : NULL;
    for (int array = 0; last && array < FO_ARRAYS; array++)
        if (axis.stride[array] != last->stride[array] * last->size) last = NULL;
    if (last) last->size *= axis.size;
    else *APPEND(at->step, at->table->axes) = axis;
}

/* Elements are numbered in the order of the parameter's memory, unless something needs them row by
 * row. */
__attribute__((noinline)) static void add_axes(const entering *at, bool row_by_row) {
    const fo_view *param = &at->param->view[FO_PARAM];
    int32_t *order = SERVICE(at->step, allocate, NULL, ((size_t)param->dims + 1) * sizeof *order);
    for (int32_t i = 0; i < param->dims; i++) {
        const int32_t dim = param->dims - 1 - i;
        int32_t place = i;
        for (; place && !row_by_row && param->strides[order[place - 1]] > param->strides[dim];
             place--)
            order[place] = order[place - 1];
        order[place] = dim;
    }
    at->tensor->first_axis = at->table->axes.count;
    if (param->is_complex) add_axis(at, -1);
    for (int32_t i = 0; i < param->dims; i++) add_axis(at, order[i]);
    /* Each at least doubles the size, so they fit. */
    at->tensor->axis_count = (uint8_t)(at->table->axes.count - at->tensor->first_axis);
    at->step->hashes.any_strided |= at->tensor->strided != 0;
    hash_range(&at->step->hashes.written, NULL, at->tensor->strided);
}

void fo_add_param(fo_work *step, fo_table *table, int32_t position, fo_param *param) {
    const fo_rule *rule = fo_rules[table->rule];
    const fo_view *views = param->view, *weight = &views[FO_PARAM];
    fo_tensor *tensor = APPEND(step, table->tensors);
    *APPEND(step, table->positions) = position;
    *tensor = (fo_tensor){.size = weight->is_complex ? 2 * weight->count : weight->count,
                          .group = table->groups.count - 1,
                          .arrays = param->operands & (FO_BIT(FO_ARRAYS) - 1)};
    entering at = {step, table, position, param, tensor, param->operands};
    bool unusual = param->sparse || weight->is_complex || (rule->traits & FO_ROW_STATE);
    EACH_BIT (array, tensor->arrays & ~param->alike)
        unusual |= format_block(views[array].format) > 1;
    if (unusual) add_unusual(&at, rule);

    const bool row_by_row = tensor->form == FO_MATRICES || tensor->blocked || tensor->sparse ||
                            (table->batch.group && !table->batch.in_memory_order);
    /* Nearly always these are all the arrays, and there is nothing to check. */
    const bool is_dense = weight->order == FO_ROW_MAJOR && format_block(weight->format) == 1;
    const unsigned alike =
        is_dense ? at.plain & (param->alike | FO_BIT(FO_PARAM)) & ~FO_BIT(FO_MASTER) : 0;
    enter_alike(&at, alike);
    EACH_BIT (array, at.plain & (FO_BIT(FO_ARRAYS) - 1) & ~alike) {
        const fo_view *view = &views[array];
        check_dtype(&at, (int)array);
        check_shape(&at, (int)array, weight->sizes, weight->dims);
        /* Whether element i of its memory is element i of the tensor. */
        const bool dense = row_by_row || weight->order == FO_ROW_MAJOR
                               ? view->order == FO_ROW_MAJOR
                               : weight->order == FO_PERMUTED &&
                                     equal(view->strides, weight->strides, weight->dims);
        if (!dense && weight->count) tensor->strided |= FO_BIT(array);
        enter(&at, (int)array, (int)array);
    }
    EACH_BIT (number, at.plain & ~(FO_BIT(FO_ARRAYS) - 1)) {
        check_number(&at, (int)number);
        enter(&at, (int)number, (int)number);
    }
    if (tensor->strided || tensor->form == FO_MATRICES) add_axes(&at, row_by_row);
}
