// A sliding window's geometry, as kernels take it.
#pragma once

#include "cuda_src/device/kernel.h"

namespace po::cuda {

// Output o reads the inputs o * stride + tap * dilation - before, for tap < kernel.
template <class I>
struct Axis {
  Divisor<I> in, out, stride, dilation;
  I kernel, before, after;
};

// The arrays are (outer, z, y, x, inner), where `inner` is 1 unless channels are last.
template <class I>
struct Slide {
  Axis<I> axes[3];
  Divisor<I> inner;
  I in_block, out_block;  // Elements for each `outer`.
};

// A thread takes one place of this many samples or planes. They share its index arithmetic,
// and their loads are in flight together.
inline constexpr int kRepeats = 4;

}  // namespace po::cuda
