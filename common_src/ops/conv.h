// Convolution, its transpose and their gradients.
#pragma once

#include "common_src/activation.h"
#include "common_src/operation.h"
#include "common_src/window.h"

namespace po::conv {

// Users ask for one of the first two. kDirect allows every method that sums plain products, which
// are those before kPolyphase. Tests ask for a single method, and get it where it applies.
enum class Method {
  kAuto,
  kDirect,
  kImplicitGemm,
  kPointwise,
  kPlanar,
  kDepthwise,
  kPolyphase,
  kWinograd,
  kFft
};
inline constexpr const char* kMethodNames[] = {"auto",      "direct",   "implicit_gemm",
                                               "pointwise", "planar",   "depthwise",
                                               "polyphase", "winograd", "fft"};

inline bool sums_plain_products(Method method) { return method < Method::kPolyphase; }

struct Params : WindowParams {
  explicit Params(const Options& options)
      : WindowParams(options),
        groups(options.integer("groups")),
        flip(options.flag("flip")),
        method(options.choice<Method>("algorithm", kMethodNames)),
        activation(options.choice<Activation>("activation", kActivationNames)) {}

  i64 groups;
  bool flip;
  Method method;
  Activation activation;
};

// Every array is contiguous. x and y are (batch, groups * channels, *spatial) and w is
// (groups * out_channels, in_channels, *kernel), or their channels-last forms.
struct Problem {
  i64 batch, groups;
  i64 in_channels, out_channels;  // Per group.
  Window window;
  bool flip, channels_last;
  Method method;
  Activation activation;
  bool constant_weights = false;  // Whether what is prepared from them is kept between calls.
};

// `data` is the shape of x, or for a transposed convolution that of y.
inline Problem problem_of(const Params& params, const Shape& data, const Shape& w,
                          bool transposed) {
  const bool last = params.channels_last;
  const int rank = params.rank;
  Shape kernel;
  for (int d = 0; d < rank; ++d) kernel.append(w[d + (last ? 0 : 2)]);
  const Window window =
      transposed ? params.slide_back(data, kernel) : params.slide(data, kernel, false);
  const i64 in_channels = w[last ? rank : 1], out_channels = w[last ? rank + 1 : 0] / params.groups;
  return {data[0],     params.groups, in_channels,   out_channels,     window,
          params.flip, last,          params.method, params.activation};
}

// Sizes may be unknown. For a transposed convolution, `y` is the data and `x` the result.
struct Validated {
  Problem problem;
  Shape x, w, y;
};

inline Validated validate(const Params& params, const Shape& data, const Shape& w,
                          bool transposed) {
  const i64 groups = params.groups;
  const bool last = params.channels_last;
  const int rank = params.rank;
  i64 all_out = w[last ? rank + 1 : 0], in_channels = w[last ? rank : 1];
  const i64 data_channels = data[params.channel_axis()];
  require(!known(data_channels) || data_channels % groups == 0, "groups=", groups,
          " must divide the ", data_channels, " channels of x, whose shape is ", data);
  require(!known(all_out) || all_out % groups == 0, "groups=", groups, " must divide the ", all_out,
          transposed ? " input" : " output", " channels of w, whose shape is ", w);
  const i64 all_in = known(in_channels) ? checked_product(in_channels, groups) : kUnknown;
  const i64 expected = transposed ? all_out : all_in;
  require(may_equal(data_channels, expected), "x must have ", expected,
          " channels to match w of shape ", w, " with groups=", groups, ", got ", data_channels,
          " in shape ", data);

  const Problem problem = problem_of(params, data, w, transposed);
  const Window& window = problem.window;
  const i64 x_channels = transposed ? all_in : merged(all_in, data_channels);
  return {problem, params.data_shape(data[0], x_channels, window, &WindowAxis::in), w,
          params.data_shape(data[0], all_out, window, &WindowAxis::out)};
}

// Checks the ranks and types of the leading inputs.
inline void require_operands(const po_call& call, const Params& params,
                             std::initializer_list<const char*> names) {
  const po_tensor* input = call.inputs;
  for (const char* name : names) {
    require_type(*input++, name, call.inputs[0].dtype, params.rank + 2);
  }
}

// Inputs: x, w and an optional bias.
inline Validated validate_layer(const po_call& call, bool transposed) {
  const Params params(call);
  require_operands(call, params, {"x", "w"});
  Validated valid = validate(params, call.inputs[0], call.inputs[1], transposed);
  if (call.n_inputs > 2) {
    Shape& output = transposed ? valid.x : valid.y;
    i64& channels = output[params.channel_axis()];
    require_type(call.inputs[2], "bias", call.inputs[0].dtype, 1);
    channels = require_shape(call.inputs[2], "bias", {channels})[0];
  }
  return valid;
}

// Inputs: dy, w and x's shape.
inline Validated validate_grad_input(const po_call& call) {
  const Params params(call);
  require_operands(call, params, {kUpstream, "w"});
  const Shape x = shape_of_gradient(call.inputs[2], call.inputs[0]);
  const Validated valid = validate(params, x, call.inputs[1], false);
  require_shape(call.inputs[0], kUpstream, valid.y);
  return valid;
}

// Inputs: x, dy and w's shape.
inline Validated validate_grad_weight(const po_call& call) {
  const Params params(call);
  require_operands(call, params, {"x", kUpstream});
  const Shape w = read_shape(call.inputs[2], call.inputs[0].ndim);
  const Validated valid = validate(params, call.inputs[0], w, false);
  require_shape(call.inputs[1], kUpstream, valid.y);
  return valid;
}

inline void set_result(const po_call& call, const Shape& shape) {
  set_output(call, 0, call.inputs[0].dtype, shape);
}

PO_VALIDATION("conv", [](auto& call) { set_result(call, validate_layer(call, false).y); });
PO_VALIDATION("conv_transpose", [](auto& call) { set_result(call, validate_layer(call, true).x); });
PO_VALIDATION("conv_grad_input", [](auto& call) { set_result(call, validate_grad_input(call).x); });
PO_VALIDATION("conv_grad_weight",
              [](auto& call) { set_result(call, validate_grad_weight(call).w); });

// Inputs: x and w, of which only the shapes count. The output is text: for each direction the name
// of its method and, if that is polyphase, of the method that it hands on to.
inline constexpr i64 kLongestMethodName = 16;
PO_VALIDATION("conv_methods", [](auto& call) {
  validate_layer(call, false);
  set_output(call, 0, kDtype<std::uint8_t>, {3, 2, kLongestMethodName});
});

}  // namespace po::conv
