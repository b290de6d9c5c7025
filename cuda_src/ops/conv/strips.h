// Depthwise convolution in float32 by the usual small filters, a strip of outputs for each thread.
#pragma once

#include "cuda_src/ops/conv/depthwise.h"

namespace po::cuda {

// What a row of a strip holds. Forms other than kColumn move it in one instruction.
enum StripForm {
  kColumn,    // One or two outputs of a plane of any width.
  kColumns,   // The outputs over four inputs of a plane.
  kChannels,  // One output in each of four channels, which are last.
};

// The outputs of a strip. Their inputs should fit a thread's registers.
struct StripSize {
  int rows, columns, channels;
};

constexpr StripSize strip_size(int form, int stride) {
  if (form == kColumns) return {4, 4 / stride, 1};
  if (form == kChannels) return {4 / stride, 1, 4};
  // A tall strip spreads its index arithmetic, and 7 divides the sizes that ImageNet's halve to.
  return stride == 1 ? StripSize{7, 2, 1} : StripSize{4, 1, 1};
}

// An array of images, as the strips lie on it.
struct StripImages {
  int height, width;
  int top, left;                     // Where the first strip's part begins, perhaps outside.
  int sample, channel, row, column;  // Strides.
};

struct StripConv {
  const float *source, *other;
  float* result;
  ConvEpilogue<float> epilogue;
  StripImages from, to;  // The source, and the result or for the weight gradient dy.
  // Strips along each axis.
  Divisor<int> across, down, deep;
  int w_origin, w_channel, w_tap;
};

// The output, or with a stride of 1 the input gradient. With a stride of 2 that is `Backward`.
template <int Form, int Taps, int Stride, bool Backward>
struct StripData {
  PO_KERNEL("conv/strips.cu", depthwise_strips);
  StripConv conv;
  int strips;
};

// A warp sums `part_size` strips of each of `width` neighbouring places along the channels. The
// result is a weight gradient for each part.
template <int Form, int Taps, int Stride>
struct StripWeight {
  PO_KERNEL("conv/strips.cu", depthwise_strips_weight);
  StripConv conv;
  Divisor<int> width, teams;  // `teams` warps share a part.
  int strips, part_size, warps;
};

#ifndef __CUDACC_RTC__
// Whether these kernels take a layer that `is_depthwise`.
bool suits_strips(const conv::Problem& problem);

void convolve_by_strips(Session&, const conv::Problem&, Direction, Operands<float>);
#endif

}  // namespace po::cuda
