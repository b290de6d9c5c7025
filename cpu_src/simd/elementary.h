// Elementary functions of any float, infinities, NaN and subnormal numbers included.
//
// docs/native.md states their errors. math.h has quicker forms for narrower ranges.
#pragma once

#include "common_src/normal_tail.h"
#include "cpu_src/simd/math.h"

namespace po::elementary {

template <class T>
using Limits = std::numeric_limits<T>;
template <class T>
using Bits = Vec<std::make_unsigned_t<Int<T>>>;

template <class T>
PO_INLINE Vec<T> magnitude(Vec<T> x) {
  return bit_cast<Vec<T>>(bit_cast<Bits<T>>(x) & ~bit_cast<Bits<T>>(splat(T(-0.0))));
}

// For a `value` that is not negative.
template <class T>
PO_INLINE Vec<T> with_sign_of(Vec<T> x, Vec<T> value) {
  const Bits<T> sign = bit_cast<Bits<T>>(x) & bit_cast<Bits<T>>(splat(T(-0.0)));
  return bit_cast<Vec<T>>(bit_cast<Bits<T>>(value) | sign);
}

// NaN passes.
template <class T>
PO_INLINE Vec<T> at_most(T limit, Vec<T> x) {
  return -greater_of(splat(-limit), -x);
}

// exp(x) = (1 + fraction) * first * second. The scale is two powers of 2, since one alone could
// overflow or underflow where the result does not.
template <class T>
struct Exponential {
  PO_INLINE explicit Exponential(Vec<T> given) {
    constexpr T kLimit = sizeof(T) == 4 ? 110 : 760, kRounder = series::kRounder<T>;
    // ln 2 in two parts. The first is short, so that its product with `whole` is exact.
    constexpr T kShort = 0.693359375, kRest = -2.1219444005469058e-4;
    constexpr auto kTerms = [] {  // Of (exp(r) - 1 - r) / r**2.
      std::array<T, sizeof(T) == 4 ? 6 : 12> terms{};
      double term = 1;
      for (size_t i = 0; i < terms.size(); ++i) terms[i] = term /= i + 2;
      return terms;
    }();
    const Vec<T> x = at_most(kLimit, greater_of(splat(-kLimit), given));
    const Vec<T> rounded = x * T(1 / series::kLn2) + kRounder, whole = rounded - kRounder;
    const Vec<T> r = (x - whole * kShort) - whole * kRest;
    Vec<T> sum = r;
    series::polynomial<1>(&sum, kTerms);
    fraction = r + r * r * sum;
    // Twice the bias is added, so that each half of this is a biased exponent.
    constexpr int kBiases = 2 * (Limits<T>::max_exponent - 1), kShift = series::kMantissaBits<T>;
    const Bits<T> both = bit_cast<Bits<T>>(rounded) - bit_cast<Bits<T>>(splat(kRounder - kBiases));
    first = bit_cast<Vec<T>>(both >> 1 << kShift);
    second = bit_cast<Vec<T>>((both - (both >> 1)) << kShift);
  }

  Vec<T> fraction, first, second;
};

template <class T>
PO_INLINE Vec<T> exp(Vec<T> x) {
  const Exponential<T> e(x);
  return (e.fraction * e.first + e.first) * e.second;
}

template <class T>
PO_INLINE Vec<T> expm1(Vec<T> x) {
  const Exponential<T> e(greater_of(splat(T(-40)), x));
  const Vec<T> scale = e.first * e.second, small = e.fraction * scale + (scale - 1);
  return x > 40 ? (e.fraction * e.first + e.first) * e.second : x == 0 ? x : small;
}

template <class T>
PO_INLINE Vec<T> log(Vec<T> x) {
  constexpr T kInfinity = Limits<T>::infinity(), kLift = 0x1p60;
  constexpr T kShort = 0.693359375, kRest = -2.1219444005469058e-4;
  const auto is_subnormal = x < Limits<T>::min();
  Vec<T> e;
  const Vec<T> z = series::split_for_log<T>(is_subnormal ? x * kLift : x, e);
  e = is_subnormal ? e - 60 : e;
  Vec<T> sum = z * z;
  series::polynomial<1>(&sum, series::log_terms<T>(1));
  const Vec<T> usual = e * kShort + (z * sum + e * kRest);
  const Vec<T> special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(Limits<T>::quiet_NaN()) : x;
  return (x > 0) & (x < kInfinity) ? usual : special;
}

template <class T>
PO_INLINE Vec<T> log1p(Vec<T> x) {
  // The second term restores what rounding the sum has lost.
  const Vec<T> sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : log<T>(sum) + (lost == lost ? lost : Vec<T>{});
}

template <class T>
PO_INLINE Vec<T> tanh(Vec<T> x) {
  const Exponential<T> e(at_most(T(40), 2 * magnitude<T>(x)));
  const Vec<T> scale = e.first * e.second, growth = e.fraction * scale + (scale - 1);
  return with_sign_of<T>(x, growth / (growth + 2));
}

template <class T>
PO_INLINE Vec<T> sigmoid(Vec<T> x) {
  const Vec<T> odds = exp<T>(-magnitude<T>(x));
  return (x < 0 ? odds : splat(T(1))) / (1 + odds);
}

template <class T>
PO_INLINE Vec<T> softplus(Vec<T> x) {
  return greater_of(Vec<T>{}, x) + log1p<T>(exp<T>(-magnitude<T>(x)));
}

// erfc(a) * exp(a**2), for 0 <= a <= 28.
template <class T>
PO_INLINE Vec<T> scaled_erfc(Vec<T> a) {
  const Vec<T> deviations = a * T(1.4142135623730950488), inverse = 1 / (deviations + 4);
  return 2 * scaled_normal_tail<T>((deviations - 4) * inverse) * inverse;
}

template <class T>
PO_INLINE Vec<T> erfc(Vec<T> x) {
  const Vec<T> a = at_most(T(sizeof(T) == 4 ? 10.5 : 28), magnitude<T>(x));
  // The leading half of a's bits has an exact square. Rounding a**2 would cost a**2 ulps.
  constexpr int kDropped = (Limits<T>::digits + 1) / 2;
  const Vec<T> high = bit_cast<Vec<T>>(bit_cast<Bits<T>>(a) >> kDropped << kDropped);
  const Vec<T> tail = scaled_erfc<T>(a) * exp<T>((high - a) * (high + a)) * exp<T>(-high * high);
  return x < 0 ? 2 - tail : tail;
}

template <class T>
PO_INLINE Vec<T> erf(Vec<T> x) {
  constexpr auto kTerms = [] {  // Of erf(x) / x, in x**2.
    std::array<T, sizeof(T) == 4 ? 9 : 16> terms{};
    double term = 1.1283791670955125739;
    for (size_t i = 0; i < terms.size(); term /= -1.0 * ++i) terms[i] = term / (2 * i + 1);
    return terms;
  }();
  const Vec<T> a = at_most(T(6), magnitude<T>(x));
  Vec<T> sum = a * a;
  series::polynomial<1>(&sum, kTerms);
  const Vec<T> far = 1 - scaled_erfc<T>(a) * exp_of_negative<T>(-a * a);
  return with_sign_of<T>(x, a < T(0.8) ? a * sum : far);
}

}  // namespace po::elementary
