#pragma once

#include "cuda_src/device/window.h"
#include "cuda_src/ops/conv.h"

#ifndef __CUDACC_RTC__
#include "common_src/ops/conv.h"
#endif

namespace po::cuda {

// Each input channel has `multiplier` output channels of its own.
template <class T>
struct Depthwise {
  const T *source, *other;
  T* result;
  ConvEpilogue<T> epilogue;
  // Its `inner` and blocks are those of the array that the threads follow.
  Slide<int> slide;
  int batch, taps;
  Divisor<int> multiplier;
  Divisor<int> planes;                  // Blocks of `slide` in a sample.
  int in_sample, in_channel, in_place;  // Strides.
  int out_sample, out_channel, out_place;
  int w_origin, w_channel, w_tap;
};

template <class T, bool Backward>
struct DepthwiseData {
  PO_KERNEL("conv/depthwise.cu", depthwise_data);
  Depthwise<T> conv;
  int threads;
};

// Taps whose sums a thread keeps at once: a whole 3x3 filter.
inline constexpr int kDepthwiseTaps = 9;

// The result is a weight gradient for each part of the positions.
template <class T>
struct DepthwiseWeight {
  PO_KERNEL("conv/depthwise.cu", depthwise_weight);
  Depthwise<T> conv;
  int channels, width;  // Output channels: in all, and in a block.
  int positions, part_size, tasks;
};

#ifndef __CUDACC_RTC__
class Session;

// `other` is the weights, or for their gradient dy.
template <class T>
struct Operands {
  const T *source, *other;
  T* result;
  i64 result_size;
  ConvEpilogue<T> epilogue = {};
};

// Whether the layer has at most two spatial axes.
inline bool is_flat(const conv::Problem& problem) {
  const WindowAxis& z = problem.window[0];
  return z.in == 1 && z.out == 1 && z.kernel == 1 && z.before == 0;
}

bool is_depthwise(const conv::Problem& problem);

// All sizes must fit an int.
template <class T>
void convolve_depthwise(Session&, const conv::Problem&, Direction, const Operands<T>&);
#endif

}  // namespace po::cuda
