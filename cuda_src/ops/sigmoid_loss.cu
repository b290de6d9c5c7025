// Sigmoid cross-entropy and its gradient: a thread for each element.
#include "common_src/ops/sigmoid_loss.h"
#include "cuda_src/operation.h"

namespace po::cuda {

// With `dy`, the result is the gradient.
template <class T>
struct SigmoidLoss {
  PO_KERNEL("sigmoid_loss.cu", apply_sigmoid_loss);
  const T *x, *targets, *dy;
  T* result;
  i64 size;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    apply_sigmoid_loss(const __grid_constant__ SigmoidLoss<T> a) {
  const auto power = [](T exponent) -> T { return exp(exponent); };
  const auto logarithm = [](T odds) -> T { return log1p(odds); };
  for_each_index(a.size, [&](i64 i) {
    a.result[i] = a.dy ? a.dy[i] * sigmoid_loss::slope(a.x[i], a.targets[i], power)
                       : sigmoid_loss::value(a.x[i], a.targets[i], power, logarithm);
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

const Launcher launcher("sigmoid_loss", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    launch(session, blocks_for(size),
           SigmoidLoss<T>{session.input<T>(0), session.input<T>(1), session.input<T>(2),
                          session.output<T>(0), size});
  });
});

}  // namespace
}  // namespace po::cuda
#endif
