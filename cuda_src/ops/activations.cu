// ReLU, its gradient, and sine with cosine: a thread for each element.
#include "cuda_src/operation.h"

namespace po::cuda {

// With `dy`, `x` is the forward pass's output, and the result is the gradient.
template <class T>
struct Rectify {
  PO_KERNEL("activations.cu", rectify);
  const T *x, *dy;
  T* result;
  i64 size;
  bool capped;  // At 6.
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
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads) rectify(const __grid_constant__ Rectify<T> a) {
  for_each_index(a.size, [&](i64 i) {
    // NaN fails both comparisons, and so passes.
    const T x = a.x[i], between = a.dy ? a.dy[i] : x;
    a.result[i] = x <= 0 ? 0 : a.capped && x >= 6 ? T(a.dy ? 0 : 6) : between;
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
#include "common_src/ops/activations.h"

namespace po::cuda {
namespace {

void launch_rectify(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    launch(session, blocks_for(size),
           Rectify<T>{session.input<T>(0), session.input<T>(1), session.output<T>(0), size,
                      activations::RectifierParams(call).capped});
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

const Launcher launchers[] = {
    {"relu", launch_rectify}, {"relu_grad", launch_rectify}, {"sincos", launch_sincos}};

}  // namespace
}  // namespace po::cuda
#endif
