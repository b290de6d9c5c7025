// GELU and its gradient: a thread takes a pack at a time.
#include "common_src/ops/gelu.h"
#include "cuda_src/operation.h"

namespace po::cuda {

// With `dy`, the result is the gradient.
template <class T>
struct Gelu {
  PO_KERNEL("gelu.cu", apply_gelu);
  const T *x, *dy;
  T* result;
  i64 size;
  gelu::Form form;
  bool aligned;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/approximate.cuh"
#include "cuda_src/ops/elementwise.cuh"

namespace po::cuda {

// gelu::value's exact form, without the range checks of a full division and exponential. The
// divisor is from 4 to 44, and the exponent's rounding costs less than that of x itself does.
PO_DEVICE float exact_gelu(float x) {
  constexpr float kHalfLog2E = 0.721347520444481704;
  const float a = fabs(x) > 40 ? 40 : fabs(x), rough = quick_reciprocal(a + 4);
  const float inverse = fma(fma(-(a + 4), rough, 1.f), rough, rough);
  const float scaled = scaled_normal_tail<float>((a - 4) * inverse) * inverse;
  return fma(-a * scaled, quick_exp2(-kHalfLog2E * a * a), fmax(x, -0.f));
}

template <gelu::Form form, class T>
PO_DEVICE void gelu_in_form(const Gelu<T>& a) {
  const auto power = [](T exponent) -> T { return exp(exponent); };
  const auto value = [&](T x) -> T {
    if constexpr (form == gelu::Form::kExact && kSame<T, float>)
      return exact_gelu(x);
    else
      return gelu::value<form, T>(x, power);
  };
  const auto gradient = [&](T x, T dy) { return dy * gelu::slope<form, T>(x, power); };
  for_each_pack<T>(a.size, a.aligned, [&](const PackAt<T>& at) {
    const auto x = at.load(a.x);
    at.store(a.result, a.dy ? map_pack(gradient, x, at.load(a.dy)) : map_pack(value, x));
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) apply_gelu(const __grid_constant__ Gelu<T> a) {
  a.form == gelu::Form::kExact ? gelu_in_form<gelu::Form::kExact>(a)
                               : gelu_in_form<gelu::Form::kTanh>(a);
}

}  // namespace po::cuda

#else
#include "cuda_src/host/elementwise.h"

namespace po::cuda {
namespace {

void launch_gelu(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    const T *x = session.input<T>(0), *dy = session.input<T>(1);
    T* const result = session.output<T>(0);
    launch(session, blocks_for_packs<T>(size),
           Gelu<T>{x, dy, result, size, gelu::Params(call).form, are_aligned(x, dy, result)});
  });
}

const Launcher launchers[] = {{"gelu", launch_gelu}, {"gelu_grad", launch_gelu}};

}  // namespace
}  // namespace po::cuda
#endif
