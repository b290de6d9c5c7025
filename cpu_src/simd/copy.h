// Strided copies. Kernels describe every change of layout with one of these.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common_src/strides.h"

namespace po {

// Axes are listed from the outermost loop inwards. The two arrays must not overlap.
template <class T>
void copy_strided(T* to, const T* from, const CopyAxis* axes, int count);

template <class T>
void copy_strided(T* to, const T* from, std::initializer_list<CopyAxis> axes) {
  copy_strided(to, from, axes.begin(), static_cast<int>(axes.size()));
}

// The reverse of the copy that `axes` describe.
template <class T>
void copy_back(const T* to, T* from, const CopyAxis* axes, int count) {
  CopyAxis back[kMostAxes];
  for (int d = 0; d < count; ++d) back[d] = {axes[d].size, axes[d].from_stride, axes[d].to_stride};
  copy_strided(from, to, back, count);
}

// One or the other, for code that serves both directions.
template <bool kForward, class To, class From, size_t N>
void transfer(To* to, From* from, const CopyAxis (&axes)[N]) {
  if constexpr (kForward) {
    copy_strided(to, from, axes, N);
  } else {
    copy_back(to, from, axes, N);
  }
}

// to[column][row] = from[row][column], for float and double.
template <class T>
void transpose(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows, i64 columns);

}  // namespace po
