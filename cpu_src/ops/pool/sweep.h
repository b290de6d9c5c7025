// A sweep folds the windows that have the same taps, with whatever fills the lanes best.
#pragma once

#include "cpu_src/ops/pool/folds.h"
#include "cpu_src/simd/copy.h"

namespace po::pool {

// The results of a sweep, and their first taps.
struct Places {
  static constexpr int kMostAxes = 8;  // Samples, two for each spatial axis, and channels.

  // From the outermost inwards. Joins an axis to the one before it where strides allow.
  void add(CopyAxis axis) {
    if (axis.size == 1) return;
    CopyAxis* last = count > 0 ? &axes[count - 1] : nullptr;
    if (last && last->to_stride == axis.size * axis.to_stride &&
        last->from_stride == axis.size * axis.from_stride) {
      *last = {last->size * axis.size, axis.to_stride, axis.from_stride};
    } else {
      axes[count++] = axis;
    }
  }

  Place first{};
  CopyAxis axes[kMostAxes];
  int count = 0;
};

// Vectors serve floats whose labels are as wide as they are.
template <class T, class Label>
inline constexpr bool kVectors = std::is_floating_point_v<T> && sizeof(T) == sizeof(Label);

template <class T, class Label>
void sweep(Fold fold, const Operands<T, Label>& operands, const Places& places, const Taps& taps);

}  // namespace po::pool
