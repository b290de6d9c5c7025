// A long sum, such as a weight gradient, as the sum of several shares of the data.
#pragma once

#include "common_src/arithmetic.h"
#include "cpu_src/runtime/memory.h"
#include "cpu_src/runtime/threads.h"

namespace po {

// A weight gradient is summed in this many tasks if the data allows, whatever the thread count.
inline constexpr i64 kWeightTasks = 64;

// How many shares to cut `pieces` of data into, when the weights make `blocks` tasks by
// themselves. A share must have work enough to pay its `overhead`.
inline i64 count_shares(i64 pieces, i64 blocks, double cycles, double overhead) {
  constexpr double kLeastTaskCycles = 40e3, kWorkPerOverhead = 25;
  const double affordable =
      cycles / std::max(blocks * kLeastTaskCycles, kWorkPerOverhead * overhead);
  const i64 most =
      std::clamp<double>(affordable, 1, std::min(ceil_div(kWeightTasks, blocks), pieces));
  // A power of two, as most thread counts are.
  return i64{1} << (63 - __builtin_clzl(most));
}

// The pieces that a share takes.
inline Range share_of(i64 share, i64 shares, i64 pieces) {
  return {pieces * share / shares, pieces * (share + 1) / shares};
}

// An array for each share. The first is the result itself.
template <class T>
class Partials {
 public:
  Partials(T* result, i64 size, i64 shares)
      : result_(result), size_(size), others_(shares - 1), data_(checked_product(others_, size)) {}

  T* operator[](i64 share) const { return share ? data_.get() + (share - 1) * size_ : result_; }

  void sum() const {
    constexpr i64 kStretch = 2048;  // Stays in L1 while the partial sums go by.
    if (others_ == 0) return;
    parallel_for(ceil_div(size_, kStretch), threads_for(0.5 * others_ * size_), [&](i64 task, int) {
      const Range part = piece(task, kStretch, size_);
      for (i64 p = 1; p <= others_; ++p) {
        const T* const partial = (*this)[p];
        for (i64 i = part.begin; i < part.end; ++i) result_[i] += partial[i];
      }
    });
  }

 private:
  T* const result_;
  const i64 size_, others_;
  const Buffer<T> data_;
};

}  // namespace po
