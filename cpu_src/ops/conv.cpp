// Convolution, its transpose and their gradients: validation, empty cases, and the choice
// of algorithm. The algorithms are in conv/.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/ops/conv/spanned.h"

namespace po::conv {
namespace {

// Sizes may be unknown. For a transposed convolution, `y` is the data and `x` the result.
struct Validated {
  Problem problem;
  Shape x, w, y;
};

Validated validate(const po_call& call, const Shape& data, const Shape& w, bool transposed) {
  const WindowOptions options(call);
  const i64 groups = options.extra[0];
  const bool last = options.channels_last;
  const int rank = options.rank;
  i64 all_out = w[last ? rank + 1 : 0], in_channels = w[last ? rank : 1];
  const i64 data_channels = data[options.channel_axis()];
  require(!known(data_channels) || data_channels % groups == 0, "groups=", groups,
          " must divide the ", data_channels, " channels of x, whose shape is ", data);
  require(!known(all_out) || all_out % groups == 0, "groups=", groups, " must divide the ", all_out,
          transposed ? " input" : " output", " channels of w, whose shape is ", w);
  const i64 all_in = known(in_channels) ? checked_product(in_channels, groups) : kUnknown;
  const i64 expected = transposed ? all_out : all_in;
  require(may_equal(data_channels, expected), "x must have ", expected,
          " channels to match w of shape ", w, " with groups=", groups, ", got ", data_channels,
          " in shape ", data);

  const Problem problem = problem_of(options, data, w, transposed);
  const Window& window = problem.window;
  const i64 x_channels = transposed ? all_in : merged(all_in, data_channels);
  return {problem, options.data_shape(data[0], x_channels, window, &WindowAxis::in), w,
          options.data_shape(data[0], all_out, window, &WindowAxis::out)};
}

// Checks the ranks and types of the leading inputs.
void require_operands(const po_call& call, std::initializer_list<const char*> names) {
  const po_tensor* input = call.inputs;
  for (const char* name : names) {
    require_type(*input++, name, call.inputs[0].dtype, WindowOptions(call).rank + 2);
  }
}

// Inputs: x, w and an optional bias.
Validated validate_layer(const po_call& call, bool transposed) {
  require_operands(call, {"x", "w"});
  Validated valid = validate(call, call.inputs[0], call.inputs[1], transposed);
  if (call.n_inputs > 2) {
    i64& channels = (transposed ? valid.x : valid.y)[WindowOptions(call).channel_axis()];
    require_type(call.inputs[2], "bias", call.inputs[0].dtype, 1);
    channels = require_shape(call.inputs[2], "bias", {channels})[0];
  }
  return valid;
}

// Inputs: dy, w and x's shape.
Validated validate_grad_input(const po_call& call) {
  require_operands(call, {kUpstream, "w"});
  const Shape x = shape_of_gradient(call.inputs[2], call.inputs[0]);
  const Validated valid = validate(call, x, call.inputs[1], false);
  require_shape(call.inputs[0], kUpstream, valid.y);
  return valid;
}

// Inputs: x, dy and w's shape.
Validated validate_grad_weight(const po_call& call) {
  require_operands(call, {"x", kUpstream});
  const Shape w = read_shape(call.inputs[2], call.inputs[0].ndim);
  const Validated valid = validate(call, call.inputs[0], w, false);
  require_shape(call.inputs[1], kUpstream, valid.y);
  return valid;
}

// Runs forward, or for `transposed` the input gradient, with a bias at `bias_index` if any.
void run_layer(const po_call& call, const Problem& problem, bool transposed, int bias_index) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Contiguous<T> data(call.inputs[0]), w(call.inputs[1]), bias(call, bias_index);
    T* result = output_data<T>(call, 0);
    if (problem.in_channels == 0 || problem.out_channels == 0) {
      const ChannelView view(call.outputs[0], problem.channels_last);
      for (i64 row = 0; row < view.outer * view.channels; ++row) {
        const T value = bias.get() ? bias.get()[row % view.channels] : zero;
        std::fill_n(result + row * view.inner, view.inner,
                    activate<T>(splat(value), problem.activation)[0]);
      }
      return;
    }
    compute(problem, transposed ? Direction::kInput : Direction::kForward, data.get(), w.get(),
            bias.get(), result);
  });
}

void run_grad_weight(const po_call& call) {
  const Validated valid = validate_grad_weight(call);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    T* dw = output_data<T>(call, 0);
    if (valid.problem.batch == 0) return void(std::fill_n(dw, valid.w.elements(), zero));
    const Contiguous<T> x(call.inputs[0]), dy(call.inputs[1]);
    compute<T>(valid.problem, Direction::kWeight, x.get(), dy.get(), nullptr, dw);
  });
}

// Inputs: x and w, of which only the shapes count. The output has a row for each direction, with
// its method and, if that is polyphase, the method that it hands on to.
void name_methods(const po_call& call) {
  const Problem problem = with_spanned_axes_as_channels(validate_layer(call, false).problem);
  const bool empty = problem.batch == 0 || problem.in_channels == 0 || problem.out_channels == 0;
  Method* methods = output_data<Method>(call, 0);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    for (const Direction direction : {Direction::kForward, Direction::kInput, Direction::kWeight}) {
      const Method method = empty ? Method::kDirect : choose<T>(problem, direction).method;
      *methods++ = method;
      *methods++ = method == Method::kPolyphase
                       ? choose<T>(by_phases(problem, sizeof(T)), direction).method
                       : method;
    }
  });
}

void set_result(const po_call& call, const Shape& shape) {
  set_output(call, 0, call.inputs[0].dtype, shape);
}

const Registration kernels[] = {
    {"conv", [](auto& call) { set_result(call, validate_layer(call, false).y); },
     [](auto& call) { run_layer(call, validate_layer(call, false).problem, false, 2); }},
    {"conv_transpose", [](auto& call) { set_result(call, validate_layer(call, true).x); },
     [](auto& call) { run_layer(call, validate_layer(call, true).problem, true, 2); }},
    {"conv_grad_input", [](auto& call) { set_result(call, validate_grad_input(call).x); },
     [](auto& call) { run_layer(call, validate_grad_input(call).problem, true, 3); }},
    {"conv_grad_weight", [](auto& call) { set_result(call, validate_grad_weight(call).w); },
     run_grad_weight},
    {"conv_methods",
     [](auto& call) { validate_layer(call, false), set_output(call, 0, kDtype<int>, {3, 2}); },
     name_methods},
};

}  // namespace
}  // namespace po::conv
