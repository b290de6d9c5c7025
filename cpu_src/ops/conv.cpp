// Convolution, its transpose and their gradients: the empty cases, and the way in to the
// algorithms. Those are in conv/.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/ops/conv/spanned.h"

namespace po::conv {
namespace {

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
  const Problem problem = problem_of(Params(call), call.inputs[0], call.outputs[0], false);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    T* dw = output_data<T>(call, 0);
    if (problem.batch == 0) return void(std::fill_n(dw, Shape(call.outputs[0]).elements(), zero));
    const Contiguous<T> x(call.inputs[0]), dy(call.inputs[1]);
    compute<T>(problem, Direction::kWeight, x.get(), dy.get(), nullptr, dw);
  });
}

Problem layer_of(const po_call& call, bool transposed) {
  return problem_of(Params(call), call.inputs[0], call.inputs[1], transposed);
}

void run_grad_input(const po_call& call) {
  // Input 2 is a shape, and there is no input 3.
  run_layer(call, problem_of(Params(call), call.outputs[0], call.inputs[1], false), true, 3);
}

void name_methods(const po_call& call) {
  const Problem problem = with_spanned_axes_as_channels(layer_of(call, false));
  const bool empty = problem.batch == 0 || problem.in_channels == 0 || problem.out_channels == 0;
  char* next = output_data<char>(call, 0);
  const auto write = [&](Method method) {
    std::strncpy(next, kMethodNames[static_cast<int>(method)], kLongestMethodName);
    next += kLongestMethodName;
  };
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    for (const Direction direction : {Direction::kForward, Direction::kInput, Direction::kWeight}) {
      const Method method = empty ? Method::kImplicitGemm : choose<T>(problem, direction).method;
      write(method);
      write(method == Method::kPolyphase
                ? choose<T>(by_phases(problem, sizeof(T)), direction).method
                : method);
    }
  });
}

const CpuKernel kernels[] = {
    {"conv", run_forward},
    {"conv_transpose", [](auto& call) { run_layer(call, layer_of(call, true), true, 2); }},
    {"conv_grad_input", run_grad_input},
    {"conv_grad_weight", run_grad_weight},
    {"conv_methods", name_methods},
};

}  // namespace

void run_forward(const po_call& call) { run_layer(call, layer_of(call, false), false, 2); }

}  // namespace po::conv
