// Strided copies. Kernels describe every change of layout with one of these.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common_src/error.h"

// Applies a macro to every element type that arrays may have.
#define PO_FOR_EACH_TYPE(F) \
  F(float)                  \
  F(double)                 \
  F(int8_t) F(int16_t) F(int32_t) F(int64_t) F(uint8_t) F(uint16_t) F(uint32_t) F(uint64_t)

namespace po {

inline constexpr int kMostAxes = 64;  // NumPy's limit.

// Strides are in elements.
struct CopyAxis {
  i64 size, to_stride, from_stride;
};

// Calls body(to, from) at each index of the `count` outer axes.
template <class To, class From, class Body>
inline __attribute__((always_inline)) void for_each_index(To* to, const From* from,
                                                          const CopyAxis* axes, int count,
                                                          const Body& body) {
  i64 index[kMostAxes];
  std::fill_n(index, count, 0);
  for (;;) {
    body(to, from);
    int d = count - 1;
    for (; d >= 0 && ++index[d] == axes[d].size; --d) {
      index[d] = 0;
      to -= (axes[d].size - 1) * axes[d].to_stride;
      from -= (axes[d].size - 1) * axes[d].from_stride;
    }
    if (d < 0) return;
    to += axes[d].to_stride;
    from += axes[d].from_stride;
  }
}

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
