// Cutting (batch, z, y, x) into tiles that fit a cache.
#pragma once

#include <array>

#include "common_src/arithmetic.h"

namespace po {

using Extent = std::array<i64, 4>;

// Shrinks a tile from the `whole` until it `fits`, or until cutting further would leave an
// axis shorter than its `halo`: the elements that neighbouring tiles both have to fetch.
template <class Fits>
Extent choose_tile(const Extent& whole, const Extent& halo, const Fits& fits) {
  // The batch is cut first, as it has no halo, and rows last, as they are contiguous.
  constexpr double kEagerness[] = {1e30, 1, 1, 1.0 / 16};
  Extent tile = whole;
  while (!fits(tile)) {
    int best = -1;
    i64 best_size = 0;
    double best_score = 0;
    for (int d = 0; d < 4; ++d) {
      const i64 size = even_piece(whole[d], tile[d] * 7 / 8);
      const double score = kEagerness[d] * tile[d] / (1 + halo[d]);
      if (size < tile[d] && size >= halo[d] && score > best_score) {
        best = d, best_size = size, best_score = score;
      }
    }
    if (best < 0) break;
    tile[best] = best_size;
  }
  return tile;
}

inline double elements(const Extent& extent) {
  return static_cast<double>(extent[0]) * extent[1] * extent[2] * extent[3];
}

// The tiles that cover an extent, in row-major order.
class TileGrid {
 public:
  TileGrid(const Extent& whole, const Extent& tile) : whole_(whole), tile_(tile) {
    for (int d = 0; d < 4; ++d) counts_[d] = ceil_div(whole[d], tile[d]);
  }

  i64 count() const { return counts_[0] * counts_[1] * counts_[2] * counts_[3]; }
  std::array<Range, 4> operator[](i64 index) const {
    std::array<Range, 4> ranges;
    for (int d = 3; d >= 0; index /= counts_[d--]) {
      ranges[d] = piece(index % counts_[d], tile_[d], whole_[d]);
    }
    return ranges;
  }

 private:
  Extent whole_, tile_, counts_;
};

// The strides of a dense tile whose positions hold `width` elements each.
inline Extent dense_strides(const Extent& extent, i64 width) {
  Extent strides{0, 0, 0, width};
  for (int d = 3; d > 0; --d) strides[d - 1] = checked_product(strides[d], extent[d]);
  return strides;
}

}  // namespace po
