// Resizing, adaptive averaging and their gradients, one axis at a time.
//
// A first kernel writes the axis's taps. In the second the data is (outer, axis, inner), and a
// thread sums one element's taps. Where those are many and contiguous, a warp shares them.
// resample_planes.cu takes small planes of float32 instead.
#include "common_src/ops/resample.h"
#include "cuda_src/operation.h"
#include "cuda_src/ops/resample_planes.h"

namespace po::cuda {

template <class T>
struct TapTable {
  PO_KERNEL("resample.cu", write_taps);
  resample::Axis axis;
  resample::Span* spans;
  T* weights;  // `pitch` of them for each output.
  i64 pitch;
};

// For the gradient: the outputs that have each input as a tap.
struct TapReaders {
  PO_KERNEL("resample.cu", find_readers);
  const resample::Span* spans;
  resample::Span* readers;
  i64 in, out;
};

template <class T>
struct ResampleAxis {
  PO_KERNEL("resample.cu", resample_axis);
  const T* from;
  T* to;
  TapTable<T> taps;
  const resample::Span* readers;  // Null unless this is the gradient.
  i64 size, from_length;
  Divisor<i64> to_length, inner;
  bool by_warps;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads) write_taps(const __grid_constant__ TapTable<T> a) {
  for_each_index(a.axis.out, [&](i64 o) { a.spans[o] = a.axis.taps(o, a.weights + o * a.pitch); });
}

__global__ void __launch_bounds__(kThreads) find_readers(const __grid_constant__ TapReaders a) {
  const auto first_where = [&](const auto& holds) {
    i64 low = 0, high = a.out;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      holds(a.spans[middle]) ? high = middle : low = middle + 1;
    }
    return low;
  };
  for_each_index(a.in, [&](i64 i) {
    a.readers[i] = {first_where([&](resample::Span span) { return span.end > i; }),
                    first_where([&](resample::Span span) { return span.begin > i; })};
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    resample_axis(const __grid_constant__ ResampleAxis<T> a) {
  const int team = a.by_warps ? kWarp : 1;
  for_each_index(a.size * team, [&](i64 thread) {
    const i64 index = a.by_warps ? thread / kWarp : thread, member = thread - index * team;
    i64 outer = index;
    const i64 inner = peel(outer, a.inner), own = peel(outer, a.to_length);
    const T* const from = a.from + outer * a.from_length * a.inner.value + inner;
    const resample::Span span = a.readers ? a.readers[own] : a.taps.spans[own];
    T sum = 0;
    for (i64 other = span.begin + member; other < span.end; other += team) {
      const i64 o = a.readers ? other : own, i = a.readers ? own : other;
      const T weight = a.taps.weights[o * a.taps.pitch + i - a.taps.spans[o].begin];
      // A weight of zero would turn an infinity into NaN.
      if (weight != 0) sum += weight * from[other * a.inner.value];
    }
    for (int apart = team / 2; apart > 0; apart /= 2)
      sum += __shfl_down_sync(kAllLanes, sum, apart);
    if (member == 0) a.to[index] = sum;
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

template <class T>
void launch_axis(Session& session, T* to, const T* from, const resample::Axis& axis, i64 outer,
                 i64 inner, bool transposed) {
  const i64 pitch = axis.most_taps();
  const TapTable<T> taps{axis, session.workspace<resample::Span>(axis.out),
                         session.workspace<T>(checked_product(axis.out, pitch)), pitch};
  launch(session, blocks_for(axis.out), taps);
  auto* const readers = transposed ? session.workspace<resample::Span>(axis.in) : nullptr;
  if (readers) {
    launch(session, blocks_for(axis.in), TapReaders{taps.spans, readers, axis.in, axis.out});
  }
  const i64 from_length = transposed ? axis.out : axis.in;
  const i64 to_length = transposed ? axis.in : axis.out, size = outer * to_length * inner;
  const bool by_warps = inner == 1 && from_length >= kWarp / 2 * to_length;
  launch(session, blocks_for(size * (by_warps ? kWarp : 1)),
         ResampleAxis<T>{from, to, taps, readers, size, from_length, divisor<i64>(to_length),
                         divisor<i64>(inner), by_warps});
}

template <class T>
void launch_axes(Session& session, const po_call& call) {
  const resample::Params params(call);
  const SpatialMap map(call);
  // Axes that shrink go first, from the outside, and those that grow last, from the inside. So the
  // arrays between are small, and the largest is read or written along its rows.
  std::vector<int> order;
  for (int d = 0; d < kSpatialAxes; ++d) {
    if (map.to(d) < map.from(d)) order.push_back(d);
  }
  for (int d = kSpatialAxes - 1; d >= 0; --d) {
    if (map.to(d) > map.from(d)) order.push_back(d);
  }
  if (order.empty()) order.push_back(0);  // A copy.
  Shape shape{map.planes, map.from(0), map.from(1), map.from(2), map.inner};
  const T* from = session.input<T>(0);
  for (const int d : order) {
    shape[1 + d] = map.to(d);
    T* const to = d == order.back() ? session.output<T>(0) : session.workspace<T>(shape.elements());
    const ChannelView view = ChannelView::around(shape, 1 + d);
    launch_axis(session, to, from, params.axis(map.in[d], map.out[d]), view.outer, view.inner,
                map.transposed);
    from = to;
  }
}

const Launcher launcher("resample", [](Session& session, const po_call& call) {
  if (resample_in_shared_memory(session, call)) return;
  with_float_type(call.inputs[0], [&](auto zero) { launch_axes<decltype(zero)>(session, call); });
});

}  // namespace
}  // namespace po::cuda
#endif
