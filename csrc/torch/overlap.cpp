#include "torch/overlap.h"

#include <algorithm>
#include <list>
#include <numeric>

#include "torch/step.h"

namespace fused_optim {
namespace {

// One operand's bytes, from its first to its last.
struct Extent {
    uintptr_t begin, end;
    const Table *table;
    uint32_t tensor;
    int operand;

    const fo_tensor &entry() const { return table->tensors[tensor]; }
    size_t position() const { return table->positions[tensor]; }
};

struct Axis {
    int64_t size, bytes;
    bool operator==(const Axis &) const = default;
};

c10::SmallVector<Axis, 6> axes_of(const Table &table, const fo_tensor &entry, int operand) {
    const int64_t item = element_bytes(entry.format[operand]);
    if (operand >= FO_ROW_MEANS)
        return {{entry.size / table.axes[entry.first_axis + operand - FO_ROW_MEANS].size, item}};
    if (operand >= FO_ARRAYS) return {};
    if (entry.compact & bit(operand))
        return {{compact_rows(entry.size) * FO_COMPACT_ROW_BYTES / item, item}};
    if (!(entry.strided & bit(operand))) return {{entry.size, item}};
    c10::SmallVector<Axis, 6> axes;
    for (int i = 0; i < entry.axis_count; i++) {
        const fo_axis &axis = table.axes[entry.first_axis + i];
        axes.push_back({axis.size, axis.stride[operand] * item});
    }
    return axes;
}

c10::SmallVector<Axis, 6> axes_of(const Extent &extent) {
    return axes_of(*extent.table, extent.entry(), extent.operand);
}

// How far an operand reaches along the axes whose stride is no multiple of `period`; 0 takes all.
int64_t reach(const Extent &extent, int64_t period) {
    int64_t bytes = element_bytes(extent.entry().format[extent.operand]);
    for (const Axis &axis : axes_of(extent))
        if (period == 0 || axis.bytes % period != 0) bytes += (axis.size - 1) * axis.bytes;
    return bytes;
}

// Each element is read before it is written, so a parameter may be its own gradient.
bool is_own_gradient(const Table &table, const fo_tensor &entry) {
    return entry.data[FO_GRAD] == entry.data[FO_PARAM] &&
           entry.format[FO_GRAD] == entry.format[FO_PARAM] &&
           (!entry.strided || axes_of(table, entry, FO_GRAD) == axes_of(table, entry, FO_PARAM));
}

template <typename Visit>
void for_each_extent(c10::ArrayRef<Table *> tables, unsigned operands, Visit visit) {
    for (const Table *table : tables) {
        for (uint32_t i = 0; i < table->tensors.size(); i++) {
            const fo_tensor &entry = table->tensors[i];
            for (unsigned rest = operands & (bit(FO_OPERANDS) - 1); rest; rest &= rest - 1) {
                const int operand = __builtin_ctz(rest);
                if (!entry.data[operand] || (operand < FO_ARRAYS && entry.size == 0)) continue;
                if (operand == FO_GRAD && (entry.sparse || is_own_gradient(*table, entry)))
                    continue;
                Extent extent{reinterpret_cast<uintptr_t>(entry.data[operand]), 0, table, i,
                              operand};
                const bool dense = operand < FO_ARRAYS && !entry.strided && !entry.compact;
                extent.end =
                    extent.begin +
                    (dense ? entry.size * element_bytes(entry.format[operand]) : reach(extent, 0));
                visit(extent);
            }
        }
    }
}

// Views such as x[::2] and x[1::2], or two blocks of a matrix's columns, interleave without
// touching. Modulo some stride, they then lie in separate intervals.
bool interleaved(const Extent &a, const Extent &b) {
    for (const Axis &of_a : axes_of(a)) {
        for (const Axis &of_b : axes_of(b)) {
            for (const int64_t period :
                 {of_a.bytes, of_b.bytes, std::gcd(of_a.bytes, of_b.bytes)}) {
                if (period == 0) continue;
                const int64_t gap =
                    (static_cast<int64_t>(b.begin - a.begin) % period + period) % period;
                if (reach(a, period) <= gap && gap + reach(b, period) <= period) return true;
            }
        }
    }
    return false;
}

void check_pair(const Rule &rule, const Extent &a, const Extent &b) {
    if (a.end <= b.begin || b.end <= a.begin || interleaved(a, b)) return;
    if (a.operand == FO_PARAM && b.operand == FO_PARAM)
        throw ParameterError(std::max(a.position(), b.position()),
                             "list each weight once: it overlaps in memory with ",
                             std::min(a.position(), b.position()));
    throw ParameterError(b.position(),
                         c10::str(operand_name(rule, b.operand), " overlaps in memory with ",
                                  operand_name(rule, a.operand), " of "),
                         a.position());
}

void check_self_overlap(const Rule &rule, const Extent &extent) {
    auto axes = axes_of(extent);
    std::ranges::sort(axes, {}, &Axis::bytes);
    int64_t covered = element_bytes(extent.entry().format[extent.operand]);
    for (const Axis &axis : axes) {
        if (axis.size > 1 && axis.bytes < covered)
            throw ParameterError(
                extent.position(),
                operand_name(rule, extent.operand) +
                    " has elements that overlap in memory, as after expand(); clone it");
        covered += (axis.size - 1) * axis.bytes;
    }
}

// Written extents that were found to be apart, in order of address.
struct Sound {
    uint64_t written_print, read_print;
    std::vector<uintptr_t> begins, ends;

    bool touches(const Extent &extent) const {
        size_t low = 0; // branch-free: the comparisons are unpredictable
        for (size_t count = begins.size(); count > 1; count -= count / 2)
            low += begins[low + count / 2] < extent.end ? count / 2 : 0;
        return !begins.empty() && begins[low] < extent.end && extent.begin < ends[low];
    }
};

constexpr size_t REMEMBERED = 8;

} // namespace

void OverlapCheck::check(c10::ArrayRef<Table *> tables) const {
    thread_local std::list<Sound> remembered;
    if (any_strided_)
        for_each_extent(tables, written_, [&](const Extent &extent) {
            if (extent.entry().strided) check_self_overlap(rule_, extent);
        });

    if (const auto known = std::ranges::find(remembered, written_print_, &Sound::written_print);
        known != remembered.end()) {
        remembered.splice(remembered.begin(), remembered, known);
        if (known->read_print == read_print_ && !any_strided_) return;
        bool touched = false; // gradients move between steps, unlike the rest
        for_each_extent(tables, ~written_,
                        [&](const Extent &extent) { touched |= known->touches(extent); });
        if (!touched) {
            known->read_print = read_print_;
            return;
        }
        remembered.pop_front();
    }

    std::vector<Extent> all;
    for_each_extent(tables, ~0U, [&](const Extent &extent) { all.push_back(extent); });
    std::ranges::sort(all, {},
                      [](const Extent &extent) { return std::pair(extent.begin, extent.operand); });
    Sound sound{written_print_, read_print_, {}, {}};
    bool by_extents_alone = true;
    std::array<std::vector<const Extent *>, 2> open; // read, written: those that reach this far
    for (const Extent &extent : all) {
        const bool written = written_ & bit(extent.operand);
        for (size_t kind = written ? 0 : 1; kind < open.size(); kind++) {
            std::erase_if(open[kind],
                          [&](const Extent *earlier) { return earlier->end <= extent.begin; });
            for (const Extent *earlier : open[kind]) check_pair(rule_, *earlier, extent);
            by_extents_alone &= open[kind].empty();
        }
        open[written].push_back(&extent);
        if (written) {
            sound.begins.push_back(extent.begin);
            sound.ends.push_back(extent.end);
        }
    }
    if (!by_extents_alone) return; // the fingerprints know nothing of strides
    remembered.push_front(std::move(sound));
    if (remembered.size() > REMEMBERED) remembered.pop_back();
}

} // namespace fused_optim
