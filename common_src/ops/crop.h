// How a call to one of the cropper's kernels is laid out.
#pragma once

#include "common_src/error.h"

namespace po::crop {

inline constexpr int kMostRank = 3;

enum class Pass { kPatch, kImageGrad, kGeometryGrad };

// Integers: the rank, whether there is a window, the patch shape, then for the geometry's
// gradient which of location and scale are wanted, and otherwise an Order per axis.
// Inputs: x (dy for the image's gradient), location, scale, any start and stop, and for the
// gradients x's shape or dy.
struct Options {
  explicit Options(const po_call& call)
      : rank(call.integers[0]),
        windowed(call.integers[1]),
        patch(call.integers + 2),
        extra(patch + rank) {}

  int rank;
  bool windowed;
  const i64 *patch, *extra;
};

template <class T>
T element(const po_tensor& matrix, i64 row, i64 column) {
  const char* data = static_cast<const char*>(matrix.data);
  return *reinterpret_cast<const T*>(data + row * matrix.strides[0] + column * matrix.strides[1]);
}

}  // namespace po::crop
