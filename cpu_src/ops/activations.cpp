// ReLU, its gradient, and sine with cosine: one pass over flat arrays.
#include "common_src/ops/activations.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/math.h"

namespace po::activations {
namespace {

// With a second input, this is the gradient. NaN fails every comparison, and so passes.
void rectify(const po_call& call) {
  const RectifierParams params(call);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Contiguous<T> first(call, 0), second(call, 1);
    const T *const x = first.get(), *const dy = second.get();
    T* const result = output_data<T>(call, 0);
    const Vec<T> cap = splat(params.capped ? 6 : std::numeric_limits<T>::quiet_NaN());
    map_vectors<T>(Shape(call.inputs[0]).elements(), 0.5, [=](i64 i, auto count) {
      const Vec<T> value = load(x + i, count);
      const Vec<T> below = dy ? load(dy + i, count) : value, above = dy ? Vec<T>{} : cap;
      store(result + i, value <= 0 ? Vec<T>{} : value >= cap ? above : below, count);
    });
  });
}

void sincos(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Contiguous<T> angles(call, 0);
    const T* const x = angles.get();
    T *const sines = output_data<T>(call, 0), *const cosines = output_data<T>(call, 1);
    map_vectors<T>(Shape(call.inputs[0]).elements(), 2, [=](i64 i, auto count) {
      const auto [sine, cosine] = sine_and_cosine<T>(load(x + i, count));
      store(sines + i, sine, count);
      store(cosines + i, cosine, count);
    });
  });
}

const CpuKernel kernels[] = {{"relu", rectify}, {"relu_grad", rectify}, {"sincos", sincos}};

}  // namespace
}  // namespace po::activations
