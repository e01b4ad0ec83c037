/* Refuses a step in which memory that is written is also used for something else: the result would
 * depend on the order of threads. */
#include <stdatomic.h>
#include <stdlib.h>

#include "step/step.h"

/* One operand's bytes, from its first to its last. */
typedef struct {
    uintptr_t begin, end;
    uintptr_t low, high; /* what it is sorted by: those, or their remainders by a period */
    const fo_table *table;
    int32_t tensor;
    uint8_t place;
    bool written;
} extent;

typedef LIST(extent) extent_list;

static const fo_tensor *tensor_of(const extent *x) { return &x->table->tensors.items[x->tensor]; }

static bool is_line(const fo_tensor *tensor, int place) {
    return tensor->form == FO_MATRICES && place >= FO_STORED_ROWS && place < FO_ACCUMULATOR;
}

/* The state that a batch keeps beside its tensors, if that is at this place. */
static const fo_view *moments_at(const fo_table *table, int32_t tensor, int place) {
    return tensor < table->moments.count && place == table->moments_operand
               ? &table->moments.items[tensor]
               : NULL;
}

static const void *data_at(const fo_table *table, int32_t index, int place) {
    const fo_tensor *tensor = &table->tensors.items[index];
    if (place >= FO_SCALES) return table->scales.items[tensor->scales].of_state[place - FO_SCALES];
    const fo_view *moments = moments_at(table, index, place);
    return moments ? moments->data : tensor->data[place];
}

static int axis_count(const extent *x) {
    return tensor_of(x)->strided & FO_BIT(x->place) ? tensor_of(x)->axis_count : 0;
}

static int64_t axis_size(const extent *x, int i) {
    return x->table->axes.items[tensor_of(x)->first_axis + i].size;
}

static int64_t axis_bytes(const extent *x, int i) {
    return x->table->axes.items[tensor_of(x)->first_axis + i].stride[x->place] *
           format_bytes(tensor_of(x)->format[x->place]);
}

/* How far an operand reaches along the axes whose stride is no multiple of `period`; 0 takes all.
 */
static int64_t reach(const extent *x, int64_t period) {
    const fo_tensor *tensor = tensor_of(x);
    const fo_view *moments = moments_at(x->table, x->tensor, x->place);
    if (moments) return moments->count * format_bytes(moments->format);
    if (x->place >= FO_SCALES) return tensor->size / FO_INT8_BLOCK;
    int64_t bytes = format_bytes(tensor->format[x->place]);
    if (x->place >= FO_ARRAYS) return bytes;
    if (is_line(tensor, x->place))
        return bytes * tensor->size / axis_size(x, x->place - FO_STORED_ROWS);
    if (!axis_count(x)) return bytes * tensor->size;
    for (int i = 0; i < axis_count(x); i++)
        if (period == 0 || axis_bytes(x, i) % period != 0)
            bytes += (axis_size(x, i) - 1) * axis_bytes(x, i);
    return bytes;
}

/* Each element is read before it is written, so a parameter may be its own gradient. */
static bool is_own_gradient(const fo_table *table, const fo_tensor *tensor) {
    bool same = tensor->data[FO_GRAD] == tensor->data[FO_PARAM] &&
                tensor->format[FO_GRAD] == tensor->format[FO_PARAM];
    for (int i = 0; same && i < tensor->axis_count; i++) {
        const fo_axis *axis = &table->axes.items[tensor->first_axis + i];
        same = axis->size == 1 || axis->stride[FO_GRAD] == axis->stride[FO_PARAM];
    }
    return same;
}

static extent_list extents_of(const fo_work *step, bool only_read) {
    extent_list all = {0};
    RESERVE(step, all, step->given->param_count * (only_read ? 1 : 5) + 1);
    for (const fo_table *table = step->tables; table; table = table->next) {
        for (int32_t i = 0; i < table->tensors.count; i++) {
            const fo_tensor *tensor = &table->tensors.items[i];
            const unsigned places = (FO_BIT(FO_OPERANDS) - 1) | tensor->blocked
                                                                    << (FO_SCALES - FO_STATE);
            EACH_BIT (place, places & (only_read ? ~table->written : ~0U)) {
                const void *data = data_at(table, i, (int)place);
                if (!data || (tensor->size == 0 && (place < FO_ARRAYS || place >= FO_SCALES)))
                    continue;
                if (place == FO_GRAD && (tensor->sparse || is_own_gradient(table, tensor)))
                    continue;
                extent *x = APPEND(step, all);
                *x = (extent){.table = table,
                              .tensor = i,
                              .place = (uint8_t)place,
                              .written = table->written & FO_BIT(place)};
                x->low = x->begin = (uintptr_t)data;
                x->high = x->end = x->begin + (uintptr_t)reach(x, 0);
            }
        }
    }
    return all;
}

static int64_t gcd(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static bool apart_modulo(const extent *a, const extent *b, int64_t period) {
    if (period == 0) return false;
    const int64_t gap = ((int64_t)(b->begin - a->begin) % period + period) % period;
    return reach(a, period) <= gap && gap + reach(b, period) <= period;
}

/* Views such as x[::2] and x[1::2], or two blocks of a matrix's columns, interleave without
 * touching. Modulo some stride, they then lie in separate intervals. */
static bool interleaved(const extent *a, const extent *b) {
    for (int i = -1; i < axis_count(a); i++) {
        for (int j = -1; j < axis_count(b); j++) {
            const int64_t of_a = i < 0 ? 0 : axis_bytes(a, i), of_b = j < 0 ? 0 : axis_bytes(b, j);
            if (apart_modulo(a, b, gcd(of_a, of_b))) return true;
        }
    }
    return false;
}

static const char *name_of(const fo_work *step, const extent *x) {
    const int shift = is_line(tensor_of(x), x->place) ? FO_STORED_ROWS - FO_STATE : 0;
    return fo_operand_text(step, x->table->rule, x->place - shift);
}

static int32_t position_of(const extent *x) { return x->table->positions.items[x->tensor]; }

static void check_pair(const fo_work *step, const extent *a, const extent *b) {
    if (!(a->written || b->written) || a->end <= b->begin || b->end <= a->begin ||
        interleaved(a, b))
        return;
    const int32_t first = position_of(a), second = position_of(b);
    if (a->place == FO_PARAM && b->place == FO_PARAM)
        fo_refuse(step, (fo_problem){FO_OVERLAP, first > second ? first : second,
                                     first > second ? second : first,
                                     "list each weight once: it overlaps in memory with "});
    fo_refuse(step, (fo_problem){FO_OVERLAP, second, first,
                                 fo_text(step, "%s overlaps in memory with %s of ",
                                         name_of(step, b), name_of(step, a))});
}

/* Each axis must step over all that those with shorter strides cover. */
static void check_self_overlap(const fo_work *step, const extent *x) {
    for (int i = 0; i < axis_count(x); i++) {
        int64_t covered = format_bytes(tensor_of(x)->format[x->place]);
        for (int j = 0; j < axis_count(x); j++)
            if (j != i && axis_bytes(x, j) <= axis_bytes(x, i))
                covered += (axis_size(x, j) - 1) * axis_bytes(x, j);
        if (axis_size(x, i) > 1 && axis_bytes(x, i) < covered)
            REFUSE(step, FO_OVERLAP, position_of(x),
                   "%s has elements that overlap in memory, as after expand(); clone it",
                   name_of(step, x));
    }
}

static int compare(const void *left, const void *right) {
    const extent *a = left, *b = right;
    return a->low == b->low ? a->place - b->place : a->low < b->low ? -1 : 1;
}

/* Sorts a cluster by remainders of its longest strides, so that the columns of a matrix fall apart
 * without a look at every pair. */
static bool fold(extent *cluster, int32_t count) {
    int64_t period = 0;
    for (const extent *x = cluster; x < cluster + count; x++) {
        int64_t longest = 0;
        for (int i = 0; i < axis_count(x); i++)
            if (axis_size(x, i) > 1 && axis_bytes(x, i) > longest) longest = axis_bytes(x, i);
        period = gcd(period, longest);
    }
    const uintptr_t origin = cluster->begin;
    for (extent *x = cluster; period && x < cluster + count; x++) {
        x->low = (x->begin - origin) % (uintptr_t)period;
        x->high = x->low + (uintptr_t)reach(x, period);
        if (x->high > (uintptr_t)period) x->low = 0; /* it wraps around, and may meet any other */
    }
    return period != 0;
}

/* True if the written extents are apart from all others by their ranges alone. */
static bool check_all(const fo_work *step, extent *all, int32_t count,
                      bool folded) { // NOLINT(misc-no-recursion)
    qsort(all, (size_t)count, sizeof *all, compare);
    bool apart = true;
    for (extent *first = all, *end; first < all + count; first = end) {
        bool any_written = false;
        uintptr_t high = first->high;
        for (end = first; end < all + count && end->low < high; end++) {
            any_written |= end->written;
            if (end->high > high) high = end->high;
        }
        if (end == first + 1 || !any_written) continue;
        apart = false;
        if (!folded && fold(first, (int32_t)(end - first))) {
            check_all(step, first, (int32_t)(end - first), true);
            continue;
        }
        for (const extent *a = first; a < end; a++)
            for (const extent *b = a + 1; b < end && b->low < a->high; b++) check_pair(step, a, b);
    }
    return apart;
}

/* Written ranges that were found to be apart: their beginnings in order, then their ends. */
typedef struct {
    range_hashes hashes;
    uint64_t last_use;
    size_t count;
    uintptr_t *bounds;
} disjoint_ranges;

/* Shared by all threads. One that finds it busy goes without, so none waits, even after a fork. */
enum { REMEMBERED = 16 };
static disjoint_ranges remembered[REMEMBERED];
static uint64_t uses;
static atomic_flag busy = ATOMIC_FLAG_INIT;

static bool touches(const disjoint_ranges *known, const extent *x) {
    size_t low = 0; /* branch-free: the comparisons are unpredictable */
    for (size_t count = known->count; count > 1; count -= count / 2)
        low += known->bounds[low + count / 2] < x->end ? count / 2 : 0;
    return known->count && known->bounds[low] < x->end &&
           x->begin < known->bounds[known->count + low];
}

/* `read` may be NULL. Gradients move between steps, unlike the rest. */
static bool is_remembered(const range_hashes *hashes, const extent_list *read) {
    if (atomic_flag_test_and_set(&busy)) return false;
    bool found = false;
    for (disjoint_ranges *known = remembered; known < remembered + REMEMBERED && !found; known++) {
        if (!known->bounds || known->hashes.written != hashes->written) continue;
        found = read || known->hashes.read == hashes->read;
        for (int32_t i = 0; read && i < read->count; i++) found &= !touches(known, &read->items[i]);
        if (!found) continue;
        known->hashes = *hashes;
        known->last_use = ++uses;
    }
    atomic_flag_clear(&busy);
    return found;
}

static void remember(const range_hashes *hashes, const extent_list *all) {
    if (atomic_flag_test_and_set(&busy)) return;
    disjoint_ranges *oldest = remembered;
    for (disjoint_ranges *known = remembered; known < remembered + REMEMBERED; known++)
        if (known->last_use < oldest->last_use) oldest = known;
    size_t count = 0, next = 0;
    for (int32_t i = 0; i < all->count; i++) count += all->items[i].written;
    free(oldest->bounds);
    *oldest =
        (disjoint_ranges){*hashes, ++uses, count, malloc((2 * count + 1) * sizeof(uintptr_t))};
    for (int32_t i = 0; oldest->bounds && i < all->count; i++) {
        if (!all->items[i].written) continue;
        oldest->bounds[next] = all->items[i].begin;
        oldest->bounds[count + next++] = all->items[i].end;
    }
    atomic_flag_clear(&busy);
}

void fo_check_overlap(const fo_work *step) {
    if (!step->hashes.any_strided && is_remembered(&step->hashes, NULL)) return;
    /* The hashes know nothing of strides, so these go into one of their own. */
    range_hashes hashes = step->hashes;
    extent_list all = {0};
    if (hashes.any_strided) all = extents_of(step, false);
    for (const extent *x = all.items; x && x < all.items + all.count; x++) {
        if (x->written) check_self_overlap(step, x);
        hash_range(x->written ? &hashes.written : &hashes.read, NULL, (int64_t)(x->end - x->begin));
    }
    const extent_list read = extents_of(step, true);
    if (is_remembered(&hashes, &read)) return;
    if (!all.items) all = extents_of(step, false);
    if (check_all(step, all.items, all.count, false)) remember(&hashes, &all);
}
