// How a pooling is cut into tiles, and each tile's work into steps.
#pragma once

#include <vector>

#include "cpu_src/ops/pool/problem.h"

namespace po::pool {

// Some channels of some samples, within a box.
struct Tile {
  Range samples, channels;
  Box box;
};

// The strides of an array, or of a tile's copy.
struct Strides {
  Extent outer;  // Sample, z, y, x.
  i64 channel;
};

// The spatial axes that one step pools along.
using Axes = std::array<bool, kSpatialAxes>;

class Plan {
 public:
  // `lanes` is 1 without vectors. Tasks own tiles of the outputs, or for a gradient of the inputs.
  Plan(const Problem& problem, bool gradient, int lanes, i64 element_bytes);

  i64 tasks() const { return ceil_div(channels_, block_) * grid_.count(); }
  Tile tile(i64 task) const;
  double cycles() const;

  Window window;
  // Whether a tile of planes is first transposed, so that they become its channels.
  bool transposed;
  Strides in, out;
  std::vector<Axes> steps;

 private:
  // A window's taps along an axis, or for a gradient the windows that hold an input.
  double taps(int d) const;
  void choose_steps();
  void choose_tiles(i64 element_bytes);

  const bool gradient_;
  const int lanes_;
  i64 samples_, channels_, block_;
  TileGrid grid_{{1, 1, 1, 1}, {1, 1, 1, 1}};
};

}  // namespace po::pool
