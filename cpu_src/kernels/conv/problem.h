// A validated convolution, and the interface that an algorithm for it offers.
#pragma once

#include "common/window.h"

namespace po::conv {

// Every array is contiguous. x and y are (batch, groups * channels, *spatial) and w is
// (groups * out_channels, in_channels, *kernel), or their channels-last forms.
struct Problem {
  i64 batch, groups;
  i64 in_channels, out_channels;  // Per group.
  Window window;
  bool flip, channels_last;
};

// The integers after the window's: groups and flip. For a transposed convolution, `data` is y.
inline Problem problem_of(const WindowOptions& options, const Shape& data, const Shape& w,
                          bool transposed) {
  const bool last = options.channels_last;
  const int rank = options.rank;
  const i64 groups = options.extra[0];
  Shape kernel;
  for (int d = 0; d < rank; ++d) kernel.append(w[d + (last ? 0 : 2)]);
  const Window window =
      transposed ? options.slide_back(data, kernel) : options.slide(data, kernel, false);
  const i64 in_channels = w[last ? rank : 1], out_channels = w[last ? rank + 1 : 0] / groups;
  return {data[0], groups, in_channels, out_channels, window, options.extra[1] != 0, last};
}

// No size is zero. A bias may be null.
template <class T>
struct Algorithm {
  void (*forward)(const Problem&, const T* x, const T* w, const T* bias, T* y);
  // With a bias over x's channels, this is the transposed convolution.
  void (*backward_input)(const Problem&, const T* dy, const T* w, const T* bias, T* dx);
  void (*backward_weight)(const Problem&, const T* x, const T* dy, T* dw);
};

template <class T>
Algorithm<T> direct();

}  // namespace po::conv
