// Elementary functions on vectors, to a few units in the last place, from truncated series. A
// function of N vectors takes them through its steps together, so that their latencies overlap.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "cpu_src/simd/vector.h"

namespace po {
namespace series {

inline constexpr double kLn2 = 0.693147180559945309417;

template <class T>
inline constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class T>
inline constexpr T kRounder = T(3) * (i64{1} << (kMantissaBits<T> - 1));

template <int N, class T, size_t Terms>
PO_INLINE void polynomial(Vec<T>* x, const std::array<T, Terms>& coefficients) {
  Vec<T> sum[N];
  PO_EACH(v) sum[v] = splat(coefficients[Terms - 1]);
  PO_UNROLL for (int i = Terms - 2; i >= 0; --i) {
    PO_EACH(v) sum[v] = sum[v] * x[v] + coefficients[i];
  }
  PO_EACH(v) x[v] = sum[v];
}

// x = 2**(n + x), where `rounded` is n + kRounder and |x| <= 1/2.
template <int N, class T>
PO_INLINE void exp2(const Vec<T>* rounded, Vec<T>* x) {
  constexpr auto coefficients = [] {
    std::array<T, sizeof(T) == 4 ? 8 : 14> terms{};
    double term = 1;
    for (size_t i = 0; i < terms.size(); term *= kLn2 / ++i) terms[i] = term;
    return terms;
  }();
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  polynomial<N>(x, coefficients);
  PO_EACH(v)
  x[v] = bit_cast<Vec<T>>(bit_cast<Bits>(x[v]) + (bit_cast<Bits>(rounded[v]) << kMantissaBits<T>));
}

// x = 2**e * m with m in [sqrt(1/2), sqrt(2)). Returns the z for which log(m) = 2 atanh(z).
template <class T>
PO_INLINE Vec<T> split_for_log(Vec<T> x, Vec<T>& e) {
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  constexpr int shift = kMantissaBits<T>;
  const Bits bits = bit_cast<Bits>(x), above = bits - bit_cast<Bits>(splat(T(0.7071067811865476)));
  const Bits binade = bit_cast<Bits>(bit_cast<Vec<Int<T>>>(above) >> shift);
  const Vec<T> m = bit_cast<Vec<T>>(bits - (binade << shift));
  e = bit_cast<Vec<T>>(binade + bit_cast<Bits>(splat(kRounder<T>))) - kRounder<T>;
  return (m - 1) / (m + 1);
}

// The terms of scale * 2 atanh(z) / z, in z**2.
template <class T>
constexpr auto log_terms(double scale) {
  std::array<T, sizeof(T) == 4 ? 5 : 10> terms{};
  for (size_t i = 0; i < terms.size(); ++i) terms[i] = scale * 2 / (2 * i + 1);
  return terms;
}

// The terms, in r**2, of (cos(r) - 1) / r**2 for Odd = 0, or of (sin(r) - r) / r**3.
template <class T, int Odd>
constexpr auto circular_terms() {
  std::array<T, sizeof(T) == 4 ? 5 - Odd : 8> terms{};
  double term = 1;
  for (size_t i = 0; i < terms.size(); ++i)
    terms[i] = term /= -1.0 * (2 * i + 1 + Odd) * (2 * i + 2 + Odd);
  return terms;
}

}  // namespace series

// For x <= 0 or NaN. Results near or below the least normal number are 0.
template <class T>
PO_INLINE Vec<T> exp_of_negative(Vec<T> x) {
  // ln 2 in two parts. The first is short, so that its product with `whole` is exact.
  constexpr T kShort = 0.693359375, kRest = -2.1219444005469058e-4, kLog2E = 1 / series::kLn2;
  constexpr T least = std::numeric_limits<T>::min_exponent * series::kLn2;
  const Vec<T> rounded = x * kLog2E + series::kRounder<T>, whole = rounded - series::kRounder<T>;
  Vec<T> result = ((x - whole * kShort) - whole * kRest) * kLog2E;
  series::exp2<1, T>(&rounded, &result);
  return x > least ? result : greater_of(Vec<T>{}, x);
}

// For positive normal numbers or NaN.
template <class T>
PO_INLINE Vec<T> log_of_normal(Vec<T> x) {
  Vec<T> e;
  const Vec<T> z = series::split_for_log<T>(x, e);
  Vec<T> sum = z * z;
  series::polynomial<1>(&sum, series::log_terms<T>(1));
  return x == x ? e * T(series::kLn2) + z * sum : x;
}

template <class T>
PO_INLINE std::array<Vec<T>, 2> sine_and_cosine(Vec<T> x) {
  using Wide = typename VectorOf<double, kLanes<T>>::type;
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  // pi / 2 in three parts. The first two have 33 bits, so their products with `turns` are exact.
  constexpr double kParts[] = {0x1.921fb54400000p+0, 0x1.0b4611a600000p-34, 0x1.3198a2e037073p-69};
  constexpr T kLargest = 1 << 20;
  const Vec<T> rounded = x * T(0.63661977236758134) + series::kRounder<T>;
  const Wide turns = __builtin_convertvector(rounded - series::kRounder<T>, Wide);
  Wide rest = __builtin_convertvector(x, Wide);
  PO_UNROLL for (const double part : kParts) rest -= turns * part;
  const Vec<T> r = __builtin_convertvector(rest, Vec<T>), square = r * r;
  Vec<T> odd = square, even = square;
  series::polynomial<1>(&odd, series::circular_terms<T, 1>());
  series::polynomial<1>(&even, series::circular_terms<T, 0>());
  odd = r == 0 ? r : r + r * square * odd, even = 1 + square * even;

  const Bits quadrant = bit_cast<Bits>(rounded);
  const auto turned = [&](Bits q) {
    const Bits sign = (q & 2) << (8 * sizeof(T) - 2);
    return bit_cast<Vec<T>>(bit_cast<Bits>((q & 1) != 0 ? even : odd) ^ sign);
  };
  std::array<Vec<T>, 2> result{turned(quadrant), turned(quadrant + 1)};
  if (__builtin_expect(!all_at_most<T>(greater_of(-x, x), splat(kLargest)), 0)) {
    for (int i = 0; i < kLanes<T>; ++i) {
      if (std::abs(x[i]) <= kLargest) continue;
      result[0][i] = std::sin(x[i]), result[1][i] = std::cos(x[i]);
    }
  }
  return result;
}

// result = exp(-u**2 / 2), for |u| <= 12.
template <int N, class T>
PO_INLINE void gaussian(const Vec<T>* u, Vec<T>* result) {
  Vec<T> rounded[N];
  PO_EACH(v) {
    const Vec<T> scaled = u[v] * T(-0.5 / series::kLn2);
    rounded[v] = scaled * u[v] + series::kRounder<T>;
    result[v] = scaled * u[v] - (rounded[v] - series::kRounder<T>);
  }
  series::exp2<N, T>(rounded, result);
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
    log_terms_ = series::log_terms<T>(exponent / series::kLn2);
    // The series need both the base and the result to be normal numbers.
    const int binades = std::numeric_limits<T>::max_exponent - 4;
    const double most = std::exp2(binades / std::max(std::abs(exponent), 1.0));
    most_base_ = least_base * most >= 1 && std::abs(exponent) < 1024 ? most : -1;
  }

  // Also gives 1 / base, which costs nothing if it goes unused.
  template <int N>
  PO_INLINE void apply(const Vec<T>* base, Vec<T>* power, Vec<T>* reciprocal) const {
    bool in_range = true;
    PO_EACH(v) in_range &= all_at_most<T>(base[v], splat(most_base_));
    if (!by_estimate<N>(base, power, reciprocal)) {
      by_series<N>(base, power);
      PO_EACH(v) reciprocal[v] = 1 / base[v];
    }
    if (__builtin_expect(!in_range, 0)) {
      PO_EACH(v) {
        power[v] = mend(base[v], power[v]);
        reciprocal[v] = base[v] <= most_base_ ? reciprocal[v] : 1 / base[v];
      }
    }
  }

 private:
  // The usual exponent of LRN, -3/4, from the processor's estimate of 1 / sqrt.
  template <int N>
  PO_INLINE bool by_estimate([[maybe_unused]] const Vec<T>* base, [[maybe_unused]] Vec<T>* power,
                             [[maybe_unused]] Vec<T>* reciprocal) const {
#ifdef __SSE2__
    if constexpr (sizeof(T) == 4) {
      if (exponent_ != -0.75) return false;
      PO_EACH(v) {
        const Vec<T> root = estimate_rsqrt(base[v]), t = root * estimate_rsqrt(root);
        // t**4 = (1 - e) / base, and two terms in e give full precision.
        const Vec<T> square = t * t, fourth = square * square, cube = square * t;
        const Vec<T> e = 1 - base[v] * fourth;
        power[v] = cube + cube * (e * (T(0.75) + T(21.0 / 32) * e));
        reciprocal[v] = fourth + fourth * (e * e + e);
      }
      return true;
    }
#endif
    return false;
  }

  template <int N>
  PO_INLINE void by_series(const Vec<T>* base, Vec<T>* power) const {
    constexpr T rounder = series::kRounder<T>;
    Vec<T> e[N], z[N], rounded[N];
    PO_EACH(v) {
      z[v] = series::split_for_log<T>(base[v], e[v]);
      power[v] = z[v] * z[v];
    }
    series::polynomial<N>(power, log_terms_);
    PO_EACH(v) {
      const Vec<T> exact = e[v] * high_, rest = z[v] * power[v] + e[v] * low_;
      rounded[v] = (exact + rest) + rounder;
      power[v] = (exact - (rounded[v] - rounder)) + rest;
    }
    series::exp2<N, T>(rounded, power);
  }

  // Redoes only the lanes out of range, so that no result depends on its neighbours.
  __attribute__((cold, noinline)) Vec<T> mend(Vec<T> base, Vec<T> power) const {
    for (int i = 0; i < kLanes<T>; ++i) {
      if (!(base[i] <= most_base_)) power[i] = std::pow(double{base[i]}, exponent_);
    }
    return power;
  }

  double exponent_;
  T high_, low_, most_base_;
  decltype(series::log_terms<T>(1)) log_terms_;
};

}  // namespace po
