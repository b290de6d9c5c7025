// What a kernel can apply to its results on their way out.
#pragma once

#include "cpu_src/simd/vector.h"

namespace po {

enum class Activation { kNone, kRelu, kRelu6 };

template <class T>
PO_INLINE Vec<T> activate(Vec<T> value, Activation activation) {
  if (activation == Activation::kNone) return value;
  // NaN fails every comparison, and so passes.
  value = value <= 0 ? Vec<T>{} : value;
  return activation == Activation::kRelu6 ? (value > 6 ? splat(T(6)) : value) : value;
}

}  // namespace po
