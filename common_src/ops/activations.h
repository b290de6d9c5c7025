// ReLU, its gradient, and sine with cosine.
#pragma once

#include "common_src/operation.h"

namespace po::activations {

struct RectifierParams {
  explicit RectifierParams(const Options& options) : capped(options.flag("capped")) {}

  bool capped;  // At 6.
};

// Inputs: x, or for a gradient y and dy. Every output is like x.
inline void infer(const po_call& call) {
  const po_tensor& x = call.inputs[0];
  const Shape shape = call.n_inputs > 1 ? require_like(call.inputs[1], kUpstream, x.dtype, x) : x;
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, x.dtype, shape);
}

PO_VALIDATION("relu", infer);
PO_VALIDATION("relu_grad", infer);
PO_VALIDATION("sincos", infer);

}  // namespace po::activations
