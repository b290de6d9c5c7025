// The activations, their gradients, and sine with cosine: a thread for each element.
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

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    apply_activation(const __grid_constant__ Activate<T> a) {
  for_each_index(a.size, [&](i64 i) {
    a.result[i] =
        a.dy ? activation_gradient(a.function, a.x[i], a.dy[i]) : activated(a.function, a.x[i]);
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
namespace po::cuda {
namespace {

template <activations::Function (*kRead)(const Options&)>
void launch_activation(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    launch(session, blocks_for(size),
           Activate<T>{session.input<T>(0), session.input<T>(1), session.output<T>(0), size,
                       kRead(call)});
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
