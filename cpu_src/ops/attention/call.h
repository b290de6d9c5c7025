// A call's arrays as stacks of matrices.
#pragma once

#include "common_src/ops/attention.h"
#include "cpu_src/operation.h"

namespace po::attention {

// The "NATIVE" mode gives outputs strides too, so that heads can be stored side by side.
template <class T>
Stack<T> stack_in(const po_tensor& tensor) {
  T* const data = static_cast<T*>(tensor.data);
  if (!tensor.strides) return dense_stack(data, tensor);
  return stack_of(data, tensor, [&](int d) { return tensor.strides[d] / i64{sizeof(T)}; });
}

template <class T>
Problem<T> problem_in(const po_call& call) {
  return problem_of<T>(
      call, [&](int i, auto zero) { return stack_in<const decltype(zero)>(call.inputs[i]); });
}

// Calls body(state, index) for each index. Cheap ones go to a thread several at a time.
template <class State, class T, class Body>
void share_out(const Problem<T>& p, i64 count, double cycles_each, const Body& body) {
  const int threads = threads_for(count * cycles_each);
  const i64 together = std::clamp<double>(1e5 / cycles_each, 1, ceil_div(count, 4 * threads));
  PerThread<State> states(threads);
  parallel_for(ceil_div(count, together), threads, [&](i64 task, int thread) {
    State& state = states.get(thread, p);
    const Range own = piece(task, together, count);
    for (i64 i = own.begin; i < own.end; ++i) body(state, i);
  });
}

}  // namespace po::attention
