// Convolution, its transpose and their gradients: validation, empty cases, and the choice
// of algorithm. The algorithms are in conv/.
#include "common/operation.h"
#include "common/simd.h"
#include "conv/problem.h"

namespace po::conv {
namespace {

constexpr const char* kUpstream = "the output's gradient";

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

  Shape kernel;
  for (int d = 0; d < rank; ++d) kernel.append(w[d + (last ? 0 : 2)]);
  const Window window =
      transposed ? options.slide_back(data, kernel) : options.slide(data, kernel, false);
  const i64 x_channels = transposed ? all_in : merged(all_in, data_channels);
  return {{data[0], groups, in_channels, all_out / groups, window, options.extra[1] != 0, last},
          options.data_shape(data[0], x_channels, window, &WindowAxis::in),
          w,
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

template <class T>
Algorithm<T> choose_algorithm() {
  return direct<T>();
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
        std::fill_n(result + row * view.inner, view.inner,
                    bias.get() ? bias.get()[row % view.channels] : zero);
      }
      return;
    }
    const Algorithm<T> algorithm = choose_algorithm<T>();
    (transposed ? algorithm.backward_input : algorithm.forward)(problem, data.get(), w.get(),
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
    choose_algorithm<T>().backward_weight(valid.problem, x.get(), dy.get(), dw);
  });
}

// Adds the sum of each channel over some of the outer axis to `sums`. Short stretches are
// summed in T and the stretches in double.
template <class T>
void add_channel_sums(const T* data, const ChannelView& view, Range outer, double* sums) {
  constexpr i64 kStretch = 64;
  if (view.inner > 1) {
    for (i64 row = outer.begin * view.channels; row < outer.end * view.channels; ++row) {
      for (i64 i = 0; i < view.inner; i += kStretch * kLanes<T>) {
        Vec<T> sum{};
        const T* first = data + row * view.inner + i;
        for_each_vector<T>(std::min(kStretch * kLanes<T>, view.inner - i),
                           [&](i64 j, auto count) { sum += load(first + j, count); });
        sums[row % view.channels] += sum_lanes<T>(sum);
      }
    }
    return;
  }
  for (i64 begin = outer.begin; begin < outer.end; begin += kStretch) {
    for_each_vector<T>(view.channels, [&](i64 c, auto count) {
      Vec<T> sum{};
      for (i64 row = begin; row < std::min(begin + kStretch, outer.end); ++row) {
        sum += load(data + row * view.channels + c, count);
      }
      for (i64 i = 0; i < std::min<i64>(kLanes<T>, view.channels - c); ++i) sums[c + i] += sum[i];
    });
  }
}

// The bias's gradient. Its parts do not depend on the thread count, and so neither do its bits.
void run_channel_sum(const po_call& call) {
  constexpr i64 kMostParts = 64;
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const ChannelView view(call.inputs[0], call.integers[0]);
    const Contiguous<T> data(call.inputs[0]);
    const i64 step = std::max<i64>(ceil_div(view.outer, kMostParts), 1);
    const i64 parts = ceil_div(view.outer, step), pitch = round_up(view.channels, 8);
    std::vector<double> sums(parts * pitch);
    const int threads = threads_for(0.25 * view.outer * view.channels * view.inner);
    parallel_for(parts, threads, [&](i64 part, int) {
      add_channel_sums(data.get(), view, piece(part, step, view.outer), &sums[part * pitch]);
    });
    for (i64 c = 0; c < view.channels; ++c) {
      double total = 0;
      for (i64 part = 0; part < parts; ++part) total += sums[part * pitch + c];
      output_data<T>(call, 0)[c] = total;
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
    {"channel_sum",
     [](auto& call) {
       const po_tensor& data = call.inputs[0];
       require_type(data, kUpstream, data.dtype, std::max<i64>(data.ndim, 2));
       set_result(call, {data.shape[call.integers[0] ? data.ndim - 1 : 1]});
     },
     run_channel_sum},
};

}  // namespace
}  // namespace po::conv
