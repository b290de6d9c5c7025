// Padding and its gradient: a thread for each element of the result.
#include "common_src/ops/pad.h"
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T, class I>
struct Pad {
  PO_KERNEL("pad.cu", pad_elements);
  const T* from;
  T* to;
  I size;
  Divisor<I> inner, sizes[3];  // Of the result.
  pad::Axis<I> axes[3];
  bool transposed;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T, class I>
__global__ void __launch_bounds__(kThreads, 2) pad_elements(const __grid_constant__ Pad<T, I> a) {
  const pad::Axis<I>&z = a.axes[0], &y = a.axes[1], &x = a.axes[2];
  for_each_index(a.size, [&](I index) {
    I plane = index;
    const I channel = peel(plane, a.inner), i = peel(plane, a.sizes[2]);
    const I j = peel(plane, a.sizes[1]), k = peel(plane, a.sizes[0]);
    if (!a.transposed) {
      const I slice = z.source(k), row = y.source(j), column = x.source(i);
      const I position = ((plane * z.in + slice) * y.in + row) * x.in + column;
      a.to[index] = (slice | row | column) < 0 ? 0 : a.from[position * a.inner.value + channel];
      return;
    }
    T sum = 0;
    z.for_each_copy(k, [&](I slice) {
      y.for_each_copy(j, [&](I row) {
        const I start = ((plane * z.out + slice) * y.out + row) * x.out;
        x.for_each_copy(
            i, [&](I column) { sum += a.from[(start + column) * a.inner.value + channel]; });
      });
    });
    a.to[index] = sum;
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

template <class T, class I>
void launch_pad(Session& session, const po_call& call) {
  const SpatialMap map(call);
  const I size = Shape(call.outputs[0]).elements();
  Pad<T, I> a{session.input<T>(0), session.output<T>(0), size, divisor<I>(map.inner), {}, {},
              map.transposed};
  for (int d = 0; d < kSpatialAxes; ++d) {
    a.sizes[d] = divisor<I>(map.to(d)), a.axes[d] = pad::Params(call).axis<I>(map, d);
  }
  launch(session, blocks_for(size), a);
}

const Launcher launcher("pad", [](Session& session, const po_call& call) {
  const i64 larger = std::max(Shape(call.inputs[0]).elements(), Shape(call.outputs[0]).elements());
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const bool fits_int = larger <= kMostIntLength && !overrides.wide;
    fits_int ? launch_pad<T, int>(session, call) : launch_pad<T, i64>(session, call);
  });
});

}  // namespace
}  // namespace po::cuda
#endif
