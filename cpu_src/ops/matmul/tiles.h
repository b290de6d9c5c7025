// The innermost loops of a matrix product: a few rows of C, one tile of registers at a time.
#pragma once

#include <array>

#include "cpu_src/ops/matmul/fetcher.h"
#include "cpu_src/simd/vector.h"

namespace po::gemm {

// A tile's sums take three quarters of the vector registers.
inline constexpr int kRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kVectors = 4;
#else
inline constexpr int kVectors = 2;
#endif
template <class T>
inline constexpr i64 kColumns = kVectors * kLanes<T>;

// C[row][column] (+)= the sum over steps of A[row][step] * B[step][column], for up to kRows rows.
// Strides are in elements. B's columns come in strips of kColumns, which are `b_strip` apart.
template <class T>
struct Panel {
  const T* a;
  i64 a_row, a_step;
  const T* b;
  i64 b_step, b_strip;
  T* c;
  i64 c_row;
  i64 steps, columns;
  bool add;
  Fetcher* fetcher;  // If not null, it advances every kStepsPerFetch steps of each tile.
  i64 next_b;        // If not 0, the offset from B's rows to those that are fetched meanwhile.
};

inline constexpr int kStepsPerFetch = 8;

// Sums from zero and adds C last, so that rounding errors grow by blocks and not by steps.
template <class T, int M, int N, class Count, class Stored>
PO_INLINE void multiply_tile(const Panel<T>& p, const T* b, T* c, Count count, Stored stored) {
  Vec<T> sums[M][N];
  PO_UNROLL for (int m = 0; m < M; ++m) PO_EACH(n) sums[m][n] = Vec<T>{};
  // Two pointers and one stride reach all the rows, which saves registers.
  const T *upper = p.a, *lower = p.a + 3 * p.a_row;
  const auto step = [&](i64 k) __attribute__((always_inline)) {
    Vec<T> row[N];
    PO_EACH(n) row[n] = load_strip<N>(b + k * p.b_step, n, count);
    PO_UNROLL for (int m = 0; m < M; ++m) {
      // Named, as GCC 12 with UBSan miscompiles a subscript of a conditional.
      const T* const rows = m < 3 ? upper : lower;
      const Vec<T> value = splat(rows[m % 3 * p.a_row + k * p.a_step]);
      PO_EACH(n) sums[m][n] += value * row[n];
    }
  };
  const auto advance = [&](i64 steps) __attribute__((always_inline)) {
    upper += steps * p.a_step, lower += steps * p.a_step, b += steps * p.b_step;
    asm("" : "+r"(upper), "+r"(lower));
  };
  const int together = __builtin_constant_p(p.a_step) ? 4 : 1;
  i64 left = p.steps;
  for (; left >= 4; left -= 4) {
    if (p.fetcher && left % kStepsPerFetch < 4) p.fetcher->advance();
    PO_UNROLL for (int k = 0; k < 4; ++k) {
      step(k % together);
      if ((k + 1) % together == 0) advance(together);
    }
  }
  _Pragma("GCC unroll 1") for (; left > 0; --left) step(0), advance(1);
  if (p.add) {
    PO_UNROLL for (int m = 0; m < M; ++m) PO_EACH(n) sums[m][n] +=
        load_strip<N>(c + m * p.c_row, n, count);
  }
  PO_UNROLL for (int m = 0; m < M; ++m) PO_EACH(n)
      store_strip<N>(c + m * p.c_row, n, sums[m][n], stored);
}

template <class T, int M, int N = kVectors>
PO_INLINE void multiply_last_tile(const Panel<T>& p, const T* b, T* c, int columns) {
  if constexpr (N > 1) {
    if (columns <= (N - 1) * kLanes<T>) return multiply_last_tile<T, M, N - 1>(p, b, c, columns);
  }
  const int count = columns - (N - 1) * kLanes<T>;
  multiply_tile<T, M, N>(p, b, c, count, count);
}

// A nonzero AStep says that A has that step and that B is packed, which the compiler then knows.
template <class T, int M, int AStep = 0>
void multiply_rows(const Panel<T>& given) {
  Panel<T> p = given;
  if (AStep) p.a_step = AStep, p.b_step = kColumns<T>;
  if (AStep > 1) p.a_row = 1;
  constexpr i64 kLine = kCacheLine / sizeof(T);
  // Shorter sums end before a prefetch could help.
  const bool is_long = p.steps >= 16;
  const T* b = p.b;
  i64 column = 0;
  for (; column + kColumns<T> <= p.columns; column += kColumns<T>, b += p.b_strip) {
    if (is_long) {
      // The next panel's, if this one would be done before its own could arrive.
      const T* const c = p.c + (p.steps < 128 ? M * p.c_row : 0) + column + kLine - 1;
      PO_UNROLL for (int m = 0; m < M; ++m) prefetch_strip<kVectors>(c + m * p.c_row);
    }
    for (i64 k = 0; !AStep && p.next_b && k < p.steps; ++k) {
      PO_UNROLL for (int i = 0; i < kColumns<T>; i += kLine)
          __builtin_prefetch(b + p.next_b + k * p.b_step + i, 0, 2);
    }
    multiply_tile<T, M, kVectors>(p, b, p.c + column, Whole{}, Whole{});
  }
  if (column < p.columns) multiply_last_tile<T, M>(p, b, p.c + column, p.columns - column);
}

// Several panels of a dense C that is at most one tile wide, where nothing is added. Storing part
// of a vector is slow on AMD's processors, so each row runs over into the next, which is stored
// later. The caller must have a vector's worth of rows still to write after these.
template <class T, int N = kVectors>
void multiply_narrow(Panel<T> p, i64 panels, i64 a_panel) {
  if constexpr (N > 1) {
    if (p.columns <= (N - 1) * kLanes<T>) return multiply_narrow<T, N - 1>(p, panels, a_panel);
  }
  const int count = p.columns - (N - 1) * kLanes<T>;
  for (; panels > 0; --panels, p.a += a_panel, p.c += kRows * p.c_row) {
    multiply_tile<T, kRows, N>(p, p.b, p.c, count, Whole{});
  }
}

template <class T, int... M>
constexpr auto by_rows(std::integer_sequence<int, M...>) {
  return std::array{multiply_rows<T, M + 1>...};
}

template <class T>
void multiply_panel(const Panel<T>& panel, int rows) {
  static constexpr auto functions = by_rows<T>(std::make_integer_sequence<int, kRows>{});
  if (rows == kRows && panel.b_step == kColumns<T>) {
    if (panel.a_step == 1) return multiply_rows<T, kRows, 1>(panel);
    if (panel.a_step == kRows && panel.a_row == 1) return multiply_rows<T, kRows, kRows>(panel);
  }
  functions[rows - 1](panel);
}

}  // namespace po::gemm
