// Special functions, with SciPy's values at the poles. Float32 is computed in float64 too.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

inline constexpr double kHalfTurn = 3.141592653589793;
// From here on, the two series below are exact to rounding.
inline constexpr double kAsymptotic = 12;

// A negative x is reflected, and a small one raised by psi(x) = psi(x + 1) - 1 / x.
PO_DEVICE double digamma(double x) {
  double sum = 0;
  if (x < 0) {
    // Taken before the product with pi, so that it is exact.
    const double fraction = x - rint(x);
    if (fraction == 0) return not_a_number<double>();
    sum = -kHalfTurn / tan(kHalfTurn * fraction);
    x = 1 - x;
  }
#pragma unroll 1
  for (; x < kAsymptotic; x += 1) sum -= 1 / x;
  // The coefficient of s^n is B(2n) / 2n, for the Bernoulli numbers B.
  const double r = 1 / x, s = r * r;
  const double late = 1. / 240 - s * (1. / 132 - s * (691. / 32760 - s * (1. / 12)));
  const double series = s * (1. / 12 - s * (1. / 120 - s * (1. / 252 - s * late)));
  return sum + (log(x) - (r / 2 + series));
}

// The derivative of each step of digamma.
PO_DEVICE double trigamma(double x) {
  double reflection = 0, sum = 0;
  const bool reflected = x < 0;
  if (reflected) {
    if (x == rint(x)) return infinity<double>();
    const double root = kHalfTurn / sin(kHalfTurn * (x - rint(x)));
    reflection = root * root;
    x = 1 - x;
  }
#pragma unroll 1
  for (; x < kAsymptotic; x += 1) sum += 1 / (x * x);
  const double r = 1 / x, s = r * r;
  const double late = 1. / 30 - s * (5. / 66 - s * (691. / 2730 - s * (7. / 6)));
  const double series = s * (1. / 6 - s * (1. / 30 - s * (1. / 42 - s * late)));
  sum += r + r * (r / 2 + series);
  return reflected ? reflection - sum : sum;
}

// exp(x^2) erfc(x)
PO_DEVICE double scaled_erfc(double x) {
  if (x < -27) return infinity<double>();
  if (x < 25) {
    // exp would magnify the rounding of x^2 by x^2, so what was lost is put back.
    const double square = x * x, lost = fma(x, x, -square);
    return exp(square) * (erfc(x) * (1 + lost));
  }
  // Soon after 25, erfc underflows. The series is the sum of (2n - 1)!! (-s)^n.
  const double s = 0.5 / (x * x), one_over_root_pi = 0.5641895835477563;
  double series = 1;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = 1 - odd * s * series;
  return one_over_root_pi * series / x;
}

}  // namespace po::cuda
