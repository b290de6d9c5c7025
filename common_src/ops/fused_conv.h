// A convolution, a residual sum and an activation.
#pragma once

#include "common_src/ops/activations.h"
#include "common_src/ops/conv.h"

namespace po::conv {

// Inputs: x, w, an optional bias, and optionally an array that is added.
struct Fusion {
  explicit Fusion(const po_call& call) : layer(call) {
    const Options options(call);
    activation = {options.choice<activations::Kind>("then", activations::kKindNames),
                  options.real("parameter")};
    if (call.n_inputs > 2 && call.inputs[call.n_inputs - 1].ndim > 1) --layer.n_inputs;
  }

  po_call layer;  // Without the array that is added.
  activations::Function activation;
};

PO_VALIDATION("fused_conv", [](const po_call& call) {
  const po_call layer = Fusion(call).layer;
  Shape y = validate_layer(layer, false).y;
  if (layer.n_inputs < call.n_inputs) {
    y = require_like(call.inputs[layer.n_inputs], "what is added to it", call.inputs[0].dtype, y);
  }
  set_result(call, y);
});

// Inputs: a layer's sums, which cuDNN has made, and that layer's own inputs after x and w. They
// were validated with the layer.
inline void infer_epilogue(const po_call& call) { set_result(call, call.inputs[0]); }
PO_VALIDATION("conv_epilogue", infer_epilogue);
PO_VALIDATION("fused_conv_epilogue", infer_epilogue);

}  // namespace po::conv
