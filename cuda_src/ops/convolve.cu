// PyTensor's convolve1d and convolve2d, by the kernels of conv.cu.
#include "common_src/ops/convolve.h"
#include "cuda_src/operation.h"

namespace po::cuda {

// Computes again the outputs where a non-finite weight may have met padding in the wrong way: a
// signal's NaNs, and an image's border where the depthwise kernels, which skip padding, ran.
template <class T>
struct MendBorder {
  PO_KERNEL("convolve.cu", mend_border);
  const T *image, *filter;
  T* result;
  i64 size;
  convolve::Sizes sizes;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads) mend_border(const __grid_constant__ MendBorder<T> a) {
  for_each_index(a.size, [&](i64 i) {
    const convolve::Sizes& s = a.sizes;
    i64 plane = i;
    const i64 x = peel(plane, s.out[1]), y = peel(plane, s.out[0]);
    const bool border = x < s.taps[1] - 1 || x >= s.in[1] || y < s.taps[0] - 1 || y >= s.in[0];
    if (border && (s.multiplies_padding || a.result[i] != a.result[i])) {
      a.result[i] = convolve::element(s, a.image, a.filter, plane, y, x);
    }
  });
}

}  // namespace po::cuda

#else
#include "common_src/ops/convolve/plan.h"
#include "cuda_src/ops/conv/layer.h"

namespace po::cuda {
namespace {

const Launcher launcher("convolve", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    // An empty sum has no products, and the forward form gives it zeros.
    const convolve::Params params(call);
    const convolve::Plan plan(call, params, 1);
    const i64 size = plan.result_size();
    const T *image = session.dense<T>(plan.image()), *filter = session.dense<T>(plan.filter());
    CopyAxis axes[kMostAxes];
    T* const output = session.output<T>(0);
    T* const result = plan.to_output(axes) ? session.workspace<T>(size) : output;
    convolve_layer<T>(session, plan.problem(),
                      plan.for_weights ? Direction::kWeight : Direction::kForward,
                      {image, filter, result, size});
    if (plan.sizes.full && (!plan.sizes.multiplies_padding || is_depthwise(plan.problem()))) {
      launch(session, blocks_for(size), MendBorder<T>{image, filter, result, size, plan.sizes});
    }
    if (result != output) gather(session, output, result, sizeof(T), axes, call.outputs[0].ndim);
  });
});

}  // namespace
}  // namespace po::cuda
#endif
