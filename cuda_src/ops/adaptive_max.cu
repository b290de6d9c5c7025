// Adaptive max pooling and its routings: a thread for each element of the result.
#include "common_src/ops/adaptive_max.h"
#include "cuda_src/operation.h"

namespace po::cuda {

// The sizes of a result, which is (planes, z, y, x, inner), and of the array that it is made from.
struct AdaptiveSizes {
  Divisor<i64> own[3], inner;
  i64 other[3], elements;
};

template <class T>
struct AdaptiveMax {
  PO_KERNEL("adaptive_max.cu", adaptive_maxima);
  const T* x;
  T* y;
  i64* indices;
  AdaptiveSizes sizes;
};

template <class T>
struct AdaptiveRouting {
  PO_KERNEL("adaptive_max.cu", adaptive_routing);
  const T* from;
  const i64* indices;
  T* to;
  AdaptiveSizes sizes;
  bool transposed;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

// What an element of the result sees of the other array.
struct AdaptiveView {
  i64 position;           // Its own, in its plane.
  i64 origin;             // The offset of its plane and channel in the other array.
  adaptive_max::Box box;  // The positions there that it overlaps.
};

// An input is in an output's window just if the two overlap, so one rule serves both directions.
PO_DEVICE AdaptiveView view_from(const AdaptiveSizes& s, i64 index) {
  const i64 channel = peel(index, s.inner), i = peel(index, s.own[2]);
  const i64 j = peel(index, s.own[1]), k = peel(index, s.own[0]);
  const auto window = [&](int d, i64 at) {
    return resample::adaptive_window(at, s.other[d], s.own[d].value);
  };
  return {(k * s.own[1].value + j) * s.own[2].value + i,
          index * s.other[0] * s.other[1] * s.other[2] * s.inner.value + channel,
          {window(0, k), window(1, j), window(2, i), s.other[1], s.other[2]}};
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    adaptive_maxima(const __grid_constant__ AdaptiveMax<T> a) {
  for_each_index(a.sizes.elements, [&](i64 index) {
    const AdaptiveView view = view_from(a.sizes, index);
    const i64 found = a.indices[index] = view.box.winner(a.x + view.origin, a.sizes.inner.value);
    a.y[index] = a.x[view.origin + found * a.sizes.inner.value];
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    adaptive_routing(const __grid_constant__ AdaptiveRouting<T> a) {
  for_each_index(a.sizes.elements, [&](i64 index) {
    const AdaptiveView view = view_from(a.sizes, index);
    const auto offset = [&](i64 position) { return view.origin + position * a.sizes.inner.value; };
    if (!a.transposed) return void(a.to[index] = a.from[offset(a.indices[index])]);
    T sum = 0;
    view.box.for_each([&](i64 o) {
      if (a.indices[offset(o)] == view.position) sum += a.from[offset(o)];
    });
    a.to[index] = sum;
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

AdaptiveSizes sizes_of(const po_call& call) {
  const SpatialMap map(call);
  AdaptiveSizes sizes{{}, divisor<i64>(map.inner), {}, Shape(call.outputs[0]).elements()};
  for (int d = 0; d < kSpatialAxes; ++d) {
    sizes.own[d] = divisor<i64>(map.to(d)), sizes.other[d] = map.from(d);
  }
  return sizes;
}

void launch_pooling(Session& session, const po_call& call) {
  const AdaptiveSizes sizes = sizes_of(call);
  pool::with_compared_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    launch(
        session, blocks_for(sizes.elements),
        AdaptiveMax<T>{session.input<T>(0), session.output<T>(0), session.output<i64>(1), sizes});
  });
}

void launch_routing(Session& session, const po_call& call) {
  const AdaptiveSizes sizes = sizes_of(call);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    launch(session, blocks_for(sizes.elements),
           AdaptiveRouting<T>{session.input<T>(0), session.input<i64>(1), session.output<T>(0),
                              sizes, SpatialMap(call).transposed});
  });
}

const Launcher launchers[] = {{"adaptive_max", launch_pooling},
                              {"adaptive_max_routing", launch_routing}};

}  // namespace
}  // namespace po::cuda
#endif
