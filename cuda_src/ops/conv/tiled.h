// Convolution in float32 with one or a few channels in each group, by filters of any size, with a
// stride and a dilation of 1.
#pragma once

#include "cuda_src/ops/conv/depthwise.h"

namespace po::cuda {

// A thread's sums are a square of this side: of outputs, or for the weight gradient of taps.
inline constexpr int kSquare = 4;

// A block copies this many rows and packs of each of its planes to shared memory, with zeros for
// whatever lies outside the image.
struct TiledSource {
  const float* data;
  int channels, height, width;
  int top, left;  // Where the first tile's part begins, perhaps outside. `left` starts a pack.
  Divisor<int> rows, packs;
  bool packed;  // Whether the image's rows are aligned packs.
};

// The target is the result, or for the weight gradient dy. A block takes one tile of it in a few
// samples of one channel. For the weight gradient, each pair of an output and an input channel
// counts as a channel.
struct TiledConv {
  TiledSource source;
  int phase;           // The columns that the source's part has before the tile's first tap.
  int batch, samples;  // In all, and in a block.
  int height, width;   // The target's.
  int tile_height, tile_width;
  Divisor<int> channels, across, down;  // Blocks along each axis.
  int filter_height, filter_width;
  Divisor<int> sources, targets;  // Channels in a group.
  int w_origin, w_source, w_target, w_tap;
  int second_words;  // Where in shared memory the filter, or dy, starts.
};

// The output, or with the filter reversed the input gradient.
struct TiledData {
  PO_KERNEL("conv/tiled.cu", depthwise_tiled);
  TiledConv conv;
  const float* filter;
  float* result;
  ConvEpilogue<float> epilogue;
  Divisor<int> across, down;  // Squares in a tile.
  Divisor<int> filter_pitch;
  bool packed;  // Whether the rows of the result, and of what is added, are aligned packs.
};

// The result is a weight gradient for each block of a channel. Its threads form teams, with a
// member for each square of taps. A team takes pieces of dy, of one pack by `band` rows.
struct TiledWeight {
  PO_KERNEL("conv/tiled.cu", depthwise_tiled_weight);
  TiledConv conv;
  TiledSource dy;
  float* result;
  Divisor<int> across, down;  // Squares in the filter.
  Divisor<int> bands;
  int band, teams;
};

#ifndef __CUDACC_RTC__
// Returns false, having done nothing, if these kernels do not suit the layer.
bool convolve_by_tiles(Session&, const conv::Problem&, Direction, const Operands<float>&);
#endif

}  // namespace po::cuda
