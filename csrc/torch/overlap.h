// Refuses a step in which memory that is written is also used for something else: the result would
// depend on the order of threads.
#pragma once

#include <c10/util/ArrayRef.h>

#include "torch/table.h"

namespace fused_optim {

class OverlapCheck {
  public:
    OverlapCheck(const Rule &rule, unsigned written) : rule_(rule), written_(written) {}

    // Sorting thousands of addresses costs more than a small step. So each operand's extent goes
    // into a fingerprint, and a thread remembers the few that it last found sound.
    void note(int operand, const void *data, int64_t bytes) {
        uint64_t &print = written_ & bit(operand) ? written_print_ : read_print_;
        const __uint128_t product =
            static_cast<__uint128_t>(print ^ reinterpret_cast<uintptr_t>(data)) *
            (0x9E3779B97F4A7C15U + 2 * static_cast<uint64_t>(bytes));
        print = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    }
    void note_strides() {
        any_strided_ = true;
        note(FO_PARAM, nullptr, 1);
    }

    void check(c10::ArrayRef<Table *> tables) const;

  private:
    const Rule &rule_;
    unsigned written_;
    uint64_t written_print_ = 0xD1342543DE82EF95U, read_print_ = 0xD1342543DE82EF95U;
    bool any_strided_ = false;
};

} // namespace fused_optim
