#include "cpu_src/simd/tile_product.h"

#include <array>

#include "common_src/arithmetic.h"

namespace po {
namespace {

// Two fewer than the tables of a convolution allow, as prefetching takes registers too.
constexpr int rows_for(int vectors) { return std::min(kTileRows[vectors - 1], 8); }

// Steps between prefetches, and the lines that each stream may then ask for.
constexpr int kGroup = 4, kLines = kVectorBytes < 64 ? 1 : 2;

struct Stream {
  const char *next, *end;
  i64 step, bytes, pitch;

  PO_INLINE void advance() {
    PO_UNROLL for (int i = 0; i < kLines; ++i, next += step) __builtin_prefetch(next, 0, 2);
    if (next >= end) end += pitch, next = end - bytes;
  }
};

// Sums from zero and adds C last, so that rounding errors grow by blocks, not by steps.
template <class T, int M, int N>
void multiply_tiles(const Matrices<T>& p, i64 row, i64 tiles, i64 column, Stream* streams) {
  constexpr int lanes = kLanes<T>;
  Stream first = streams[0], second = streams[1];
  const i64 a_row = p.a_row, a_step = p.a_step, b_step = p.b_step;
  for (; tiles > 0; --tiles, row += M) {
    Vec<T> sums[M][N];
    PO_UNROLL for (int m = 0; m < M; ++m) PO_EACH(n) sums[m][n] = Vec<T>{};
    // Two pointers and one stride reach all the rows.
    const T *a[2] = {p.a + row * a_row, p.a + (row + 4) * a_row}, *b_row = p.b + column;
    const auto step = [&]() __attribute__((always_inline)) {
      Vec<T> b[N];
      PO_EACH(n) b[n] = load(b_row + n * lanes);
      PO_UNROLL for (int m = 0; m < M; ++m) {
        Vec<T> value = splat(a[m / 4][m % 4 * a_row]);
        if constexpr (N > 1) keep_in_register(value);
        PO_EACH(n) sums[m][n] += value * b[n];
      }
      a[0] += a_step, a[1] += a_step, b_row += b_step;
      asm("" : "+r"(a[0]), "+r"(a[1]));
    };
    for (i64 groups = p.steps / kGroup; groups > 0; --groups) {
      first.advance(), second.advance();
      PO_UNROLL for (int i = 0; i < kGroup; ++i) step();
    }
    _Pragma("GCC unroll 1") for (i64 rest = p.steps % kGroup; rest > 0; --rest) step();
    T* to = p.c + row * p.c_row + column;
    const i64 c_row = p.c_row;
    if (p.add) {
      PO_UNROLL for (int m = 0; m < M; ++m) PO_EACH(n) sums[m][n] +=
          load(to + m * c_row + n * lanes);
    }
    PO_UNROLL for (int m = 0; m < M; ++m) PO_EACH(n) store(to + m * c_row + n * lanes, sums[m][n]);
  }
  streams[0] = first, streams[1] = second;
}

template <class T>
using TileFunction = void (*)(const Matrices<T>&, i64, i64, i64, Stream*);

template <class T, int N, int... M>
constexpr auto by_rows(std::integer_sequence<int, M...>) {
  return std::array<TileFunction<T>, rows_for(1)>{multiply_tiles<T, M + 1, N>...};
}

template <class T, int... N>
constexpr auto by_vectors(std::integer_sequence<int, N...>) {
  return std::array{by_rows<T, N + 1>(std::make_integer_sequence<int, rows_for(N + 1)>{})...};
}

}  // namespace

template <class T>
void multiply(const Matrices<T>& p) {
  static constexpr auto functions = by_vectors<T>(std::make_integer_sequence<int, kTileVectors>{});
  // Strips and tiles of near-equal sizes, since a small last one would wait on its own sums.
  const int strips = (p.vectors + kTileVectors - 1) / kTileVectors;
  const int widest = (int(p.vectors) + strips - 1) / strips;
  const unsigned most = rows_for(widest), tiles = (unsigned(p.rows) + most - 1) / most;
  const unsigned low = unsigned(p.rows) / tiles, higher = p.rows - low * tiles;
  Stream streams[2];
  const float share = 1 / float(std::max<i64>(p.steps / kGroup, 1) * kLines * tiles * strips);
  for (int i = 0; i < 2; ++i) {
    const auto [data, bytes, rows, pitch] = p.ahead[i];
    const char* first = static_cast<const char*>(data ? data : p.b);
    const i64 step = std::min<i64>(bytes * rows * share + 0.99f, kCacheLine);
    streams[i] = {first, first + bytes, step, bytes, pitch};
  }
  for (i64 done = 0, left = strips; left > 0; --left) {
    const i64 vectors = p.vectors - done > (widest - 1) * left ? widest : widest - 1;
    const auto& tile = functions[vectors - 1];
    if (higher > 0) tile[low](p, 0, higher, done * kLanes<T>, streams);
    tile[low - 1](p, higher * (low + 1), tiles - higher, done * kLanes<T>, streams);
    done += vectors;
  }
}

template void multiply(const Matrices<float>&);
template void multiply(const Matrices<double>&);

}  // namespace po
