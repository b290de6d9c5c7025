#include "cpu_src/ops/conv/implicit_gemm/microkernel.h"

#include <array>

namespace po::conv {
namespace {

// Sums from zero and adds C last, so that rounding errors grow by blocks, not by steps. Each step
// asks for memory `pace` bytes further on from `ahead`. Returns how far that has got.
template <class T, Vectors kind, int M, int N>
const char* multiply_tiles(const Product<T>& product, const Offsets* rows, i64 tiles,
                           const char* ahead, i64 pace) {
  constexpr int lanes = kLanes<T>;
  for (; tiles > 0; --tiles, rows += M) {
    const T* a[M];
    Vec<T> sums[M][N];
    PO_UNROLL for (int m = 0; m < M; ++m) {
      a[m] = product.a + rows[m].a;
      // Keeps the compiler from adding product.a again at every step.
      asm("" : "+r"(a[m]));
      PO_UNROLL for (int n = 0; n < N; ++n) sums[m][n] = Vec<T>{};
    }
    const T* const b_base = product.b;
    const Offsets *step = product.steps, *const end = step + product.step_count;
    do {
      const T* b_row = b_base + step->other;
      const i64 offset = step->a;
      // Higher tiles have no register to spare.
      if constexpr (kind == Vectors::kB && M <= 6) __builtin_prefetch(ahead += pace, 0, 2);
      Vec<T> b[N];
      PO_UNROLL for (int n = 0; n < N; ++n) {
        b[n] = kind == Vectors::kA ? splat(b_row[n]) : load(b_row + n * lanes);
      }
      PO_UNROLL for (int m = 0; m < M; ++m) {
        Vec<T> value = kind == Vectors::kB ? splat(a[m][offset]) : load(a[m] + offset);
        if constexpr (N > 1) keep_in_register(value);
        PO_UNROLL for (int n = 0; n < N; ++n) sums[m][n] += value * b[n];
      }
    } while (++step != end);
    T* const c = product.c;
    const T* const start = product.start;
    PO_UNROLL for (int m = 0; m < M; ++m) {
      T* to = c + rows[m].other;
      const T* from = start ? start : to;
      PO_UNROLL for (int n = 0; n < N; ++n) {
        store(to + n * lanes, sums[m][n] + load(from + n * lanes));
      }
    }
  }
  return ahead;
}

template <class T>
using TileFunction = const char* (*)(const Product<T>&, const Offsets*, i64, const char*, i64);

template <class T, Vectors kind, int N, int... M>
constexpr auto by_rows(std::integer_sequence<int, M...>) {
  return std::array<TileFunction<T>, kTileRows[0]>{multiply_tiles<T, kind, M + 1, N>...};
}

template <class T, Vectors kind, int... N>
constexpr auto by_vectors(std::integer_sequence<int, N...>) {
  return std::array{by_rows<T, kind, N + 1>(std::make_integer_sequence<int, kTileRows[N]>{})...};
}

}  // namespace

template <class T>
void multiply(Vectors kind, const Product<T>& product) {
  constexpr auto widths = std::make_integer_sequence<int, kTileVectors>{};
  static constexpr std::array functions{by_vectors<T, Vectors::kA>(widths),
                                        by_vectors<T, Vectors::kB>(widths),
                                        by_vectors<T, Vectors::kBoth>(widths)};
  const auto& tile = functions[static_cast<int>(kind)][product.vectors - 1];
  const i64 most = kTileRows[product.vectors - 1], count = product.row_count;
  if (count == 0 || product.step_count == 0) return;
  // Tiles of two neighbouring heights, since a low last one would wait on its own sums.
  const i64 tiles = (count + most - 1) / most, low = count / tiles, higher = count % tiles;
  const char* ahead = static_cast<const char*>(product.ahead.data ? product.ahead.data : product.b);
  const i64 pace =
      std::min<i64>(float(product.ahead.bytes) / (tiles * product.step_count) + 0.99f, kCacheLine);
  if (higher > 0) ahead = tile[low](product, product.rows, higher, ahead, pace);
  tile[low - 1](product, product.rows + higher * (low + 1), tiles - higher, ahead, pace);
}

template void multiply(Vectors, const Product<float>&);
template void multiply(Vectors, const Product<double>&);

}  // namespace po::conv
