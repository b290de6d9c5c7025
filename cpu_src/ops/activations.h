// The activations' formulas on vectors.
#pragma once

#include "common_src/ops/activations.h"
#include "cpu_src/simd/elementary.h"

namespace po::activations {

template <class T>
struct VectorMath {
  static PO_INLINE Vec<T> at_least(T bound, Vec<T> x) { return greater_of(splat(bound), x); }
  static PO_INLINE Vec<T> exp(Vec<T> x) { return exp_of_negative<T>(x); }
  static PO_INLINE Vec<T> expm1(Vec<T> x) { return elementary::expm1<T>(x); }

  // A norm with a SiLU waits on this chain of steps, so for float it is as short as it can be.
  static PO_INLINE Vec<T> one_plus_exp(Vec<T> x) {
    if constexpr (sizeof(T) == 8) {
      return 1 + elementary::exp<T>(x);
    } else {
      // Rounding leaves the biased exponent of 2**whole in the low bits, from 0 to that of inf.
      constexpr T kRounder = series::kRounder<T> + 127;
      // ln 2 in two parts. The first is short, so that its product with `whole` is exact.
      constexpr T kShort = 0.693359375, kRest = -2.1219444005469058e-4;
      const Vec<T> rounded = x * T(1 / series::kLn2) + kRounder, whole = rounded - kRounder;
      const Vec<T> r = (x - whole * kShort) - whole * kRest;
      const Vec<T> power = bit_cast<Vec<T>>(bit_cast<elementary::Bits<T>>(rounded) << 23);
      // A minimax fit to exp(r), with a relative error of 1e-7.
      return 1 + power * horner<T>(r, 0.0082902296, 0.0418983915, 0.166676401, 0.499991461,
                                   0.999999705, 1);
    }
  }
};

// Any activation but none, chosen anew for each vector.
template <class T>
struct AnyFormula {
  static constexpr bool kIsNone = false;

  Vec<T> value(Vec<T> x) const;
  Vec<T> gradient(Vec<T> x, Vec<T> dy) const;

  Function function;
};

// Calls body(formula). Only float has a copy of the body for each kind, which halves the build.
template <class T, class Body>
void with_vector_formula(const Function& function, const Body& body) {
  if constexpr (sizeof(T) == 4) {
    with_formula<T, Vec<T>, VectorMath<T>>(function, body);
  } else if (function.kind == Kind::kNone) {
    body(Formula<Kind::kNone, T, Vec<T>, VectorMath<T>>{});
  } else {
    body(AnyFormula<T>{function});
  }
}

// For an element, with its load and its store.
inline double cycles_of(const Function& function) {
  const Kind kind = function.kind;
  const bool has_exp =
      kind == Kind::kSilu || kind == Kind::kGelu || kind == Kind::kGeluTanh || kind == Kind::kElu;
  return has_exp ? 2 : 0.5;
}

}  // namespace po::activations
