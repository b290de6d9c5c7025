// From a flat index to a place in each of some strided arrays.
//
// Python packs these and this folder's other arguments (pytensor_ops/cuda/_walks.py), so every
// field is a multiple of 8 bytes, even where a kernel counts in 32 bits.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

struct PackedDivisor {
  i64 value, multiplier, shift;

  template <class I>
  PO_DEVICE Divisor<I> as() const {
    return {I(value), Unsigned<I>(multiplier), int(shift)};
  }
};

// The axes go from the innermost outwards, with strides in bytes. There are kRank of them if
// kExact, and otherwise at most that many.
template <class I, int kArrays, int kRank, bool kExact>
struct Walk {
  i64 rank;
  struct {
    PackedDivisor size;
    i64 strides[kArrays];
  } axes[kRank];

  struct Offsets {
    I of[kArrays];
  };

  PO_DEVICE Offsets offsets(I index) const {
    Offsets bytes = {};
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      // Dense arrays have one axis, and so need no division.
      const bool last = d + 1 == kRank || (!kExact && d + 1 >= int(rank));
      const I coordinate = last ? index : peel(index, axes[d].size.template as<I>());
#pragma unroll
      for (int k = 0; k < kArrays; ++k) bytes.of[k] += coordinate * I(axes[d].strides[k]);
      if (last) break;
    }
    return bytes;
  }
};

}  // namespace po::cuda
