// The grid of an affine map, and its gradient.
#pragma once

#include "common_src/base.h"

namespace po::affine {

inline constexpr int kMostRank = 3;

// The points that the map is applied to. Axes are in the grid's order, so the image's last is
// first.
struct Lattice {
  // Of pixel j, from -1 to 1. An axis of one pixel has it at 0.
  template <class T>
  T coordinate(int axis, i64 j) const {
    const i64 span = sizes[axis] - align_corners;
    return span ? T(2 * j + 1 - sizes[axis]) / T(span) : 0;
  }

  i64 batch, sizes[kMostRank];  // 1 for the axes beyond the rank.
  int rank;
  bool align_corners;
};

}  // namespace po::affine

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::affine {

inline Lattice lattice_of(const Options& options, const Shape& grid) {
  Lattice lattice{grid[0], {1, 1, 1}, grid.rank() - 2, options.flag("align_corners")};
  for (int d = 0; d < lattice.rank; ++d) lattice.sizes[d] = grid[lattice.rank - d];
  return lattice;
}

// Inputs: theta, and the grid's shape.
inline void infer(const po_call& call) {
  const po_tensor& theta = call.inputs[0];
  const i64 rank = call.outputs[0].ndim - 2;
  require_type(theta, "theta", theta.dtype, 3);
  require_shape(theta, "theta", {theta.shape[0], rank, rank + 1});
  Shape grid = read_shape(call.inputs[1], rank + 2);
  for (int d = 0; d < rank; ++d) {
    require(grid[1 + d] != 0, "size must be at least 1, but is not on spatial axis ", d);
  }
  grid[0] = theta.shape[0], grid[rank + 1] = rank;
  set_output(call, 0, theta.dtype, grid);
}

// Input: the grid's gradient.
inline void infer_gradient(const po_call& call) {
  const po_tensor& upstream = call.inputs[0];
  const i64 rank = std::clamp<i64>(upstream.ndim - 2, 1, kMostRank);
  require_type(upstream, kUpstream, upstream.dtype, rank + 2);
  Shape grid = upstream;
  grid[rank + 1] = rank;
  require_shape(upstream, kUpstream, grid);
  set_output(call, 0, upstream.dtype, {grid[0], rank, rank + 1});
}

PO_VALIDATION("affine_grid", infer);
PO_VALIDATION("affine_grid_grad", infer_gradient);

}  // namespace po::affine
#endif
