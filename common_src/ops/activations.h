// ReLU, its gradient, and sine with cosine.
#pragma once

#include "common_src/operation.h"

namespace po::activations {

struct RectifierParams {
  explicit RectifierParams(const Options& options) : capped(options.flag("capped")) {}

  bool capped;  // At 6.
};

// Inputs: x, or for a gradient y and dy. Every output is like x.
PO_VALIDATION("relu", infer_like_input);
PO_VALIDATION("relu_grad", infer_like_input);
PO_VALIDATION("sincos", infer_like_input);

}  // namespace po::activations
