// The L2 norm of several arrays together. Each stretch of an array gets a norm of its own, and
// those are joined in float64, in a fixed order.
#pragma once

#include "common_src/base.h"

namespace po::global_norm {

inline constexpr int kMostArrays = 8;
inline constexpr i64 kStretch = 1 << 14;

// A stretch's norm, given a function that sums the squares of its elements times a scale. Only
// where the plain sum overflows, or may have lost squares that underflow, is it taken again.
template <class T, class SumOfSquares>
inline double norm_from(const SumOfSquares& sum_of_squares) {
  constexpr T kFactor = sizeof(T) == 4 ? 0x1p86 : 0x1p600;
  const T sum = sum_of_squares(T(1));
  if (sum < kFactor && sum > 1 / kFactor) return sqrt(double(sum));
  const T scale = sum > 1 ? 1 / kFactor : kFactor;
  return sqrt(double(sum_of_squares(scale))) / scale;
}

// hypot alone would let an infinity hide a NaN.
inline double joined(double a, double b) { return a != a || b != b ? a + b : hypot(a, b); }

template <class T>
struct Stretch {
  const T* data;
  i64 size;
};

// Numbers the stretches of all the arrays.
template <class T>
struct Stretches {
  void add(const T* data, i64 size) {
    arrays[used++] = {data, size};
    count += (size + kStretch - 1) / kStretch;
  }

  Stretch<T> operator[](i64 index) const {
    const Stretch<T>* array = arrays;
    for (; index * kStretch >= array->size; ++array) {
      index -= (array->size + kStretch - 1) / kStretch;
    }
    const i64 rest = array->size - index * kStretch;
    return {array->data + index * kStretch, rest < kStretch ? rest : kStretch};
  }

  Stretch<T> arrays[kMostArrays];
  int used = 0;
  i64 count = 0;
};

}  // namespace po::global_norm

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::global_norm {

// Inputs: the norm so far, and the arrays.
inline void infer(const po_call& call) {
  require(call.n_inputs > 1 && call.n_inputs <= 1 + kMostArrays, "a norm takes 1 to ", kMostArrays,
          " arrays at once, got ", call.n_inputs - 1);
  require_type(call.inputs[0], "the norm so far", kDtype<double>, 0);
  for (i64 i = 2; i < call.n_inputs; ++i) {
    require_type(call.inputs[i], "a gradient", call.inputs[1].dtype, call.inputs[i].ndim);
  }
  set_output(call, 0, kDtype<double>, {});
}

PO_VALIDATION("global_norm", infer);

}  // namespace po::global_norm
#endif
