// Cross-entropy of independent yes-or-no logits, and its gradient.
//
// Both come from the odds of the less likely answer, exp(-|x|). So nothing overflows, and a
// confident logit keeps the digits of its small loss and gradient.
#pragma once

#include "common_src/base.h"

namespace po::sigmoid_loss {

// V is the float type or a vector of it. `exp` is only given numbers that are not positive.
template <class V, class Exp, class Log1p>
inline V value(V x, V target, const Exp& exp, const Log1p& log1p) {
  const V distance = x < 0 ? -x : x, wrong = x < 0 ? target : 1 - target;
  // A weight of zero hides an infinite logit.
  return log1p(exp(-distance)) + (wrong == 0 ? V{} : wrong * distance);
}

// sigmoid(x) - target
template <class V, class Exp>
inline V slope(V x, V target, const Exp& exp) {
  const V odds = exp(x < 0 ? x : -x), unlikely = odds / (1 + odds);
  return x < 0 ? unlikely - target : (1 - target) - unlikely;
}

}  // namespace po::sigmoid_loss

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::sigmoid_loss {

// Inputs: the logits, the targets, and for the gradient the loss's.
inline void infer(const po_call& call) {
  const po_tensor& logits = call.inputs[0];
  Shape shape = require_like(call.inputs[1], "targets", logits.dtype, logits);
  if (call.n_inputs > 2) shape = require_like(call.inputs[2], kUpstream, logits.dtype, shape);
  set_output(call, 0, logits.dtype, shape);
}

PO_VALIDATION("sigmoid_loss", infer);

}  // namespace po::sigmoid_loss
#endif
