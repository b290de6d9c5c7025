// Sigmoid cross-entropy and its gradient: a thread takes a pack at a time.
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
  bool aligned;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/elementwise.cuh"

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    apply_sigmoid_loss(const __grid_constant__ SigmoidLoss<T> a) {
  const auto power = [](T exponent) -> T { return exp(exponent); };
  const auto logarithm = [](T odds) -> T { return log1p(odds); };
  const auto value = [&](T x, T target) {
    return sigmoid_loss::value(x, target, power, logarithm);
  };
  const auto gradient = [&](T x, T target, T dy) {
    return dy * sigmoid_loss::slope(x, target, power);
  };
  for_each_pack<T>(a.size, a.aligned, [&](const PackAt<T>& at) {
    const auto x = at.load(a.x), targets = at.load(a.targets);
    at.store(a.result,
             a.dy ? map_pack(gradient, x, targets, at.load(a.dy)) : map_pack(value, x, targets));
  });
}

}  // namespace po::cuda

#else
#include "cuda_src/host/elementwise.h"

namespace po::cuda {
namespace {

const Launcher launcher("sigmoid_loss", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    const T *x = session.input<T>(0), *targets = session.input<T>(1), *dy = session.input<T>(2);
    T* const result = session.output<T>(0);
    launch(session, blocks_for_packs<T>(size),
           SigmoidLoss<T>{x, targets, dy, result, size, are_aligned(x, targets, dy, result)});
  });
});

}  // namespace
}  // namespace po::cuda
#endif
