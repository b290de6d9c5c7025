// Theano's gradient of max pooling, which goes to every tied maximum, and its adjoint. A thread
// takes an element of the result, and visits its windows or its taps.
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T>
struct RouteTies {
  PO_KERNEL("pool/ties.cu", route_ties);
  const T *from, *x, *y;
  T* to;
  Slide<i64> slide;
  i64 size;
  bool backward;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads, 2) route_ties(const __grid_constant__ RouteTies<T> a) {
  for_each_index(a.size, [&](i64 index) {
    T sum = 0;
    if (a.backward) {
      const Place<i64> place = locate<Side::kIn>(a.slide, index);
      for_each_output(a.slide, place.at, [&](i64 offset, unsigned long, const i64(&)[3]) {
        const i64 o = place.outer * a.slide.out_block + offset;
        if (a.x[index] == a.y[o]) sum += a.from[o];
      });
    } else {
      const Place<i64> place = locate<Side::kOut>(a.slide, index);
      for_each_input(a.slide, place.at, [&](i64 offset, unsigned long) {
        const i64 i = place.outer * a.slide.in_block + offset;
        if (a.x[i] == a.y[index]) sum += a.from[i];
      });
    }
    a.to[index] = sum;
  });
}

}  // namespace po::cuda

#else
#include "common_src/ops/pool.h"

namespace po::cuda {
namespace {

template <bool kBackward>
void route(Session& session, const po_call& call) {
  const Window window = pool::problem_of(pool::Params(call), call.inputs[1]).window;
  const i64 size = Shape(call.outputs[0]).elements();
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    launch(session, blocks_for(size),
           RouteTies<T>{session.input<T>(0), session.input<T>(1), session.input<T>(2),
                        session.output<T>(0), slide_of<i64>(window, 1), size, kBackward});
  });
}

const Launcher launchers[] = {{"tied_max_pool_grad", route<true>},
                              {"tied_max_pool_select", route<false>}};

}  // namespace
}  // namespace po::cuda
#endif
