// exp and pow on vectors, to a few units in the last place, from truncated series.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "common/simd.h"

namespace po {
namespace series {

inline constexpr double kLn2 = 0.693147180559945309417;

template <class T>
inline constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class T>
inline constexpr T kRounder = T(3) * (i64{1} << (kMantissaBits<T> - 1));

// Horner's rule in x**2 over the even and odd terms, which halves the latency.
template <class T, size_t N>
PO_INLINE Vec<T> polynomial(Vec<T> x, const std::array<T, N>& coefficients) {
  static_assert(N % 2 == 0);
  const Vec<T> square = x * x;
  Vec<T> even = splat(coefficients[N - 2]), odd = splat(coefficients[N - 1]);
  PO_UNROLL for (int i = N - 4; i >= 0; i -= 2) {
    even = even * square + coefficients[i];
    odd = odd * square + coefficients[i + 1];
  }
  return odd * x + even;
}

// 2**(n + fraction), where `rounded` is n + kRounder and |fraction| <= 1/2.
template <class T>
PO_INLINE Vec<T> exp2(Vec<T> rounded, Vec<T> fraction) {
  constexpr auto coefficients = [] {
    std::array<T, sizeof(T) == 4 ? 8 : 14> terms{};
    double term = 1;
    for (size_t i = 0; i < terms.size(); term *= kLn2 / ++i) terms[i] = term;
    return terms;
  }();
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  const Bits exponent = bit_cast<Bits>(rounded) << kMantissaBits<T>;
  return bit_cast<Vec<T>>(bit_cast<Bits>(polynomial(fraction, coefficients)) + exponent);
}

}  // namespace series

// exp(-u**2 / 2), for |u| <= 12.
template <class T>
PO_INLINE Vec<T> gaussian(Vec<T> u) {
  const Vec<T> scaled = u * T(-0.5 / series::kLn2);
  const Vec<T> rounded = scaled * u + series::kRounder<T>;
  return series::exp2<T>(rounded, scaled * u - (rounded - series::kRounder<T>));
}

// base**exponent, for a fixed exponent and bases that are `least_base` or more, or NaN.
template <class T>
class Power {
 public:
  Power(double exponent, double least_base) : exponent_(exponent) {
    // Ten bits, so that its product with a base's binary exponent is exact.
    int binade;
    const double mantissa = std::frexp(exponent, &binade);
    high_ = std::ldexp(std::trunc(mantissa * 1024), binade - 10);
    low_ = exponent - high_;
    for (size_t i = 0; i < log_terms_.size(); ++i) {
      log_terms_[i] = exponent * 2 / series::kLn2 / (2 * i + 1);
    }
    // The series need both the base and the result to be normal numbers.
    const int binades = std::numeric_limits<T>::max_exponent - 4;
    const double most = std::exp2(binades / std::max(std::abs(exponent), 1.0));
    most_base_ = least_base * most >= 1 && std::abs(exponent) < 1024 ? most : -1;
  }

  PO_INLINE Vec<T> operator()(Vec<T> base) const {
    if (__builtin_expect(!all_at_most<T>(base, splat(most_base_)), 0)) return by_lane(base);
    using Bits = Vec<Int<T>>;
    constexpr int shift = series::kMantissaBits<T>;
    constexpr T rounder = series::kRounder<T>;
    // base = 2**binade * m with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh(z).
    const Bits bits = bit_cast<Bits>(base);
    const Bits binade = (bits - bit_cast<Int<T>>(T(0.7071067811865476))) >> shift;
    const Vec<T> m = bit_cast<Vec<T>>(bits - binade * (Int<T>{1} << shift));
    const Vec<T> e = bit_cast<Vec<T>>(binade + bit_cast<Int<T>>(rounder)) - rounder;
    const Vec<T> z = (m - 1) / (m + 1);
    const Vec<T> exact = e * high_;
    const Vec<T> rest = z * series::polynomial(z * z, log_terms_) + e * low_;
    const Vec<T> rounded = (exact + rest) + rounder;
    return series::exp2<T>(rounded, (exact - (rounded - rounder)) + rest);
  }

 private:
  __attribute__((cold, noinline)) Vec<T> by_lane(Vec<T> base) const {
    for (int i = 0; i < kLanes<T>; ++i) base[i] = std::pow(double{base[i]}, exponent_);
    return base;
  }

  double exponent_;
  T high_, low_, most_base_;
  std::array<T, sizeof(T) == 4 ? 4 : 10> log_terms_;
};

}  // namespace po
