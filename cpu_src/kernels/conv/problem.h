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
