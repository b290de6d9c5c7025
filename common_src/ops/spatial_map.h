// What padding, resizing and adaptive pooling share: each gives the spatial axes new sizes.
//
// Input 0 is the data, and the last input holds the output's shape, of which only the spatial
// sizes are read. A `transposed` call is the gradient, which takes the new sizes back to the old.
#pragma once

#include "common_src/operation.h"
#include "common_src/window.h"

namespace po {

struct SpatialMap {
  // For a validated call. As in a Window, a lower rank leaves the leading axes trivial.
  explicit SpatialMap(const po_call& call)
      : transposed(Options(call).flag("transposed")), rank(call.inputs[0].ndim - 2) {
    const bool channels_last = Options(call).flag("channels_last");
    const Shape x = transposed ? call.outputs[0] : call.inputs[0];
    const Shape y = transposed ? call.inputs[0] : call.outputs[0];
    const int first = channels_last ? 1 : 2;
    planes = x.product(0, first), inner = x.product(first + rank, x.rank());
    for (int d = 0; d < rank; ++d) {
      in[kSpatialAxes - rank + d] = x[first + d], out[kSpatialAxes - rank + d] = y[first + d];
    }
  }

  // The sizes that this call reads, and those that it writes.
  i64 from(int axis) const { return transposed ? out[axis] : in[axis]; }
  i64 to(int axis) const { return transposed ? in[axis] : out[axis]; }

  bool transposed;
  int rank;
  i64 planes, inner;  // The data is (planes, z, y, x, inner).
  i64 in[kSpatialAxes] = {1, 1, 1}, out[kSpatialAxes] = {1, 1, 1};
};

// Sets the first output, after check(axis, in, out) of each axis. A size may be unknown.
template <class Check>
Shape infer_spatial_map(const po_call& call, const Check& check) {
  const Options options(call);
  const po_tensor& data = call.inputs[0];
  const bool transposed = options.flag("transposed");
  const int first = options.flag("channels_last") ? 1 : 2;
  require_type(data, transposed ? kUpstream : "x", data.dtype, call.outputs[0].ndim);
  const Shape wanted = read_shape(call.inputs[call.n_inputs - 1], data.ndim);
  Shape result = data;
  for (int d = 0; d < data.ndim - 2; ++d) {
    const i64 from = data.shape[first + d], to = result[first + d] = wanted[first + d];
    check(d, transposed ? to : from, transposed ? from : to);
  }
  set_output(call, 0, data.dtype, result);
  return result;
}

inline void require_nonempty_axis(int axis, i64 size) {
  require(size != 0, "x must have no empty spatial axis, got a size of 0 on spatial axis ", axis);
}

// A check for the maps that stretch an axis.
inline void require_stretchable(int axis, i64 in, i64 out) {
  require_nonempty_axis(axis, in);
  require(out != 0, "the output's size must be at least 1, but is not on spatial axis ", axis);
  // Coordinates are fractions whose numerators reach twice this product.
  if (in > 0 && out > (i64{1} << 61) / in) {
    fail(PO_MEMORY_ERROR, "cannot stretch an axis from ", in, " to ", out, " elements");
  }
}

}  // namespace po
