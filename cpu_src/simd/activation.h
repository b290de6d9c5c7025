// Applies an Activation to a vector.
#pragma once

#include "common_src/activation.h"
#include "cpu_src/simd/vector.h"

namespace po {

template <class T>
PO_INLINE Vec<T> activate(Vec<T> value, Activation activation) {
  if (activation == Activation::kNone) return value;
  // NaN fails every comparison, and so passes.
  value = value <= 0 ? Vec<T>{} : value;
  return activation == Activation::kRelu6 ? (value > 6 ? splat(T(6)) : value) : value;
}

}  // namespace po
