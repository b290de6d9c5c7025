// GELU and its gradient: a thread for each element.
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
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <gelu::Form form, class T>
PO_DEVICE T gelu_element(const Gelu<T>& a, i64 i) {
  const auto power = [](T exponent) -> T { return exp(exponent); };
  return a.dy ? a.dy[i] * gelu::slope<form, T>(a.x[i], power) : gelu::value<form, T>(a.x[i], power);
}

template <class T>
__global__ void __launch_bounds__(kThreads) apply_gelu(const __grid_constant__ Gelu<T> a) {
  for_each_index(a.size, [&](i64 i) {
    a.result[i] = a.form == gelu::Form::kExact ? gelu_element<gelu::Form::kExact>(a, i)
                                               : gelu_element<gelu::Form::kTanh>(a, i);
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

void launch_gelu(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    launch(session, blocks_for(size),
           Gelu<T>{session.input<T>(0), session.input<T>(1), session.output<T>(0), size,
                   gelu::Params(call).form});
  });
}

const Launcher launchers[] = {{"gelu", launch_gelu}, {"gelu_grad", launch_gelu}};

}  // namespace
}  // namespace po::cuda
#endif
