// GELU and its gradient: one pass over flat arrays.
#include "common_src/ops/gelu.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/math.h"
#include "cpu_src/simd/prefetch.h"

namespace po::gelu {
namespace {

template <Form form, class T>
void apply(const po_call& call) {
  const Contiguous<T> first(call, 0), second(call, 1);
  const T *const x = first.get(), *const dy = second.get();
  T* const result = output_data<T>(call, 0);
  const auto exp = [](Vec<T> exponent) { return exp_of_negative<T>(exponent); };
  map_vectors<T>(Shape(call.inputs[0]).elements(), 3, [=](i64 i, auto count) {
    prefetch_at(i + kAhead<T>, x, result);
    if (dy) prefetch_at(i + kAhead<T>, dy);
    const Vec<T> own = load(x + i, count);
    store(result + i,
          dy ? load(dy + i, count) * slope<form, T>(own, exp) : value<form, T>(own, exp), count);
  });
}

// With a second input, this is the gradient.
void run(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    Params(call).form == Form::kExact ? apply<Form::kExact, T>(call) : apply<Form::kTanh, T>(call);
  });
}

const CpuKernel kernels[] = {{"gelu", run}, {"gelu_grad", run}};

}  // namespace
}  // namespace po::gelu
