// The output and the weight gradient of a float32 layer with few input channels, as a network's
// first layer has.
#pragma once

#include "cuda_src/ops/conv/depthwise.h"

namespace po::cuda {

// A thread has sums for this many output channels. In the forward pass it has them at this many
// positions, a warp apart.
inline constexpr int kStemChannels = 16, kStemPositions = 4;

struct StemAxis {
  Divisor<int> kernel, stride;
  int in, out, dilation, before;
  Divisor<int> tile, tiles;  // Outputs in a tile, and tiles in an image.
  Divisor<int> patch;        // The inputs under a tile. Along x it is a multiple of the stride.
};

// A block works on a tile of one sample at a time, for `block_channels` output channels.
struct Stem {
  const float *x, *other;  // `other` is the weights, or for their gradient dy.
  float* result;
  StemAxis rows, columns;
  Divisor<int> in_channels, block_channels, channel_blocks;
  Divisor<int> steps;  // The taps of all input channels.
  int out_channels, patch_size, tasks;
  bool flip, channels_last;
};

template <int Positions>
struct StemOutput {
  PO_KERNEL("conv/stem.cu", conv_stem);
  Stem stem;
  ConvEpilogue<float> epilogue;
};

// A thread has `Steps` steps, a warp apart. The result is a weight gradient for each part of the
// tiles.
template <int Steps>
struct StemWeight {
  PO_KERNEL("conv/stem.cu", conv_stem_weight);
  Stem stem;
  Divisor<int> block_steps, step_blocks;
  int position_warps, tiles, part_size;
};

// Floats from one row of output channels to the next in shared memory. The extra pack spreads the
// rows over the banks.
constexpr int stem_pitch(int block_channels) { return block_channels + kPack<float>; }

#ifndef __CUDACC_RTC__
// Returns false, and launches nothing, if the pass is better left to the matrix product. All sizes
// must fit an int.
bool convolve_stem(Session&, const conv::Problem&, Direction, const Operands<float>&);
#endif

}  // namespace po::cuda
