// The optimisers' arithmetic, which is torch.optim's, for the CPU and the GPU alike.
#pragma once

#include "cuda_src/device/kernel.h"

namespace po::optim {

// In the order of _RULES in ops/optim.py.
enum class Rule { kSgd, kNesterov, kAdagrad, kAdadelta, kRmsprop, kCentredRmsprop, kAdam };

// A parameter has at most this many arrays of state.
inline constexpr int kMostSlots = 3;
// The length of the vector of settings: the rate, the momentum or first decay, the decay of the
// squares, and epsilon.
inline constexpr int kSettings = 4;

template <class T>
struct Coefficients {
  T rate, momentum, decay, epsilon;
  // 1 - momentum and 1 - decay, which would lose digits if they were subtracted in float32.
  T fresh_momentum, fresh_decay;
  T correction;  // Of Adam's root mean square.
};

// `step` counts Adam's updates, this one included, and is 0 for the other rules.
template <class T>
inline Coefficients<T> coefficients(const double* settings, i64 step) {
  const double momentum = settings[1], decay = settings[2];
  const double rate = step ? settings[0] / (1 - pow(momentum, double(step))) : settings[0];
  const double correction = step ? 1 / sqrt(1 - pow(decay, double(step))) : 1;
  return {T(rate),         T(momentum),  T(decay),     T(settings[3]),
          T(1 - momentum), T(1 - decay), T(correction)};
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

}  // namespace po::optim
