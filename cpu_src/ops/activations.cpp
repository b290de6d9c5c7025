// ReLU, its gradient, and sine with cosine: one pass over flat arrays.
#include "cpu_src/operation.h"
#include "cpu_src/simd/math.h"

namespace po {
namespace {

// Inputs: x, or for a gradient y and dy. Every output is like x.
void infer(const po_call& call) {
  const po_tensor& x = call.inputs[0];
  const Shape shape = call.n_inputs > 1 ? require_like(call.inputs[1], kUpstream, x.dtype, x) : x;
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, x.dtype, shape);
}

// The integer says whether values are capped at 6. NaN fails every comparison, and so passes.
void rectify(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Contiguous<T> first(call, 0), second(call, 1);
    const T *const x = first.get(), *const dy = second.get();
    T* const result = output_data<T>(call, 0);
    const Vec<T> cap = splat(call.integers[0] ? 6 : std::numeric_limits<T>::quiet_NaN());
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

const Registration kernels[] = {
    {"relu", infer, rectify}, {"relu_grad", infer, rectify}, {"sincos", infer, sincos}};

}  // namespace
}  // namespace po
