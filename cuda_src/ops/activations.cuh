// The activations' formulas on one element.
#pragma once

#include "common_src/ops/activations.h"
#include "cuda_src/device/common.cuh"

namespace po::cuda {

template <class T>
struct ScalarMath {
  static PO_DEVICE T at_least(T bound, T x) { return bound > x ? bound : x; }
  static PO_DEVICE T one_plus_exp(T x) { return 1 + ::exp(x); }
  static PO_DEVICE T exp(T x) { return ::exp(x); }
  static PO_DEVICE T expm1(T x) { return ::expm1(x); }
};

template <class T>
PO_DEVICE T activated(const activations::Function& function, T x) {
  return activations::with_formula<T, T, ScalarMath<T>>(
      function, [&](auto formula) -> T { return formula.value(x); });
}

template <class T>
PO_DEVICE T activation_gradient(const activations::Function& function, T x, T dy) {
  return activations::with_formula<T, T, ScalarMath<T>>(
      function, [&](auto formula) -> T { return formula.gradient(x, dy); });
}

}  // namespace po::cuda
