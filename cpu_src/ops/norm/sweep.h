// One pass over a tile of (outer, channels, inner), with coefficients and sums for each channel.
//
// There are two ways to fill the vectors. By planes, a vector lies in one channel, whose
// coefficients and sums stay in registers. By columns, it runs along a row of several channels, and
// each column has its own coefficients and sums in L1. That suits small planes, and channels last.
#pragma once

#include <array>

#include "cpu_src/operation.h"
#include "cpu_src/ops/activations.h"
#include "cpu_src/simd/prefetch.h"

namespace po::norm {

inline constexpr i64 kMostColumns = 1024;

template <class T>
using Pair = std::array<Vec<T>, 2>;

// For an element, in either direction.
inline double cycles_with(const activations::Function& activation) {
  return 1 + activations::cycles_of(activation);
}

// The sum of each vector's lanes.
template <class T>
PO_INLINE std::array<T, 2> sum_each(Pair<T> pair) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  Vec<T> both = interleave<T, kHalf, 0>(pair[0], pair[1], lanes) +
                interleave<T, kHalf, 1>(pair[0], pair[1], lanes);
  if constexpr (kHalf > 1) {
    both = across_lanes<T, kHalf / 2>(both, [](Vec<T> a, Vec<T> b) { return a + b; });
  }
  return {both[0], both[kHalf]};
}

// Two sums of vectors. Each has two halves that take turns, which hides an addition's latency.
template <class T>
class PairSum {
 public:
  PO_INLINE void add(Pair<T> terms) {
    const Pair<T> added{next_[0] + terms[0], next_[1] + terms[1]};
    next_ = last_, last_ = added;
  }
  PO_INLINE std::array<T, 2> total() const {
    return sum_each<T>({next_[0] + last_[0], next_[1] + last_[1]});
  }

 private:
  Pair<T> next_{}, last_{};
};

struct Tile {
  i64 offset;           // Of its first element in x.
  i64 rows, row_pitch;  // Along the outer axis.
  Range channels;       // As the coefficients and the sums count them.
  i64 inner, channel_pitch;
  // By columns, how many rows are taken as one, which needs them to adjoin. 0 by planes.
  i64 joined_rows;
};

// Where a sweep puts each channel's two sums.
using Sums = std::array<double*, 2>;

// Gives each column of a tile its channel's value. Up to a vector more is written.
template <class T>
void spread_over_columns(const Tile& tile, const T* by_channel, T* by_column);
template <class T>
void sum_columns(const Tile& tile, const T* first, const T* second, Sums sums);

// Calls body(offset, count, coefficients) for each vector of the tile. If that returns a Pair,
// which must be 0 beyond `count`, each channel's totals go to `sums`. `body` should capture by
// value, which keeps it in registers.
template <class T, size_t K, class Body>
__attribute__((flatten, noinline)) void sweep(const Tile tile,
                                              const std::array<const T*, K> coefficients,
                                              const Sums sums, const Body body) {
  using Values = std::array<Vec<T>, K>;
  constexpr bool kSums = !std::is_void_v<decltype(body(0, Whole{}, Values{}))>;
  if (!tile.joined_rows) {
    for (i64 c = tile.channels.begin; c < tile.channels.end; ++c) {
      Values values;
      PO_UNROLL for (size_t k = 0; k < K; ++k) values[k] = splat(coefficients[k][c]);
      PairSum<T> sum;
      i64 first = tile.offset + (c - tile.channels.begin) * tile.channel_pitch;
      for (i64 row = 0; row < tile.rows; ++row, first += tile.row_pitch) {
        for_each_vector<T>(tile.inner, [&](i64 j, auto count) {
          if constexpr (kSums) {
            sum.add(body(first + j, count, values));
          } else {
            body(first + j, count, values);
          }
        });
      }
      if constexpr (kSums) {
        const std::array<T, 2> total = sum.total();
        sums[0][c] = total[0], sums[1][c] = total[1];
      }
    }
    return;
  }

  alignas(kCacheLine) T columns[K + 2][kMostColumns + kCacheLine];
  T *const first_sums = columns[K], *const second_sums = columns[K + 1];
  const i64 width = tile.channels.size() * tile.inner;
  for (size_t k = 0; k < K; ++k) spread_over_columns(tile, coefficients[k], columns[k]);
  for (i64 j = 0; kSums && j < width * tile.joined_rows; j += kLanes<T>) {
    store(first_sums + j, Vec<T>{}), store(second_sums + j, Vec<T>{});
  }
  for (i64 row = 0; row < tile.rows; row += tile.joined_rows) {
    const i64 first = tile.offset + row * tile.row_pitch;
    const i64 length = width * std::min(tile.joined_rows, tile.rows - row);
    for_each_vector<T>(length, [&](i64 j, auto count) {
      Values values;
      PO_UNROLL for (size_t k = 0; k < K; ++k) values[k] = load(columns[k] + j, count);
      if constexpr (kSums) {
        const Pair<T> terms = body(first + j, count, values);
        store(first_sums + j, load(first_sums + j) + terms[0]);
        store(second_sums + j, load(second_sums + j) + terms[1]);
      } else {
        body(first + j, count, values);
      }
    });
  }
  if constexpr (kSums) sum_columns(tile, first_sums, second_sums, sums);
}

}  // namespace po::norm
