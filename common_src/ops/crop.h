// The attention cropper, its gradients, and crop_window.
#pragma once

#include "common_src/operation.h"
#include "common_src/ops/crop/normalized.h"

namespace po::crop {

inline constexpr int kMostRank = 3;

enum class Pass { kPatch, kImageGrad, kGeometryGrad };

struct Patch {
  explicit Patch(const Options& options) {
    const OptionValues sizes = options.values("patch_shape");
    rank = std::min(sizes.size(), kMostRank);
    for (int d = 0; d < rank; ++d) patch[d] = sizes.integer(d);
  }

  int rank;
  i64 patch[kMostRank];  // Unknown where only the call's arrays show it.
};

struct Params : Patch {
  explicit Params(const Options& options)
      : Patch(options), windowed(options.flag("windowed")), normalize(options.flag("normalize")) {}

  bool windowed, normalize;
};

// A validated call's sizes. Each glimpse of each image is one crop, with a geometry of its own.
struct Problem : Params {
  Problem(const po_call& call, Pass pass)
      : Params(call),
        x(pass == Pass::kImageGrad ? call.outputs[0] : call.inputs[0]),
        glimpses(call.inputs[1].ndim == 3 ? call.inputs[1].shape[1] : 1),
        crops(x[0] * glimpses) {
    const po_tensor& y = pass == Pass::kPatch
                             ? call.outputs[0]
                             : call.inputs[pass == Pass::kImageGrad ? 0 : call.n_inputs - 1];
    std::copy_n(y.shape + y.ndim - rank, rank, patch);
  }

  Shape x;
  i64 glimpses, crops;
};

// The derivatives of one axis's weights that a pass needs. A patch and an image's gradient take
// one, or under `normalize` the ladder up to it. The geometry's gradient takes the plain weights,
// and then one for each of its outputs.
struct Orders {
  Orders() = default;
  Orders(const po_call& call, Pass pass, int axis) {
    const Options options(call);
    if (pass == Pass::kGeometryGrad) {
      const bool by_location = options.flag("by_location");
      of[1] = {by_location, !by_location}, of[2] = {0, 1}, count = 1 + call.n_outputs;
      return;
    }
    const int location = options.values("location_orders").integer(axis);
    const int scale = options.values("scale_orders").integer(axis);
    if (options.flag("normalize")) {
      of[1] = {location > 0, location == 0}, of[2] = {scale == 0, scale > 0};
      count = 1 << std::min(location + scale, 2), applied = count - 1;
    }
    of[applied] = {location, scale};
  }

  Order of[kMostOrders] = {};
  int count = 1, applied = 0;
};

struct CropWindowParams : Patch {
  explicit CropWindowParams(const Options& options)
      : Patch(options), cutoff(options.real("cutoff")) {}

  double cutoff;
};

// Of a (batch, rank) or (batch, glimpses, rank) array.
template <class T>
T element(const po_tensor& array, i64 crop, i64 axis) {
  const i64* const strides = array.strides;
  const i64 offset = array.ndim == 2 ? crop * strides[0] + axis * strides[1]
                                     : crop / array.shape[1] * strides[0] +
                                           crop % array.shape[1] * strides[1] + axis * strides[2];
  return *reinterpret_cast<const T*>(static_cast<const char*>(array.data) + offset);
}

// Checks location and scale, and returns all that is known of their shape.
inline Shape require_geometry(const po_tensor& location, const po_tensor& scale, i64 dtype,
                              i64 batch, i64 rank) {
  const Shape shape =
      location.ndim == 3 ? Shape{batch, location.shape[1], rank} : Shape{batch, rank};
  return require_like(scale, "scale", dtype, require_like(location, "location", dtype, shape));
}

inline void require_window(const po_tensor& start, const po_tensor& stop, const Shape& x) {
  if (!start.data || !stop.data) return;
  const i64 glimpses = start.ndim == 3 ? start.shape[1] : 1;
  for (i64 crop = 0; crop < start.shape[0] * glimpses; ++crop) {
    for (int d = 0; d < x.rank() - 2; ++d) {
      const i64 begin = element<i64>(start, crop, d), end = element<i64>(stop, crop, d),
                size = x[d + 2];
      if (0 <= begin && begin <= end && (!known(size) || end <= size)) continue;
      fail(PO_VALUE_ERROR, "window must satisfy 0 <= start <= stop <= size, got start ", begin,
           " and stop ", end, " for sample ", crop / glimpses, " on spatial axis ", d,
           " of x with shape ", x);
    }
  }
}

// Inputs: x (dy for the image's gradient), location, scale, and any start and stop. Last, the
// gradients have x's shape or dy, and a patch of unknown size has its shape.
template <Pass pass>
void infer(const po_call& call) {
  const Params params(call);
  const int rank = params.rank;
  const po_tensor &first = call.inputs[0], &last = call.inputs[call.n_inputs - 1];
  if (pass != Pass::kImageGrad) require_type(first, "x", first.dtype, rank + 2);
  Shape x = pass == Pass::kImageGrad ? read_shape(last, rank + 2) : Shape(first);
  // Not the shape input's batch size, since vectorising folds further axes into it.
  const i64 batch = first.ndim ? first.shape[0] : 0;
  Shape geometry = require_geometry(call.inputs[1], call.inputs[2], first.dtype, batch, rank);
  if (params.windowed) {
    geometry = require_like(call.inputs[3], "window's start", kDtype<i64>, geometry);
    geometry = require_like(call.inputs[4], "window's stop", kDtype<i64>, geometry);
  }
  x[0] = geometry[0];
  if (params.windowed) require_window(call.inputs[3], call.inputs[4], x);

  Shape y = geometry;
  const int spatial = y.rank();
  y[spatial - 1] = x[1];
  for (int d = 0; d < rank; ++d) y.append(params.patch[d]);
  if (pass != Pass::kPatch) {
    const char* const name = Options(call).flag("pastes") ? "patch" : kUpstream;
    y = require_like(pass == Pass::kImageGrad ? first : last, name, first.dtype, y);
  } else if (call.n_inputs > (params.windowed ? 5 : 3)) {
    const Shape given = read_shape(last, y.rank());
    for (int d = spatial; d < y.rank(); ++d) y[d] = given[d];
  }
  for (int d = 0; d < rank; ++d) {
    require(y[spatial + d] != 0, "patch must have no empty spatial axis, got shape ", y);
    require(x[2 + d] != 0 || !Options(call).flag("pastes"),
            "image_shape must be at least 1, but is not on spatial axis ", d);
  }
  const Shape result = pass == Pass::kPatch ? y : pass == Pass::kImageGrad ? x : geometry;
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, first.dtype, result);
}

// From crop_window's input 2.
inline i64 image_size(const po_tensor& sizes, i64 n, i64 d) {
  const i64 offset =
      (sizes.ndim == 2 ? n * sizes.strides[0] : 0) + d * sizes.strides[sizes.ndim - 1];
  return *reinterpret_cast<const i64*>(static_cast<const char*>(sizes.data) + offset);
}

// Inputs: location, scale, and the image's shape as a (rank,) or (batch, rank) array.
inline void infer_window(const po_call& call) {
  const i64 rank = Patch(call).rank;
  const po_tensor &location = call.inputs[0], &sizes = call.inputs[2];
  Shape shape = require_geometry(location, call.inputs[1], location.dtype, kUnknown, rank);
  if (sizes.ndim == 1) {
    require_like(sizes, "image_shape", kDtype<i64>, {rank});
  } else {
    shape[0] = require_like(sizes, "image_shape", kDtype<i64>, {shape[0], rank})[0];
  }
  for (i64 i = 0; sizes.data && i < Shape(sizes).elements(); ++i) {
    const i64 size = image_size(sizes, i / rank, i % rank);
    require(size > 0, "image_shape must be positive, got ", size, " on spatial axis ", i % rank);
  }
  for (int i = 0; i < 2; ++i) set_output(call, i, kDtype<i64>, shape);
}

PO_VALIDATION("crop", infer<Pass::kPatch>);
PO_VALIDATION("crop_grad_image", infer<Pass::kImageGrad>);
PO_VALIDATION("crop_grad_geometry", infer<Pass::kGeometryGrad>);
PO_VALIDATION("crop_window", infer_window);

}  // namespace po::crop
