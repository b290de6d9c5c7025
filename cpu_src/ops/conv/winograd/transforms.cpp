// The points are 0, pairs +a and -a, and infinity if n is even. A pair shares its even and odd
// sums, which halves the arithmetic.
#include "cpu_src/ops/conv/winograd/transforms.h"

#include <array>
#include <cmath>

namespace po::conv::winograd_parts {
namespace {

// By n: the multiples of 1/16 nearest to the pairs that minimise `amplification`.
constexpr int kSixteenths[kMostPoints + 1][5] = {{},
                                                 {},
                                                 {},
                                                 {25},
                                                 {16},
                                                 {13, 42},
                                                 {10, 25},
                                                 {9, 19, 56},
                                                 {8, 16, 32},
                                                 {7, 14, 24, 69},
                                                 {7, 13, 20, 38},
                                                 {6, 12, 18, 28, 82},
                                                 {6, 11, 16, 23, 45}};

struct Points {
  int finite;
  // powers[p][l] = p**l, and lagrange[p] holds L_p. The order is 0, +a, -a, ..., infinity.
  double powers[kMostPoints][kMostPoints] = {}, lagrange[kMostPoints][kMostPoints] = {};

  constexpr explicit Points(int n) : finite((n - 1) | 1) {
    double at[kMostPoints] = {};
    for (int p = 1; p < finite; ++p) at[p] = kSixteenths[n][(p - 1) / 2] / (p % 2 ? 16.0 : -16.0);
    for (int p = 0; p < n; ++p) {
      powers[p][0] = lagrange[p][0] = 1;
      for (int l = 1; l < n; ++l) powers[p][l] = powers[p][l - 1] * at[p];
      for (int q = 0; q < finite; ++q) {
        if (q == p) continue;
        const double scale = p < finite ? at[p] - at[q] : 1;
        for (int l = n - 1; l >= 0; --l) {
          lagrange[p][l] = ((l ? lagrange[p][l - 1] : 0) - at[q] * lagrange[p][l]) / scale;
        }
      }
    }
  }
};

// The sum of weights[l] * x[l] over every other l from `first`, below K.
template <class T, int K>
PO_INLINE Vec<T> alternate_sum(const double* weights, const Vec<T>* x, int first) {
  Vec<T> sum = T(weights[first]) * x[first];
  PO_UNROLL for (int l = first + 2; l < K; l += 2) sum += T(weights[l]) * x[l];
  return sum;
}

template <class T, Kind kind, int N, int K>
PO_INLINE void transform(const T* from, i64 from_step, T* to, i64 to_step) {
  static constexpr Points points(N);
  constexpr int finite = points.finite;
  Vec<T> x[N];
  PO_UNROLL for (int l = 0; l < (kind == Kind::kEvaluate ? K : N); ++l) x[l] =
      load(from + l * from_step);
  const auto put = [&](int index, Vec<T> value) { store(to + index * to_step, value); };
  if constexpr (kind == Kind::kInterpolate) {
    put(0, alternate_sum<T, finite>(points.lagrange[0], x, 0));
    PO_UNROLL for (int p = 1; p < finite; p += 2) {
      const Vec<T> even = alternate_sum<T, finite>(points.lagrange[p], x, 2);
      const Vec<T> odd = alternate_sum<T, finite>(points.lagrange[p], x, 1);
      put(p, even + odd), put(p + 1, even - odd);
    }
    if constexpr (finite < N) put(finite, alternate_sum<T, N>(points.lagrange[finite], x, 1));
  } else if constexpr (kind == Kind::kEvaluate) {
    put(0, x[0]);
    PO_UNROLL for (int p = 1; p < finite; p += 2) {
      const Vec<T> even = alternate_sum<T, K>(points.powers[p], x, 0);
      const Vec<T> odd = alternate_sum<T, K>(points.powers[p], x, 1);
      put(p, even + odd), put(p + 1, even - odd);
    }
    if constexpr (finite < N) put(finite, x[K - 1]);
  } else {
    PO_UNROLL for (int p = 1; p < finite; p += 2) {
      const Vec<T> plus = x[p], minus = x[p + 1];
      x[p] = plus + minus, x[p + 1] = plus - minus;
    }
    PO_UNROLL for (int l = 0; l < K; ++l) {
      Vec<T> sum = T(points.powers[1][l]) * x[1 + l % 2];
      PO_UNROLL for (int p = 3; p < finite; p += 2) sum += T(points.powers[p][l]) * x[p + l % 2];
      if (l == 0) sum += x[0];
      if (l == K - 1 && finite < N) sum += x[N - 1];
      put(l, sum);
    }
  }
}

template <class T, Kind kind, int N, int K>
void pass(const T* from, i64 from_step, T* to, i64 to_step, Loop outer, Loop inner) {
  for (; outer.count > 0; --outer.count, from += outer.from, to += outer.to) {
    const T* line = from;
    T* result = to;
    for (i64 i = inner.count; i > 0; --i, line += inner.from, result += inner.to) {
      // Keeps the compiler from giving each vector of the line a pointer of its own.
      asm("" : "+r"(line), "+r"(result));
      transform<T, kind, N, K>(line, from_step, result, to_step);
    }
  }
}

template <class T, Kind kind, int N, int K>
constexpr Pass<T> entry() {
  if constexpr (N == 1) return pass<T, Kind::kEvaluate, 1, 1>;
  if constexpr (2 <= K && K < N) return pass < T, kind, N, kind == Kind::kInterpolate ? N : K > ;
  return nullptr;
}

template <class T, Kind kind, int... I>
constexpr auto table(std::integer_sequence<int, I...>) {
  return std::array{entry<T, kind, I / kMostPoints + 1, I % kMostPoints>()...};
}

}  // namespace

template <class T>
Pass<T> pass_for(Kind kind, int n, int k) {
  constexpr auto all = std::make_integer_sequence<int, kMostPoints * kMostPoints>{};
  static constexpr std::array passes{table<T, Kind::kInterpolate>(all),
                                     table<T, Kind::kEvaluate>(all), table<T, Kind::kRecover>(all)};
  return passes[static_cast<int>(kind)][(n - 1) * kMostPoints + k];
}

template Pass<float> pass_for(Kind, int, int);
template Pass<double> pass_for(Kind, int, int);

double amplification(int n, int r) {
  static const auto known = [] {
    std::array<std::array<double, kMostPoints>, kMostPoints + 1> values{};
    values[1][1] = 1;
    for (int n = 3; n <= kMostPoints; ++n) {
      const Points points(n);
      const auto square = [](const double* row, int count) {
        double sum = 0;
        for (int l = 0; l < count; ++l) sum += row[l] * row[l];
        return sum;
      };
      for (int r = 2; r < n; ++r) {
        double variance = 0;
        for (int p = 0; p < n; ++p) {
          variance += square(points.lagrange[p], n) * square(points.powers[p], r) *
                      square(points.powers[p], n - r + 1);
        }
        values[n][r] = std::sqrt(variance / r / (n - r + 1));
      }
    }
    return values;
  }();
  return known[n][r];
}

}  // namespace po::conv::winograd_parts
