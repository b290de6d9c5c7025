// The activations, their gradients, and sine with cosine: a thread takes a pack at a time.
#include "common_src/ops/activations.h"
#include "cuda_src/operation.h"

namespace po::cuda {

// With `dy`, the result is the gradient.
template <class T>
struct Activate {
  PO_KERNEL("activations.cu", apply_activation);
  const T *x, *dy;
  T* result;
  i64 size;
  activations::Function function;
  bool aligned;
};

template <class T>
struct SineAndCosine {
  PO_KERNEL("activations.cu", sine_and_cosine);
  const T* x;
  T *sines, *cosines;
  i64 size;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/activations.cuh"
#include "cuda_src/ops/elementwise.cuh"

namespace po::cuda {

template <class T>
struct ActivationMath : ScalarMath<T> {};

template <>
struct ActivationMath<float> : ScalarMath<float> {
  // Right for x <= 0, which is all that the ELU keeps, and so half as long as the library's.
  // With x = n log(2) + r, it is 2**n * expm1(r) + (2**n - 1).
  static PO_DEVICE float expm1(float x) {
    // Adding this rounds to a whole number, and leaves 2**n's exponent in the lowest bits.
    constexpr float kRounder = (3 << 22) + 127;
    x = fmax(x, -30.f);
    const float rounded = fma(x, 1.44269504f, kRounder), n = rounded - kRounder;
    const float r = fma(n, -1.42860677e-6f, fma(n, -0.693145752f, x));
    const float power = __int_as_float(reinterpret_cast<const unsigned&>(rounded) << 23);
    const float series = horner<float>(r, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5);
    return fma(power, fma(series, r * r, r), power - 1);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    apply_activation(const __grid_constant__ Activate<T> a) {
  activations::with_formula<T, T, ActivationMath<T>>(a.function, [&](auto formula) {
    const auto value = [&](T x) { return formula.value(x); };
    const auto gradient = [&](T x, T dy) { return formula.gradient(x, dy); };
    for_each_pack<T>(a.size, a.aligned, [&](const PackAt<T>& at) {
      const auto x = at.load(a.x);
      at.store(a.result, a.dy ? map_pack(gradient, x, at.load(a.dy)) : map_pack(value, x));
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sine_and_cosine(const __grid_constant__ SineAndCosine<T> a) {
  for_each_index(a.size, [&](i64 i) {
    T sine, cosine;
    sincos(a.x[i], &sine, &cosine);
    a.sines[i] = sine, a.cosines[i] = cosine;
  });
}

}  // namespace po::cuda

#else
#include "cuda_src/host/elementwise.h"

namespace po::cuda {
namespace {

template <activations::Function (*kRead)(const Options&)>
void launch_activation(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    const T *x = session.input<T>(0), *dy = session.input<T>(1);
    T* const result = session.output<T>(0);
    launch(session, blocks_for_packs<T>(size),
           Activate<T>{x, dy, result, size, kRead(call), are_aligned(x, dy, result)});
  });
}

void launch_sincos(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    launch(session, blocks_for(size),
           SineAndCosine<T>{session.input<T>(0), session.output<T>(0), session.output<T>(1), size});
  });
}

const Launcher launchers[] = {{"activation", launch_activation<activations::read_function>},
                              {"activation_grad", launch_activation<activations::read_function>},
                              {"relu", launch_activation<activations::read_rectifier>},
                              {"relu_grad", launch_activation<activations::read_rectifier>},
                              {"sincos", launch_sincos}};

}  // namespace
}  // namespace po::cuda
#endif
