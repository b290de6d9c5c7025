// Scalar operations whose meaning in NumPy differs from C's.
#pragma once

#include "cuda_src/device/common.cuh"
#include "cuda_src/graph/special.cuh"

namespace po::cuda {

template <class T>
inline constexpr bool kIsReal = kSame<T, float> || kSame<T, double>;

template <class T>
PO_DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
PO_DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

// With the divisor's sign, even for a zero. An integer's is 0 for a divisor of 0.
template <class T>
PO_DEVICE T modulo(T a, T b) {
  T rest;
  if constexpr (kIsReal<T>) {
    rest = fmod(a, b);
    if (rest == 0) return copysign(T(0), b);
  } else {
    rest = b == T(0) || (T(-1) < T(0) && b == T(-1)) ? T(0) : T(a % b);
  }
  return rest != T(0) && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T>
PO_DEVICE T floor_divide(T a, T b) {
  if constexpr (kIsReal<T>) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T whole = rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
    return whole == 0 ? copysign(T(0), a / b) : whole;
  } else {
    if (b == T(0)) return 0;
    if (T(-1) < T(0) && b == T(-1)) return T(0ul - a);
    return a / b - (a % b != 0 && (a < T(0)) != (b < T(0)));
  }
}

template <class T>
PO_DEVICE T power(T base, T exponent) {
  if constexpr (kIsReal<T>) {
    return pow(base, exponent);
  } else {
    if (exponent < T(0)) return base == T(1) || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
    unsigned long result = 1, square = base;
    for (unsigned long bits = exponent; bits; bits >>= 1, square *= square) {
      if (bits & 1) result *= square;
    }
    return T(result);
  }
}

template <class T>
PO_DEVICE T softplus(T x) {
  return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

template <class T>
PO_DEVICE T log1mexp(T x) {
  return x < T(-0.6931471805599453) ? log1p(-exp(x)) : log(-expm1(x));
}

}  // namespace po::cuda
