// Max and average pooling, and their gradients.
#pragma once

#include <numeric>

#include "common_src/operation.h"
#include "common_src/window.h"

namespace po::pool {

// What an average divides by: the taps inside x, those in the padding too, or 1 for a sum.
enum class Count { kReal, kPadded, kOne };
inline constexpr const char* kCountNames[] = {"real", "padded", "one"};

struct Params : WindowParams {
  explicit Params(const Options& options)
      : WindowParams(options),
        kernel(kernel_size(options)),
        ceil_mode(options.flag("ceil_mode")),
        count(options.choice<Count>("count", kCountNames)) {}

  Shape kernel;
  bool ceil_mode;
  Count count;
};

struct Problem {
  i64 batch, channels;
  Window window;
  Count count;
  bool channels_last;

  // Channels first, the batch and the channels are one axis of planes in a single sample.
  i64 samples() const { return channels_last ? batch : 1; }
  i64 planes() const { return channels_last ? channels : batch * channels; }
};

// `x` is the larger array's shape: the input's, or for a gradient the output's.
inline Problem problem_of(const Params& params, const Shape& x) {
  return {x[0], x[params.channel_axis()], params.slide(x, params.kernel, params.ceil_mode),
          params.count, params.channels_last};
}

// Calls body(T{}) for the type in which a maximum compares the tensor's elements.
template <class Body>
void with_compared_type(const po_tensor& x, const Body& body) {
  const i64 dtype = x.dtype == kDtype<bool> ? kDtype<std::uint8_t> : x.dtype;
#define PO_CALL_IF(T) \
  if (dtype == kDtype<T>) return body(T{});
  PO_FOR_EACH_TYPE(PO_CALL_IF)
#undef PO_CALL_IF
  fail(PO_TYPE_ERROR, "x must hold integers, float32 or float64");
}

// Dilated taps can step right over a short input.
inline void require_real_elements(const WindowAxis& axis, int d) {
  if (!known(axis.in) || axis.dilation <= axis.in) return;
  const i64 period = axis.dilation / std::gcd(axis.dilation, axis.stride);
  for (i64 o = 0; o < std::min(axis.out, period) && axis.start(o) < 0; ++o) {
    require(axis.taps_within(o, {0, axis.in}).size() > 0,
            "every window must hold an element of x, but with dilation ", axis.dilation, " window ",
            o, " on spatial axis ", d, " (size ", axis.in, ") holds only padding");
  }
}

struct Validated {
  Shape x, y;
};

inline Validated validate(const Params& params, const Shape& x) {
  const Problem problem = problem_of(params, x);
  for (int d = 0; d < params.rank; ++d) {
    require_real_elements(problem.window[kSpatialAxes - params.rank + d], d);
  }
  return {x, params.data_shape(x[0], problem.channels, problem.window, &WindowAxis::out)};
}

// Checks the positions that a maximum has left in input 1.
inline void require_positions(const po_call& call, const Validated& valid) {
  const po_tensor& positions = call.inputs[1];
  const bool taps = positions.dtype == kDtype<std::uint8_t>;
  require_type(positions, "the maxima's positions", taps ? positions.dtype : kDtype<i64>,
               valid.y.rank());
  require_shape(positions, "the maxima's positions", valid.y);
}

// Inputs: x, and to select from it the positions.
inline Validated validate_forward(const po_call& call) {
  const Params params(call);
  const po_tensor& x = call.inputs[0];
  require_type(x, "x", x.dtype, params.rank + 2);
  const Validated valid = validate(params, x);
  if (call.n_inputs > 1) require_positions(call, valid);
  return valid;
}

// Inputs: dy, for a maximum the positions, and x's shape.
inline Validated validate_gradient(const po_call& call) {
  const Params params(call);
  const po_tensor& dy = call.inputs[0];
  require_type(dy, kUpstream, dy.dtype, params.rank + 2);
  const Validated valid = validate(params, shape_of_gradient(call.inputs[call.n_inputs - 1], dy));
  require_shape(dy, kUpstream, valid.y);
  if (call.n_inputs > 2) require_positions(call, valid);
  return valid;
}

// Inputs: what is routed, which is like y for the gradient and else like x; x; and y.
template <bool kBackward>
Validated validate_ties(const po_call& call) {
  const Params params(call);
  const i64 dtype = call.inputs[0].dtype;
  require_type(call.inputs[1], "x", dtype, params.rank + 2);
  const Validated valid = validate(params, call.inputs[1]);
  require_like(call.inputs[2], "the maxima", dtype, valid.y);
  require_like(call.inputs[0], kUpstream, dtype, kBackward ? valid.y : valid.x);
  return valid;
}

template <bool kBackward>
void infer_ties(const po_call& call) {
  const Validated valid = validate_ties<kBackward>(call);
  set_output(call, 0, call.inputs[0].dtype, kBackward ? valid.x : valid.y);
}

inline void infer_forward(const po_call& call) {
  const Shape y = validate_forward(call).y;
  set_output(call, 0, call.inputs[0].dtype, y);
  if (call.n_outputs > 1) set_output(call, 1, call.outputs[1].dtype, y);
}

inline void infer_gradient(const po_call& call) {
  set_output(call, 0, call.inputs[0].dtype, validate_gradient(call).x);
}

PO_VALIDATION("max_pool", infer_forward);
PO_VALIDATION("max_pool_by_comparison", infer_forward);
PO_VALIDATION("max_pool_grad", infer_gradient);
PO_VALIDATION("max_pool_select", infer_forward);
PO_VALIDATION("tied_max_pool_grad", infer_ties<true>);
PO_VALIDATION("tied_max_pool_select", infer_ties<false>);
PO_VALIDATION("avg_pool", infer_forward);
PO_VALIDATION("avg_pool_grad", infer_gradient);

}  // namespace po::pool
