// Max and average pooling: validation and types. The algorithms are in pool/.
#include <numeric>

#include "cpu_src/operation.h"
#include "cpu_src/ops/pool/problem.h"

namespace po::pool {
namespace {

// Dilated taps can step right over a short input.
void require_real_elements(const WindowAxis& axis, int d) {
  if (!known(axis.in) || axis.dilation <= axis.in) return;
  const i64 period = axis.dilation / std::gcd(axis.dilation, axis.stride);
  for (i64 o = 0; o < std::min(axis.out, period) && axis.start(o) < 0; ++o) {
    require(axis.taps_within(o, {0, axis.in}).size() > 0,
            "every window must hold an element of x, but with dilation ", axis.dilation, " window ",
            o, " on spatial axis ", d, " (size ", axis.in, ") holds only padding");
  }
}

struct Validated {
  Problem problem;
  Shape x, y;
};

// The integers after the window's: ceil_mode, the Count, the kernel's shape.
Validated validate(const po_call& call, const Shape& x) {
  const WindowOptions options(call);
  const Window window = options.slide(x, Shape(options.extra + 2, options.rank), options.extra[0]);
  for (int d = 0; d < options.rank; ++d) {
    require_real_elements(window[kSpatialAxes - options.rank + d], d);
  }
  const i64 channels = x[options.channel_axis()];
  return {{x[0], channels, window, static_cast<Count>(options.extra[1]), options.channels_last},
          x,
          options.data_shape(x[0], channels, window, &WindowAxis::out)};
}

// Checks the positions that a maximum has left in input 1.
void require_positions(const po_call& call, const Validated& valid) {
  const po_tensor& positions = call.inputs[1];
  const bool taps = positions.dtype == kDtype<std::uint8_t>;
  require_type(positions, "the maxima's positions", taps ? positions.dtype : kDtype<i64>,
               valid.y.rank());
  require_shape(positions, "the maxima's positions", valid.y);
}

// Inputs: x, and to select from it the positions.
Validated validate_forward(const po_call& call) {
  const po_tensor& x = call.inputs[0];
  require_type(x, "x", x.dtype, WindowOptions(call).rank + 2);
  const Validated valid = validate(call, x);
  if (call.n_inputs > 1) require_positions(call, valid);
  return valid;
}

// Inputs: dy, for a maximum the positions, and x's shape.
Validated validate_gradient(const po_call& call) {
  const po_tensor& dy = call.inputs[0];
  require_type(dy, kUpstream, dy.dtype, WindowOptions(call).rank + 2);
  const Validated valid = validate(call, shape_of_gradient(call.inputs[call.n_inputs - 1], dy));
  require_shape(dy, kUpstream, valid.y);
  if (call.n_inputs > 2) require_positions(call, valid);
  return valid;
}

// Inputs: what is routed, which is like y for the gradient and else like x; x; and y.
template <bool kBackward>
Validated validate_ties(const po_call& call) {
  const i64 dtype = call.inputs[0].dtype;
  require_type(call.inputs[1], "x", dtype, WindowOptions(call).rank + 2);
  const Validated valid = validate(call, call.inputs[1]);
  require_like(call.inputs[2], "the maxima", dtype, valid.y);
  require_like(call.inputs[0], kUpstream, dtype, kBackward ? valid.y : valid.x);
  return valid;
}

template <bool kBackward>
void infer_ties(const po_call& call) {
  const Validated valid = validate_ties<kBackward>(call);
  set_output(call, 0, call.inputs[0].dtype, kBackward ? valid.x : valid.y);
}

void infer_forward(const po_call& call) {
  const Shape y = validate_forward(call).y;
  set_output(call, 0, call.inputs[0].dtype, y);
  if (call.n_outputs > 1) set_output(call, 1, call.outputs[1].dtype, y);
}

void infer_gradient(const po_call& call) {
  set_output(call, 0, call.inputs[0].dtype, validate_gradient(call).x);
}

Positions positions_in(const po_tensor& tensor, const void* data) {
  void* values = const_cast<void*>(data);
  if (tensor.dtype == kDtype<i64>) return {nullptr, static_cast<i64*>(values)};
  return {static_cast<std::uint8_t*>(values), nullptr};
}

Positions new_positions(const po_call& call) {
  return call.n_outputs > 1 ? positions_in(call.outputs[1], call.outputs[1].data) : Positions{};
}

void run_maximum(const po_call& call) {
  const Problem problem = validate_forward(call).problem;
  const Positions positions = new_positions(call);
  const i64 dtype = call.inputs[0].dtype / 256 == 'b' ? kDtype<std::uint8_t> : call.inputs[0].dtype;
#define PO_RUN_IF(T)                                                                      \
  if (dtype == kDtype<T>)                                                                 \
    return maximum(problem, Contiguous<T>(call.inputs[0]).get(), output_data<T>(call, 0), \
                   positions);
  PO_FOR_EACH_TYPE(PO_RUN_IF)
  fail(PO_TYPE_ERROR, "x must hold integers, float32 or float64");
}

// Calls body(input 0, output 0) with their float type.
template <class Body>
void with_floats(const po_call& call, const Body& body) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    T* const result = output_data<T>(call, 0);
    // The gradient of a lenient window that did not fit.
    if (Shape(call.inputs[0]).elements() == 0) {
      return void(std::fill_n(result, Shape(call.outputs[0]).elements(), zero));
    }
    body(Contiguous<T>(call.inputs[0]).get(), result);
  });
}

// The same, with the positions in input 1 first.
template <class Body>
void with_positions(const po_call& call, const Body& body) {
  const po_tensor& tensor = call.inputs[1];
  const auto run = [&](const auto& positions) {
    with_floats(
        call, [&](auto* from, auto* to) { body(positions_in(tensor, positions.get()), from, to); });
  };
  tensor.dtype == kDtype<i64> ? run(Contiguous<i64>(tensor))
                              : run(Contiguous<std::uint8_t>(tensor));
}

template <bool kBackward>
void run_ties(const po_call& call) {
  with_floats(call, [&](auto* from, auto* to) {
    using T = std::remove_pointer_t<decltype(to)>;
    const Contiguous<T> x(call.inputs[1]), y(call.inputs[2]);
    (kBackward ? scatter_to_ties<T> : gather_ties<T>)(validate_ties<kBackward>(call).problem,
                                                      x.get(), y.get(), from, to);
  });
}

void run_by_comparison(const po_call& call) {
  const Problem problem = validate_forward(call).problem;
  with_floats(call, [&](auto* x, auto* y) {
    maximum(problem, x, y, new_positions(call));
    pass_over_nan(problem, x, y, new_positions(call));
  });
}

const Registration kernels[] = {
    {"tied_max_pool_grad", infer_ties<true>, run_ties<true>},
    {"tied_max_pool_select", infer_ties<false>, run_ties<false>},
    {"max_pool_by_comparison", infer_forward, run_by_comparison},
    {"max_pool", infer_forward, run_maximum},
    {"max_pool_grad", infer_gradient,
     [](auto& call) {
       with_positions(call,
                      [&](auto... arrays) { scatter(validate_gradient(call).problem, arrays...); });
     }},
    {"max_pool_select", infer_forward,
     [](auto& call) {
       with_positions(call,
                      [&](auto... arrays) { gather(validate_forward(call).problem, arrays...); });
     }},
    {"avg_pool", infer_forward,
     [](auto& call) {
       with_floats(call,
                   [&](auto... arrays) { average(validate_forward(call).problem, arrays...); });
     }},
    {"avg_pool_grad", infer_gradient,
     [](auto& call) {
       with_floats(
           call, [&](auto... arrays) { average_grad(validate_gradient(call).problem, arrays...); });
     }},
};

}  // namespace
}  // namespace po::pool
