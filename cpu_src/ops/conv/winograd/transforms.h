// Winograd's transforms along one axis, on vectors.
//
// m outputs of a filter with r taps take n = m + r - 1 products. See the filter and the outputs'
// gradient as polynomials: their product is fixed by its values at n points. So
//
//   sum of dy[i] * w[j] * x[i + j]
//     = sum over the points p of dy(p) * w(p) * (sum of L_p[l] * x[l]),
//
// where L_p is p's Lagrange polynomial. Each direction is a derivative of this one identity.
#pragma once

#include "cpu_src/simd/vector.h"

namespace po::conv::winograd_parts {

inline constexpr int kMostPoints = 12;

enum class Kind {
  kInterpolate,  // n values of x -> n points.
  kEvaluate,     // k coefficients, of w or dy -> n points.
  kRecover,      // n points -> k coefficients, of y or dw: the transpose of kEvaluate.
};

// All strides are in elements.
struct Loop {
  i64 count, from, to;
};

// Transforms outer.count * inner.count lines, whose vectors are `from_step` and `to_step` apart.
template <class T>
using Pass = void (*)(const T* from, i64 from_step, T* to, i64 to_step, Loop outer, Loop inner);

// For 2 <= k < n <= kMostPoints, or for k = n = 1, which copies.
template <class T>
Pass<T> pass_for(Kind kind, int n, int k);

enum class Way { kToSpectrum, kBack };

// Runs a pass either way. The data comes first in the arguments, and is `from` in the loops.
template <Way kWay, class T>
void run_pass(Pass<T> pass, T* data, i64 data_step, T* points, i64 point_step, Loop outer,
              Loop inner) {
  if (kWay == Way::kToSpectrum) return pass(data, data_step, points, point_step, outer, inner);
  pass(points, point_step, data, data_step, {outer.count, outer.to, outer.from},
       {inner.count, inner.to, inner.from});
}

// How much the rounding errors of F(n - r + 1, r) exceed those of a plain sum, on random data.
double amplification(int n, int r);

}  // namespace po::conv::winograd_parts
