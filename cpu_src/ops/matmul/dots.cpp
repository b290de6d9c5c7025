// A thin product as dot products, with vectors along the steps. The tall operand streams through
// once, a few rows at a time, and the thin one stays in the cache.
#include "cpu_src/ops/matmul/dots.h"

#include "cpu_src/operation.h"
#include "cpu_src/runtime/shares.h"

namespace po::gemm {
namespace {

// A tile is 4 rows by up to 3 columns. With its operands, that fills 16 registers.
constexpr int kTileRows = 4, kTileColumns = 3;
// Of the thin operand's stretch, which every row meets: well within L2.
constexpr i64 kThinBytes = 128 << 10, kMostSteps = 8192;

template <class T>
struct Tile {
  const T *a, *b;
  i64 a_row, b_column, steps;
  T* c;
  i64 c_row, c_column;
  bool add;
};

// Leaves the sum of each of four vectors' lanes in `totals`.
template <class T>
PO_INLINE void sum_four(Vec<T> a, Vec<T> b, Vec<T> c, Vec<T> d, T* totals) {
  constexpr int half = kLanes<T> / 2, quarter = std::max(half / 2, 1);
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  const auto halves = [&](Vec<T> p, Vec<T> q) {
    return interleave<T, half, 0>(p, q, lanes) + interleave<T, half, 1>(p, q, lanes);
  };
  const Vec<T> ac = halves(a, c), bd = halves(b, d);
  if constexpr (half == 1) {
    totals[0] = ac[0], totals[1] = bd[0], totals[2] = ac[1], totals[3] = bd[1];
  } else {
    Vec<T> all =
        interleave<T, quarter, 0>(ac, bd, lanes) + interleave<T, quarter, 1>(ac, bd, lanes);
    if constexpr (quarter > 1) {
      all = across_lanes<T, quarter / 2>(all, [](Vec<T> p, Vec<T> q) { return p + q; });
    }
    PO_UNROLL for (int i = 0; i < 4; ++i) totals[i] = all[i * quarter];
  }
}

// With kAlone, the tile's four sums are those of one row, and take its vectors in turn.
template <class T, int N, bool kAlone>
PO_INLINE void dot_tile(const Tile<T>& t, const T* a, T* c) {
  constexpr i64 kAdvance = (kAlone ? kTileRows : 1) * kLanes<T>;
  Vec<T> sums[kTileRows][N] = {};
  const auto accumulate = [&](int m, i64 k, auto count) {
    const Vec<T> value = load(a + (kAlone ? 0 : m * t.a_row) + k, count);
    PO_EACH(n) sums[m][n] += value * load(t.b + n * t.b_column + k, count);
  };
  i64 k = 0;
  for (; k + kAdvance <= t.steps; k += kAdvance) {
    PO_UNROLL for (int m = 0; m < kTileRows; ++m)
        accumulate(m, k + kAlone * m * kLanes<T>, Whole{});
  }
  for (; k < t.steps; k += kLanes<T>) {
    const int count = std::min<i64>(kLanes<T>, t.steps - k);
    PO_UNROLL for (int m = 0; m < (kAlone ? 1 : kTileRows); ++m) accumulate(m, k, count);
  }
  PO_EACH(n) {
    T totals[kTileRows];
    sum_four<T>(sums[0][n], sums[1][n], sums[2][n], sums[3][n], totals);
    if (kAlone) totals[0] = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    PO_UNROLL for (int m = 0; m < (kAlone ? 1 : kTileRows); ++m) {
      T& result = c[m * t.c_row + n * t.c_column];
      result = t.add ? result + totals[m] : totals[m];
    }
  }
}

template <class T, int N>
void dot_rows(const Tile<T> t, Range rows) {
  i64 row = rows.begin;
  for (; row + kTileRows <= rows.end; row += kTileRows) {
    dot_tile<T, N, false>(t, t.a + row * t.a_row, t.c + row * t.c_row);
  }
  for (; row < rows.end; ++row) dot_tile<T, N, true>(t, t.a + row * t.a_row, t.c + row * t.c_row);
}

// Every column, for a few rows at a time, which stay in L1 meanwhile.
template <class T>
void dot_block(const Tile<T>& whole, Range rows, i64 columns) {
  const i64 cached = std::max<i64>((16 << 10) / sizeof(T) / whole.steps / kTileRows, 1) * kTileRows;
  const i64 height = columns > kTileColumns ? cached : rows.size();
  const i64 width = even_piece(columns, kTileColumns);
  for (i64 top = rows.begin; top < rows.end; top += height) {
    for (i64 column = 0; column < columns; column += width) {
      Tile<T> t = whole;
      t.b += column * t.b_column, t.c += column * t.c_column;
      constexpr void (*functions[])(Tile<T>, Range) = {dot_rows<T, 1>, dot_rows<T, 2>,
                                                       dot_rows<T, 3>};
      functions[std::min(width, columns - column) - 1](t, Range{top, top + height} & rows);
    }
  }
}

}  // namespace

template <class T>
void multiply_by_dots(const Gemm<T>& g) {
  const i64 depth =
      even_piece(g.steps, std::min<i64>(kThinBytes / sizeof(T) / g.columns, kMostSteps));
  const i64 stretches = ceil_div(g.steps, depth), size = g.groups * g.rows * g.columns;
  const double per_row = (1.0 * g.steps / kLanes<T> + 4) * (1 + 0.5 * g.columns);
  const double cycles = per_row * g.groups * g.rows;
  // Whole tiles, so that a row's sum is the same in any task.
  const i64 height = round_up(std::clamp<double>(3e4 / per_row, 32, g.rows + 32.0), kTileRows);
  const i64 down = ceil_div(g.rows, height);
  const i64 shares = count_shares(stretches, g.groups * down, cycles, 8.0 * size);
  const i64 blocks = shares * g.groups * down;
  const i64 together = std::clamp<double>(2e4 * blocks / cycles, 1, blocks);
  const int threads = threads_for(cycles);
  const bool packs = g.b_step.step != 1;
  const Partials<T> partials(g.c, size, shares);
  // A thread's copy of B's stretch, and where that came from.
  struct Packed {
    explicit Packed(i64 size) : data(size) {}
    Buffer<T> data;
    std::pair<const T*, i64> source{};
  };
  PerThread<Packed> copies(threads);

  parallel_for(ceil_div(blocks, together), threads, [&](i64 task, int thread) {
    const Range some = piece(task, together, blocks);
    for (i64 i = some.begin; i < some.end; ++i) {
      const i64 share = i / down / g.groups, group = i / down % g.groups;
      const Range own = share_of(share, shares, stretches);
      for (i64 s = own.begin; s < own.end; ++s) {
        const Range steps = piece(s, depth, g.steps);
        Tile<T> tile{g.a + g.a_group.offset(group, g.group_run) + steps.begin,
                     g.b + g.b_group.offset(group, g.group_run) + steps.begin * g.b_step.step,
                     g.a_row,
                     g.b_column.step,
                     steps.size(),
                     partials[share] + group * g.c_group,
                     g.c_row,
                     g.c_column.step,
                     s > own.begin};
        if (packs) {
          Packed& copy = copies.get(thread, depth * g.columns);
          if (std::exchange(copy.source, {tile.b, s}) != std::pair{tile.b, s}) {
            copy_strided(copy.data.get(), tile.b,
                         {{g.columns, depth, g.b_column.step}, {steps.size(), 1, g.b_step.step}});
          }
          tile.b = copy.data.get(), tile.b_column = depth;
        }
        dot_block(tile, piece(i % down, height, g.rows), g.columns);
      }
    }
  });
  partials.sum();
}

template void multiply_by_dots(const Gemm<float>&);
template void multiply_by_dots(const Gemm<double>&);

}  // namespace po::gemm
