// The activations, and sine with cosine. The norms apply these formulas too.
#pragma once

#include "common_src/base.h"
#include "common_src/ops/gelu.h"

namespace po::activations {

enum class Kind {
  kNone,
  kRelu,
  kRelu6,
  kMaximum,  // PyTensor's maximum(x, 0), with its gradient.
  kSilu,
  kGelu,
  kGeluTanh,
  kLeakyRelu,
  kElu,
  kHardswish,
  kHardsigmoid
};

struct Function {
  Kind kind;
  double parameter;  // The leaky ReLU's slope, the ELU's alpha, or the maximum's slope at 0.
};

// SiLU's gate is exactly 0 at -kFlat, where exp(kFlat) overflows, and exactly 1 at kFlat - 1.
template <class T>
inline constexpr T kFlat = sizeof(T) == 4 ? 89 : 710;

// V is the float type T or a vector of it. NaN fails every comparison, and so passes. Math has:
//
//   at_least(bound, x)   which passes NaN
//   exp(x), expm1(x)     where exp is only given numbers that are not positive
//   one_plus_exp(x)      for x from 1 - kFlat to kFlat
template <Kind kKind, class T, class V, class Math>
struct Formula {
  static constexpr bool kIsNone = kKind == Kind::kNone;
  static constexpr gelu::Form kForm = kKind == Kind::kGelu ? gelu::Form::kExact : gelu::Form::kTanh;

  T parameter;

  V value(V x) const {
    if constexpr (kKind == Kind::kNone) return x;
    if constexpr (kKind == Kind::kRelu || kKind == Kind::kMaximum) return x <= 0 ? V{} : x;
    if constexpr (kKind == Kind::kRelu6) return x <= 0 ? V{} : x >= 6 ? V{} + T(6) : x;
    if constexpr (kKind == Kind::kSilu) {
      const V floored = Math::at_least(-kFlat<T>, x);
      return floored / Math::one_plus_exp(Math::at_least(1 - kFlat<T>, -floored));
    }
    if constexpr (kKind == Kind::kGelu || kKind == Kind::kGeluTanh) {
      return gelu::value<kForm, T>(x, [](V e) { return Math::exp(e); });
    }
    if constexpr (kKind == Kind::kLeakyRelu) return x <= 0 ? parameter * x : x;
    if constexpr (kKind == Kind::kElu) return x <= 0 ? parameter * Math::expm1(x) : x;
    if constexpr (kKind == Kind::kHardswish) return x <= -3 ? V{} : x >= 3 ? x : x * ramp(x);
    if constexpr (kKind == Kind::kHardsigmoid) return x <= -3 ? V{} : x >= 3 ? V{} + T(1) : ramp(x);
  }

  V gradient(V x, V dy) const {
    if constexpr (kKind == Kind::kNone) return dy;
    if constexpr (kKind == Kind::kRelu) return x <= 0 ? V{} : dy;
    if constexpr (kKind == Kind::kRelu6) return x <= 0 ? V{} : x >= 6 ? V{} : dy;
    if constexpr (kKind == Kind::kMaximum) {
      return parameter != 0 ? (x >= 0 ? dy : dy * 0) : (x <= 0 ? dy * 0 : dy);
    }
    if constexpr (kKind == Kind::kSilu) {
      const V minus = Math::at_least(1 - kFlat<T>, -Math::at_least(-kFlat<T>, x));
      const V gate = 1 / Math::one_plus_exp(minus);
      return (dy * gate) * (1 - minus * (1 - gate));
    }
    if constexpr (kKind == Kind::kGelu || kKind == Kind::kGeluTanh) {
      return dy * gelu::slope<kForm, T>(x, [](V e) { return Math::exp(e); });
    }
    if constexpr (kKind == Kind::kLeakyRelu) return x <= 0 ? parameter * dy : dy;
    if constexpr (kKind == Kind::kElu) {
      return x > 0 ? dy : dy * (parameter * Math::exp(x > 0 ? V{} : x));
    }
    if constexpr (kKind == Kind::kHardswish) {
      return x <= -3 ? V{} : x >= 3 ? dy : dy * ((x + T(1.5)) * T(1.0 / 3));
    }
    if constexpr (kKind == Kind::kHardsigmoid) return x <= -3 ? V{} : x >= 3 ? V{} : dy * kSixth;
  }

 private:
  static constexpr T kSixth = 1.0 / 6;

  static V ramp(V x) { return (x + 3) * kSixth; }
};

// Calls body(formula), so that the choice is made outside the body's loop.
template <class T, class V, class Math, int kFirst = 0, class Body>
inline auto with_formula(const Function& function, const Body& body) {
  if constexpr (Kind(kFirst) != Kind::kHardsigmoid) {
    if (function.kind != Kind(kFirst)) return with_formula<T, V, Math, kFirst + 1>(function, body);
  }
  return body(Formula<Kind(kFirst), T, V, Math>{T(function.parameter)});
}

}  // namespace po::activations

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::activations {

inline constexpr const char* kKindNames[] = {"none", "relu",      "relu6",      "maximum",
                                             "silu", "gelu",      "gelu_tanh",  "leaky_relu",
                                             "elu",  "hardswish", "hardsigmoid"};

inline Function read_function(const Options& options) {
  return {options.choice<Kind>("activation", kKindNames), options.real("parameter")};
}

// A ReLU's gradient is the same from y as from x, so it is served by the same formula.
inline Function read_rectifier(const Options& options) {
  return {options.flag("capped") ? Kind::kRelu6 : Kind::kRelu, 0};
}

// Inputs: x, and for a gradient dy. Every output is like x.
PO_VALIDATION("activation", infer_like_input);
PO_VALIDATION("activation_grad", infer_like_input);
PO_VALIDATION("relu", infer_like_input);
PO_VALIDATION("relu_grad", infer_like_input);
PO_VALIDATION("sincos", infer_like_input);

}  // namespace po::activations
#endif
