// The optimisers' steps. The arithmetic is torch.optim's.
#pragma once

#include "common_src/base.h"

namespace po::optim {

enum class Rule { kSgd, kNesterov, kAdagrad, kAdadelta, kRmsprop, kCentredRmsprop, kAdam };

// A parameter has at most this many arrays of state.
inline constexpr int kMostSlots = 3;
// The places in the vector of settings. kDecay is that of the squares, and kMomentum is also
// Adam's first decay. Pickles of formats 2 and 3 have only those before kWeightDecay.
enum Setting {
  kRate,
  kMomentum,
  kDecay,
  kEpsilon,
  kWeightDecay,
  kDecoupledDecay,
  kGradientScale,
  kSettings
};

template <class T>
struct Coefficients {
  T rate, momentum, decay, epsilon;
  // 1 - momentum and 1 - decay, which would lose digits if they were subtracted in float32.
  T fresh_momentum, fresh_decay;
  T correction;  // Of Adam's root mean square.
  T weight_decay, gradient_scale;
  T shrink;  // What AdamW's decay multiplies the parameter by.
};

// `step` counts Adam's updates, this one included, and is 0 for the other rules.
template <class T>
inline Coefficients<T> coefficients(const double* settings, i64 length, i64 step) {
  const double momentum = settings[kMomentum], decay = settings[kDecay];
  const double rate = settings[kRate] / (step ? 1 - pow(momentum, double(step)) : 1);
  const double correction = step ? 1 / sqrt(1 - pow(decay, double(step))) : 1;
  const auto newer = [&](Setting place, double off) {
    return place < length ? settings[place] : off;
  };
  return {T(rate),
          T(momentum),
          T(decay),
          T(settings[kEpsilon]),
          T(1 - momentum),
          T(1 - decay),
          T(correction),
          T(newer(kWeightDecay, 0)),
          T(newer(kGradientScale, 1)),
          T(1 - settings[kRate] * newer(kDecoupledDecay, 0))};
}

// A decaying average would stick at a subnormal number, on which Intel's processors are very slow.
// So state that small is stored as zero, which needs no change to the floating-point mode.
template <class T, class V>
inline V without_subnormals(V value) {
  constexpr T kLeastNormal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
  return value > -kLeastNormal && value < kLeastNormal ? V{} : value;
}

// Updates the `slots` values of `state`, and returns what the rate multiplies. A momentum buffer
// is the last slot, where there is one. V is T or a vector of it.
template <class T, class V, class Root>
inline V direction(Rule rule, int slots, const Coefficients<T>& c, V gradient, V* state,
                   const Root& root) {
  const auto average_square = [&](V& mean, V value) {
    return mean = mean * c.decay + c.fresh_decay * value * value;
  };
  const auto accumulate = [&](V& buffer, V value) { return buffer = buffer * c.momentum + value; };
  switch (rule) {
    case Rule::kSgd:
      return slots > 0 ? accumulate(state[0], gradient) : gradient;
    case Rule::kNesterov:
      return gradient + c.momentum * accumulate(state[0], gradient);
    case Rule::kAdagrad:
      state[0] += gradient * gradient;
      return gradient / (root(state[0]) + c.epsilon);
    case Rule::kAdadelta: {
      const V spread = root(average_square(state[0], gradient) + c.epsilon);
      const V delta = root(state[1] + c.epsilon) / spread * gradient;
      average_square(state[1], delta);
      return delta;
    }
    case Rule::kRmsprop: {
      const V scaled = gradient / (root(average_square(state[0], gradient)) + c.epsilon);
      return slots > 1 ? accumulate(state[1], scaled) : scaled;
    }
    case Rule::kCentredRmsprop: {
      state[1] += c.fresh_decay * (gradient - state[1]);
      // Under a steady gradient, rounding can take the variance below zero.
      const V variance = average_square(state[0], gradient) - state[1] * state[1];
      const V scaled = gradient / (root(variance < 0 ? V{} : variance) + c.epsilon);
      return slots > 2 ? accumulate(state[2], scaled) : scaled;
    }
    default:
      state[0] += c.fresh_momentum * (gradient - state[0]);
      return state[0] / (root(average_square(state[1], gradient)) * c.correction + c.epsilon);
  }
}

// Updates `values`: the parameter, and then its slots. A setting that is off is skipped, so that it
// cannot change how the rest is rounded.
template <class T, class V, class Root>
inline void update(Rule rule, int slots, const Coefficients<T>& c, V gradient, V* values,
                   const Root& root) {
  if (c.gradient_scale != 1) gradient *= c.gradient_scale;
  if (c.weight_decay != 0) gradient += c.weight_decay * values[0];
  if (c.shrink != 1) values[0] *= c.shrink;
  values[0] -= c.rate * direction(rule, slots, c, gradient, values + 1, root);
}

}  // namespace po::optim

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::optim {

inline constexpr const char* kRuleNames[] = {"sgd",     "nesterov",        "adagrad", "adadelta",
                                             "rmsprop", "centred rmsprop", "adam"};

struct Params {
  explicit Params(const po_call& call)
      : rule(Options(call).choice<Rule>("rule", kRuleNames)),
        slots(call.n_outputs - 1 - (rule == Rule::kAdam)) {}

  Rule rule;
  int slots;  // The arrays of state that are like the parameter.
};

inline void require_settings(const po_tensor& settings) {
  const bool is_old = settings.ndim == 1 && settings.shape[0] == kWeightDecay;
  require_like(settings, "the settings", kDtype<double>, {is_old ? kWeightDecay : kSettings});
}

// Inputs: the settings, the first parameter's number, and then pairs of an array with a
// parameter's shape and its gradient.
inline void infer_check(const po_call& call) {
  require_settings(call.inputs[0]);
  require_type(call.inputs[1], "the parameter's number", kDtype<i64>, 0);
  const i64* first = static_cast<const i64*>(call.inputs[1].data);
  for (i64 i = 2; i + 1 < call.n_inputs; i += 2) {
    const std::string name =
        first ? "the gradient of params[" + to_text(*first + i / 2 - 1) + "]" : "a gradient";
    require_like(call.inputs[i + 1], name.c_str(), call.inputs[i].dtype, call.inputs[i]);
  }
  set_output(call, 0, kDtype<double>, call.inputs[0]);
}

// Inputs: the settings, the gradient, and then what the outputs replace: the parameter, its
// slots, and Adam's count of steps.
inline void infer_step(const po_call& call) {
  require_settings(call.inputs[0]);
  const po_tensor& parameter = call.inputs[2];
  const int arrays = 1 + Params(call).slots;
  Shape shape = require_like(call.inputs[1], "the gradient", parameter.dtype, parameter);
  for (int i = 1; i < arrays; ++i) {
    shape = require_like(call.inputs[2 + i], "the state", parameter.dtype, shape);
  }
  for (int i = 0; i < arrays; ++i) set_output(call, i, parameter.dtype, shape);
  if (arrays == call.n_outputs) return;
  require_type(call.inputs[2 + arrays], "the step", kDtype<i64>, 0);
  set_output(call, arrays, kDtype<i64>, {});
}

PO_VALIDATION("check_gradients", infer_check);
PO_VALIDATION("optimiser_step", infer_step);

}  // namespace po::optim
#endif
