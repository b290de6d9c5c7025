// The activations, their gradients, and sine with cosine: one pass over flat arrays.
#include "cpu_src/ops/activations.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/math.h"
#include "cpu_src/simd/prefetch.h"

namespace po::activations {

template <class T>
Vec<T> AnyFormula<T>::value(Vec<T> x) const {
  return with_formula<T, Vec<T>, VectorMath<T>>(function, [&](auto own) { return own.value(x); });
}

template <class T>
Vec<T> AnyFormula<T>::gradient(Vec<T> x, Vec<T> dy) const {
  return with_formula<T, Vec<T>, VectorMath<T>>(function,
                                                [&](auto own) { return own.gradient(x, dy); });
}

template struct AnyFormula<double>;

namespace {

// With a second input, this is the gradient.
void activate(const po_call& call, const Function& function) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Contiguous<T> first(call, 0), second(call, 1);
    const T *const x = first.get(), *const dy = second.get();
    T* const result = output_data<T>(call, 0);
    with_formula<T, Vec<T>, VectorMath<T>>(function, [&](auto formula) {
      map_vectors<T>(Shape(call.inputs[0]).elements(), cycles_of(function), [=](i64 i, auto count) {
        prefetch_at(i + kAhead<T>, x, result);
        if (dy) prefetch_at(i + kAhead<T>, dy);
        const Vec<T> own = load(x + i, count);
        store(result + i, dy ? formula.gradient(own, load(dy + i, count)) : formula.value(own),
              count);
      });
    });
  });
}

void run_activation(const po_call& call) { activate(call, read_function(call)); }
void run_rectifier(const po_call& call) { activate(call, read_rectifier(call)); }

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

const CpuKernel kernels[] = {{"activation", run_activation},
                             {"activation_grad", run_activation},
                             {"relu", run_rectifier},
                             {"relu_grad", run_rectifier},
                             {"sincos", sincos}};

}  // namespace
}  // namespace po::activations
