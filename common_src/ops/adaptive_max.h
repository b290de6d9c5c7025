// Adaptive max pooling, and the two routings by its indices that its derivatives are.
#pragma once

#include "common_src/ops/resample.h"

namespace po::adaptive_max {

using resample::adaptive_window;
using resample::Span;

// NaN wins, and of equal values the first stays. V is a number or a vector of them.
template <class V>
inline auto beats(V value, V best) {
  return !(value <= best) && best == best;
}

// One output's inputs, in a plane whose rows have `width` positions and whose slices `height` rows.
struct Box {
  // Calls visit(position) in row-major order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (i64 k = z.begin; k < z.end; ++k) {
      for (i64 j = y.begin; j < y.end; ++j) {
        for (i64 i = x.begin; i < x.end; ++i) visit((k * height + j) * width + i);
      }
    }
  }

  i64 first() const { return (z.begin * height + y.begin) * width + x.begin; }

  // The position of the maximum, where positions are `pitch` elements apart.
  template <class T>
  i64 winner(const T* plane, i64 pitch) const {
    i64 found = first();
    T best = plane[found * pitch];
    for_each([&](i64 at) {
      if (beats(plane[at * pitch], best)) best = plane[at * pitch], found = at;
    });
    return found;
  }

  Span z, y, x;
  i64 height, width;
};

}  // namespace po::adaptive_max

#ifndef __CUDACC_RTC__
#include "common_src/ops/pool.h"

namespace po::adaptive_max {

// Inputs: x and a shape. Outputs: the maxima and their indices.
inline void infer(const po_call& call) {
  set_output(call, 1, kDtype<i64>, infer_spatial_map(call, require_stretchable));
}

// Inputs: an array like x, or if transposed like the maxima; the indices; and a shape.
inline void infer_routing(const po_call& call) {
  const Shape result = infer_spatial_map(call, require_stretchable);
  const bool transposed = Options(call).flag("transposed");
  require_like(call.inputs[1], "the maxima's indices", kDtype<i64>,
               transposed ? Shape(call.inputs[0]) : result);
}

PO_VALIDATION("adaptive_max", infer);
PO_VALIDATION("adaptive_max_routing", infer_routing);

}  // namespace po::adaptive_max
#endif
