// Which pixels each row of the cropper's weights holds.
#pragma once

#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/crop.h"

namespace po::cuda {

template <class T>
PO_DEVICE bool is_usable(T location, T scale) {
  return isfinite(location) && isfinite(scale) && scale > 0;
}

// For one sample and axis, whose geometry and window are element `at` of their arrays.
template <class T>
struct Edges {
  PO_DEVICE Edges(const T* locations, const T* scales, const i64* start, const i64* stop, i64 at,
                  i64 size, i64 patch)
      : location(locations[at]),
        scale(scales[at]),
        middle((patch - 1) / 2.0),
        step(1 / greater(scale, 2.2250738585072014e-308)),
        usable(is_usable(location, scale)),
        // A window that lives on the device has not been validated.
        low(start ? lesser(greater<i64>(start[at], 0), size) : 0),
        high(stop ? lesser(greater(stop[at], low), size) : size) {}

  // A row's first pixel for a `side` of -1, and the one after its last for 1.
  PO_DEVICE i64 operator()(i64 row, double side) const {
    // The cut-off is in patch pixels when zoomed out, where it could overflow in the image's.
    const double inner = scale <= 1 ? kSigmas<T> / 2 : 0, outer = kSigmas<T> / 2 - inner;
    // Neighbouring rows must round alike, hence the explicit fma.
    const double i = location + fma(row - middle + side * inner, step, side * outer) + 1;
    return !usable || i <= low ? low : i < high ? i64(i) : high;
  }

  double location, scale, middle, step;
  bool usable;
  i64 low, high;
};

}  // namespace po::cuda
