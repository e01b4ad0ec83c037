/* Newton-Schulz with quintics, X <- (a + bR + cR²) X with R = XXᵀ, for every device.
 *
 * Far from square, most of that is the two products with X. So several steps in a row are taken on
 * the small Gram matrix R alone, and their polynomials multiplied up in Q (the Dao lab's Gram
 * Newton-Schulz). Rounding gives R negative eigenvalues, which each step magnifies, so every few
 * steps X takes Q, and R starts afresh. A run of one step is the usual iteration. */
#include "step/iteration.h"

#include "core/plan.h"

enum { FIRST_RUN = 2, LATER_RUN = 3 };

/* bf16 is too coarse for R to be carried over. */
static bool takes_runs(const fo_batch *batch, int64_t rows, int64_t columns) {
    return batch->format != FO_BF16 && (2 * rows >= 3 * columns || 2 * columns >= 3 * rows);
}

/* The step before which the run that starts at `first` ends. */
static int end_of_run(const fo_batch *batch, bool runs, int first) {
    const int end = first + (!runs ? 1 : first ? LATER_RUN : FIRST_RUN);
    return end < options_of(batch)->ns_steps ? end : (int)ceil(options_of(batch)->ns_steps);
}

bool fo_starts_in_result(const fo_batch *batch, int64_t rows, int64_t columns) {
    bool even = true;
    for (int step = 0; step < options_of(batch)->ns_steps; even = !even)
        step = end_of_run(batch, takes_runs(batch, rows, columns), step);
    return even;
}

/* The squares' rows are padded to whole blocks of the mirror. */
static int64_t padded_side(const fo_batch *batch, int64_t rows, int64_t columns) {
    const int64_t block = FO_MIRROR_BYTES / format_bytes(batch->format);
    return ((rows < columns ? rows : columns) + block - 1) / block * block;
}

enum { R, Z, S, Q, NEXT_Q, SQUARES };

int64_t fo_square_bytes(const fo_batch *batch, int64_t rows, int64_t columns) {
    const int64_t side = padded_side(batch, rows, columns);
    return side * side * format_bytes(batch->format) *
           (takes_runs(batch, rows, columns) ? SQUARES : Z + 1);
}

typedef struct {
    const fo_work *step;
    fo_product product; /* its device, format and count */
    fo_matrices_view square[SQUARES];
    int64_t strip_rows;
} iteration;

static fo_matrices_view transposed(fo_matrices_view x) {
    return (fo_matrices_view){x.data,          x.columns,       x.rows,
                              x.matrix_stride, x.column_stride, x.row_stride};
}

/* `rows` rows from `row` on, and all columns from `column` on. */
static fo_matrices_view corner(const iteration *it, fo_matrices_view x, int64_t row, int64_t rows,
                               int64_t column) {
    x.data += (row * x.row_stride + column * x.column_stride) * format_bytes(it->product.format);
    x.rows = rows < x.rows - row ? rows : x.rows - row;
    x.columns -= column;
    return x;
}

static void multiply(const iteration *it, fo_product product) {
    product.device = it->product.device;
    product.format = it->product.format;
    product.count = it->product.count;
    SERVICE(it->step, multiply, &product);
}

/* square[out] = beta * square[out] + alpha * left @ right, on and above the diagonal. */
static void multiply_upper(const iteration *it, int out, double beta, double alpha,
                           fo_matrices_view left, fo_matrices_view right) {
    for (int64_t row = 0; row < left.rows; row += it->strip_rows) {
        const fo_matrices_view strip = corner(it, it->square[out], row, it->strip_rows, row);
        multiply(it, (fo_product){.out = strip,
                                  .addend = strip,
                                  .left = corner(it, left, row, it->strip_rows, 0),
                                  .right = corner(it, right, 0, right.rows, row),
                                  .alpha = alpha,
                                  .beta = beta});
    }
}

static const fo_mirror_target NOWHERE = {0};

/* A copy that a later product adds to needs only the part that this computes. */
static fo_mirror_target addend(const iteration *it, int square, double diagonal) {
    return (fo_mirror_target){it->square[square].data, true, it->strip_rows == it->square[R].rows,
                              diagonal};
}

/* Fills in the lower triangle of a product, adds to its diagonal, and makes its copies. */
static void complete(const iteration *it, int square, double diagonal, fo_mirror_target first,
                     fo_mirror_target second) {
    if (it->strip_rows == it->square[R].rows && diagonal == 0 && !first.data && !second.data)
        return;
    const fo_device *device = it->product.device;
    fo_mirror work = {.source = it->square[square].data,
                      .targets = {{it->square[square].data, false, true, diagonal}, first, second},
                      .side = (int32_t)it->square[R].row_stride,
                      .format = it->product.format};
    const int64_t tiles = FO_MIRROR_TILES(&work, format_bytes(work.format));
    work.tiles = it->product.count * tiles * tiles;
    RUN(it->step, device, device->backend->mirror(&device->runtime, &work));
}

static const double *coefficients_at(const fo_batch *batch, int step) {
    const fo_list *list = &batch->group->lists[MUON_COEFFICIENTS];
    const int64_t last = list->count / 3 - 1;
    return last < 0 ? &batch->group->options.value[FO_OPTION(muon, a)]
                    : list->values + 3 * (step < last ? step : last);
}

/* The part of `a` that the product with X adds, in place of the polynomial's diagonal. Rounded to
 * bf16 there, it can triple the error on a flat spectrum. */
static double added_apart(const fo_batch *batch, int step) {
    return batch->format == FO_BF16 ? coefficients_at(batch, step)[0] : 0;
}

/* From R = XXᵀ, gives the square that holds the polynomial of these steps. */
static int run_steps(const iteration *it, const fo_batch *batch, int first, int end) {
    const fo_matrices_view *square = it->square;
    int q = Q, next_q = NEXT_Q;
    for (int step = first; step < end; step++) {
        const double *coefficients = coefficients_at(batch, step);
        const double a = coefficients[0], b = coefficients[1], c = coefficients[2];
        const bool last = step + 1 == end;
        complete(it, R, 0, addend(it, Z, 0), last ? NOWHERE : addend(it, S, 0));
        multiply_upper(it, Z, b, c, square[R], square[R]); /* Z = bR + cR² */
        if (step == first && last) {
            complete(it, Z, a - added_apart(batch, step), NOWHERE, NOWHERE);
            return Z;
        }
        if (step == first) { /* Q = a + Z */
            complete(it, Z, 0, (fo_mirror_target){square[q].data, true, true, a},
                     addend(it, next_q, a));
        } else { /* Q = aQ + QZ */
            complete(it, Z, 0, NOWHERE, NOWHERE);
            multiply_upper(it, next_q, a, 1, square[q], square[Z]);
            complete(it, next_q, 0, last ? NOWHERE : addend(it, q, 0), NOWHERE);
            q = next_q;
            next_q = Q + NEXT_Q - q;
        }
        if (last) break;
        multiply_upper(it, S, a, 1, square[R], square[Z]); /* S = aR + RZ */
        complete(it, S, 0, addend(it, R, 0), NOWHERE);
        multiply_upper(it, R, a, 1, square[Z], square[S]); /* R = aS + ZS */
    }
    return q;
}

void fo_iterate(const fo_work *step, const fo_table *table, int64_t count, fo_matrices_view result,
                fo_matrices_view other, double scale) {
    const fo_batch *batch = &table->batch;
    const int64_t rows = result.rows, columns = result.columns,
                  side = rows < columns ? rows : columns;
    const int64_t padded = padded_side(batch, rows, columns),
                  strip = table->device->backend->strip_rows;
    iteration it = {step,
                    {table->device, batch->format, count},
                    .strip_rows = side >= 2 * strip ? strip : side};
    const bool tall = rows > columns, runs = takes_runs(batch, rows, columns);
    for (int i = 0; i < (runs ? SQUARES : Z + 1); i++)
        it.square[i] = (fo_matrices_view){batch->squares + i * count * padded * padded *
                                                               format_bytes(batch->format),
                                          side,
                                          side,
                                          padded * padded,
                                          padded,
                                          1};
    const fo_matrices_view places[] = {result, other};
    int from = !fo_starts_in_result(batch, rows, columns);
    for (int first = 0, end; first < options_of(batch)->ns_steps; first = end, from = !from) {
        end = end_of_run(batch, runs, first);
        const fo_matrices_view x = places[from], wide = tall ? transposed(x) : x;
        multiply_upper(&it, R, 0, 1.0 / (FO_ITERATE_NORM * FO_ITERATE_NORM), wide,
                       transposed(wide));
        const fo_matrices_view q = it.square[run_steps(&it, batch, first, end)];
        const double factor = end < options_of(batch)->ns_steps ? 1 : scale / FO_ITERATE_NORM,
                     a = added_apart(batch, first);
        multiply(&it, (fo_product){.out = places[!from],
                                   .addend = a != 0 ? x : places[!from],
                                   .left = tall ? x : q,
                                   .right = tall ? q : x,
                                   .alpha = factor,
                                   .beta = factor * a});
    }
}
