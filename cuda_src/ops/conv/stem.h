// The output of a float32 layer with few input channels, as a network's first layer has.
#pragma once

#include "cuda_src/ops/conv/depthwise.h"

namespace po::cuda {

// A thread's sums: so many positions, a warp apart, by so many output channels.
inline constexpr int kStemPositions = 4, kStemChannels = 16;

struct StemAxis {
  Divisor<int> kernel, stride;
  int in, out, dilation, before;
  Divisor<int> tile, tiles;  // Outputs in a tile, and tiles in an image.
  Divisor<int> patch;        // The inputs under a tile. Along x it is a multiple of the stride.
};

// A block computes a tile of one sample for `block_channels` output channels.
struct StemConv {
  PO_KERNEL("conv/stem.cu", conv_stem);
  const float *x, *w;
  float* y;
  ConvEpilogue<float> epilogue;
  StemAxis rows, columns;
  Divisor<int> in_channels, block_channels, channel_blocks;
  Divisor<int> steps;  // Of each sum: the taps of all input channels.
  int out_channels, patch_size, tasks;
  bool flip, channels_last;
};

// Floats from one step's weights to the next in shared memory. The extra pack spreads the steps of
// a channel over the banks.
constexpr int stem_weight_pitch(int block_channels) { return block_channels + kPack<float>; }

#ifndef __CUDACC_RTC__
// Launches the forward pass, unless the layer is better left to the matrix product. All sizes must
// fit an int.
bool convolve_stem(Session&, const conv::Problem&, const Operands<float>&);
#endif

}  // namespace po::cuda
