// One output of a signal convolution by its definition, for the CPU and the GPU alike.
#pragma once

#include "cuda_src/device/kernel.h"

namespace po::convolve {

// The image is (samples, groups, channels, *in), the filter (groups, filters, channels, *taps) and
// the result (samples, groups, filters, *out). A signal has one row.
struct Sizes {
  i64 samples, groups, channels, filters;
  i64 in[2], taps[2], out[2];
  bool full;
  bool flip;  // Whether the filter is still to be reversed.
  // In two dimensions SciPy multiplies the padding too, which spreads a filter's NaN.
  bool multiplies_padding;
};

template <class T>
inline T element(const Sizes& s, const T* image, const T* filter, i64 plane, i64 row, i64 column) {
  const i64 area = s.taps[0] * s.taps[1];
  const i64 top = row - s.full * (s.taps[0] - 1), left = column - s.full * (s.taps[1] - 1);
  const i64 begin = left < 0 && !s.multiplies_padding ? -left : 0;
  const i64 end = s.in[1] - left < s.taps[1] && !s.multiplies_padding ? s.in[1] - left : s.taps[1];
  if (plane > 0) {
    image += plane / s.filters * s.channels * s.in[0] * s.in[1];
    filter += plane % (s.groups * s.filters) * s.channels * area;
  }
  double sum = 0;
  for (i64 c = 0; c < s.channels; ++c, image += s.in[0] * s.in[1], filter += area) {
    for (i64 i = 0; i < s.taps[0]; ++i) {
      for (i64 j = begin; j < end; ++j) {
        const i64 y = top + i, x = left + j, tap = i * s.taps[1] + j;
        const bool real = y >= 0 && y < s.in[0] && x >= 0 && x < s.in[1];
        sum += (real ? image[y * s.in[1] + x] : 0) * filter[s.flip ? area - 1 - tap : tap];
      }
    }
  }
  return sum;
}

}  // namespace po::convolve
