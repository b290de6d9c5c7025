// The attention cropper, its gradients, and crop_window.
#pragma once

#include "common_src/operation.h"

namespace po::crop {

inline constexpr int kMostRank = 3;

enum class Pass { kPatch, kImageGrad, kGeometryGrad };

// How often an axis's weights are differentiated; at most twice in all.
struct Order {
  i64 location, scale;
};

struct Patch {
  explicit Patch(const Options& options) {
    const OptionValues sizes = options.values("patch_shape");
    rank = std::min(sizes.size(), kMostRank);
    for (int d = 0; d < rank; ++d) patch[d] = sizes.integer(d);
  }

  int rank;
  i64 patch[kMostRank];
};

struct Params : Patch {
  explicit Params(const Options& options) : Patch(options), windowed(options.flag("windowed")) {}

  bool windowed;
};

// The derivatives of the weights that a pass needs. A patch and an image's gradient take one for
// each axis. The geometry's gradient takes the plain weights, and then one for each of its outputs.
struct Orders {
  Orders(const Options& options, Pass pass) {
    if (pass == Pass::kGeometryGrad) {
      const bool by_location = options.flag("by_location");
      of[1] = {by_location, !by_location}, of[2] = {0, 1};
      return;
    }
    const OptionValues location = options.values("location_orders");
    const OptionValues scale = options.values("scale_orders");
    for (int d = 0; d < location.size(); ++d) of[d] = {location.integer(d), scale.integer(d)};
  }

  Order of[kMostRank] = {};
};

struct CropWindowParams : Patch {
  explicit CropWindowParams(const Options& options)
      : Patch(options), cutoff(options.real("cutoff")) {}

  double cutoff;
};

template <class T>
T element(const po_tensor& matrix, i64 row, i64 column) {
  const char* data = static_cast<const char*>(matrix.data);
  return *reinterpret_cast<const T*>(data + row * matrix.strides[0] + column * matrix.strides[1]);
}

// Checks a (batch, rank) matrix, and learns the batch size from it.
inline void require_per_axis(const po_tensor& matrix, const char* name, i64 dtype, i64& batch,
                             i64 rank) {
  require_type(matrix, name, dtype, 2);
  batch = require_shape(matrix, name, {batch, rank})[0];
}

inline void require_window(const po_tensor& start, const po_tensor& stop, const Shape& x) {
  if (!start.data || !stop.data) return;
  for (i64 n = 0; n < start.shape[0]; ++n) {
    for (int d = 0; d < start.shape[1]; ++d) {
      const i64 begin = element<i64>(start, n, d), end = element<i64>(stop, n, d), size = x[d + 2];
      if (0 <= begin && begin <= end && (!known(size) || end <= size)) continue;
      fail(PO_VALUE_ERROR, "window must satisfy 0 <= start <= stop <= size, got start ", begin,
           " and stop ", end, " for sample ", n, " on spatial axis ", d, " of x with shape ", x);
    }
  }
}

struct Validated {
  Shape x, y;
};

// Inputs: x (dy for the image's gradient), location, scale, any start and stop, and for the
// gradients x's shape or dy.
inline Validated validate(const po_call& call, Pass pass) {
  const Params params(call);
  const po_tensor &first = call.inputs[0], &last = call.inputs[call.n_inputs - 1];
  require_type(first, "x", first.dtype, params.rank + 2);
  Shape x = pass == Pass::kImageGrad ? shape_of_gradient(last, first) : Shape(first);
  require_per_axis(call.inputs[1], "location", first.dtype, x[0], params.rank);
  require_per_axis(call.inputs[2], "scale", first.dtype, x[0], params.rank);
  if (params.windowed) {
    require_per_axis(call.inputs[3], "window's start", kDtype<i64>, x[0], params.rank);
    require_per_axis(call.inputs[4], "window's stop", kDtype<i64>, x[0], params.rank);
    require_window(call.inputs[3], call.inputs[4], x);
  }
  Shape y{x[0], x[1]};
  for (int d = 0; d < params.rank; ++d) y.append(params.patch[d]);
  if (pass != Pass::kPatch) {
    const po_tensor& dy = pass == Pass::kImageGrad ? first : last;
    require_type(dy, kUpstream, first.dtype, first.ndim);
    require_shape(dy, kUpstream, y);
  }
  return {x, y};
}

template <Pass pass>
void infer(const po_call& call) {
  const auto [x, y] = validate(call, pass);
  const Shape result = pass == Pass::kPatch       ? y
                       : pass == Pass::kImageGrad ? x
                                                  : Shape{x[0], x.rank() - 2};
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, call.inputs[0].dtype, result);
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
  i64 batch = kUnknown;
  require_per_axis(location, "location", location.dtype, batch, rank);
  require_per_axis(call.inputs[1], "scale", location.dtype, batch, rank);
  if (sizes.ndim == 1) {
    require_type(sizes, "image_shape", kDtype<i64>, 1);
    require_shape(sizes, "image_shape", {rank});
  } else {
    require_per_axis(sizes, "image_shape", kDtype<i64>, batch, rank);
  }
  for (i64 i = 0; sizes.data && i < Shape(sizes).elements(); ++i) {
    const i64 size = image_size(sizes, i / rank, i % rank);
    require(size > 0, "image_shape must be positive, got ", size, " on spatial axis ", i % rank);
  }
  for (int i = 0; i < 2; ++i) set_output(call, i, kDtype<i64>, {batch, rank});
}

PO_VALIDATION("crop", infer<Pass::kPatch>);
PO_VALIDATION("crop_grad_image", infer<Pass::kImageGrad>);
PO_VALIDATION("crop_grad_geometry", infer<Pass::kGeometryGrad>);
PO_VALIDATION("crop_window", infer_window);

}  // namespace po::crop
