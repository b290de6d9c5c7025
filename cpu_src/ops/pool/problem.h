// The algorithms that serve a validated pooling.
#pragma once

#include "common_src/ops/pool.h"
#include "cpu_src/runtime/tiling.h"
#include "cpu_src/simd/vector.h"

namespace po::pool {

using Box = std::array<Range, kSpatialAxes>;

// Calls body({z, y, x}) in row-major order.
template <class Body>
PO_INLINE void for_each_in(const Box& box, const Body& body) {
  i64 at[kSpatialAxes];
  for (at[0] = box[0].begin; at[0] < box[0].end; ++at[0]) {
    for (at[1] = box[1].begin; at[1] < box[1].end; ++at[1]) {
      for (at[2] = box[2].begin; at[2] < box[2].end; ++at[2]) body(at);
    }
  }
}

// Strides of the contiguous input or output, in elements.
struct Layout {
  Layout(const Problem& problem, i64 WindowAxis::* size) {
    const Window& w = problem.window;
    const Extent extent{1, w[0].*size, w[1].*size, w[2].*size};
    strides = dense_strides(extent, problem.channels_last ? problem.channels : 1);
    plane = problem.channels_last ? 1 : strides[0];
  }

  Extent strides;  // Sample, z, y, x.
  i64 plane;
};

// Where each maximum is: its tap's number in row-major order, for windows of at most 256
// taps, or its offset in the plane. At most one of the two is set.
struct Positions {
  std::uint8_t* taps;
  i64* indices;
};

// windows.cpp
template <class T>
void maximum(const Problem& problem, const T* x, T* y, Positions positions);
template <class T>
void average(const Problem& problem, const T* x, T* y);
template <class T>
void average_grad(const Problem& problem, const T* dy, T* dx);

// routing.cpp
template <class T>
void scatter(const Problem& problem, Positions positions, const T* dy, T* dx);
template <class T>
void gather(const Problem& problem, Positions positions, const T* x, T* y);

// ties.cpp. The first two take channels first, and the last takes them last and no padding.
template <class T>
void scatter_to_ties(const Problem& problem, const T* x, const T* y, const T* dy, T* dx);
template <class T>
void gather_ties(const Problem& problem, const T* x, const T* y, const T* values, T* sums);
template <class T>
void pass_over_nan(const Problem& problem, const T* x, T* y, Positions positions);

}  // namespace po::pool
