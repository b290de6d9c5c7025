// Max and average pooling: from a call to its typed arrays. The algorithms are in pool/.
#include "cpu_src/operation.h"
#include "cpu_src/ops/pool/problem.h"

namespace po::pool {
namespace {

Problem forward_problem(const po_call& call) { return problem_of(Params(call), call.inputs[0]); }
Problem gradient_problem(const po_call& call) { return problem_of(Params(call), call.outputs[0]); }

Positions positions_in(const po_tensor& tensor, const void* data) {
  void* values = const_cast<void*>(data);
  if (tensor.dtype == kDtype<i64>) return {nullptr, static_cast<i64*>(values)};
  return {static_cast<std::uint8_t*>(values), nullptr};
}

Positions new_positions(const po_call& call) {
  return call.n_outputs > 1 ? positions_in(call.outputs[1], call.outputs[1].data) : Positions{};
}

void run_maximum(const po_call& call) {
  const Problem problem = forward_problem(call);
  const Positions positions = new_positions(call);
  with_compared_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    maximum(problem, Contiguous<T>(call.inputs[0]).get(), output_data<T>(call, 0), positions);
  });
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
    (kBackward ? scatter_to_ties<T> : gather_ties<T>)(problem_of(Params(call), call.inputs[1]),
                                                      x.get(), y.get(), from, to);
  });
}

void run_by_comparison(const po_call& call) {
  const Problem problem = forward_problem(call);
  with_floats(call, [&](auto* x, auto* y) {
    maximum(problem, x, y, new_positions(call));
    pass_over_nan(problem, x, y, new_positions(call));
  });
}

const CpuKernel kernels[] = {
    {"tied_max_pool_grad", run_ties<true>},
    {"tied_max_pool_select", run_ties<false>},
    {"max_pool_by_comparison", run_by_comparison},
    {"max_pool", run_maximum},
    {"max_pool_grad",
     [](auto& call) {
       with_positions(call, [&](auto... arrays) { scatter(gradient_problem(call), arrays...); });
     }},
    {"max_pool_select",
     [](auto& call) {
       with_positions(call, [&](auto... arrays) { gather(forward_problem(call), arrays...); });
     }},
    {"avg_pool",
     [](auto& call) {
       with_floats(call, [&](auto... arrays) { average(forward_problem(call), arrays...); });
     }},
    {"avg_pool_grad",
     [](auto& call) {
       with_floats(call, [&](auto... arrays) { average_grad(gradient_problem(call), arrays...); });
     }},
};

}  // namespace
}  // namespace po::pool
