// Resizing, adaptive averaging and their gradients, which differ only in their tables of taps.
//
// A few rows at a time are mixed along y into the cache, and from there along x into the output.
// A third axis gets a pass of its own.
#include <optional>

#include "cpu_src/ops/resample/shuffles.h"

namespace po::resample {
namespace {

constexpr i64 kTaskElements = 1 << 14, kBlockBytes = 16 << 10;

// (planes, y, x, inner), along y and x.
template <class T>
class PlanePass {
 public:
  PlanePass(const Axis& y, const Axis& x, i64 inner, bool transposed)
      : y_(y, transposed),
        x_(x, transposed),
        keeps_y_(y.in == y.out),
        keeps_x_(x.in == x.out),
        inner_(inner),
        from_height_(transposed ? y.out : y.in),
        from_width_((transposed ? x.out : x.in) * inner),
        to_width_(x_.outputs() * inner) {
    if (!keeps_x_ && 2 * inner <= kLanes<T>) shuffles_.emplace(x_, inner);
  }

  void run(T* to, const T* from, i64 planes) const {
    const i64 total = planes * y_.outputs();
    const i64 per_row = to_width_ + from_width_ * ceil_div(y_.size(), y_.outputs());
    const i64 unit = shuffles_ ? kStrip : 1;
    const i64 each = round_up(ceil_div(2 * kTaskElements, per_row), unit);
    const i64 pitch = round_up(from_width_, kLanes<T>);
    const i64 block = std::min(each, round_up(ceil_div(kBlockBytes / sizeof(T), pitch), unit));
    const int threads = threads_for(0.5 * total * per_row);
    PerThread<Buffer<T>> workspaces(threads);
    parallel_for(ceil_div(total, each), threads, [&](i64 task, int thread) {
      const Range some = piece(task, each, total);
      if (keeps_x_) return along_y(to + some.begin * to_width_, to_width_, from, some);
      if (keeps_y_ && !shuffles_) {
        return along_x(to, from + some.begin * from_width_, from_width_, some);
      }
      T* const mixed = workspaces.get(thread, block * pitch + Shuffles<T>::kReach).get();
      for (i64 r = some.begin; r < some.end; r += block) {
        const Range rows{r, std::min(r + block, some.end)};
        along_y(mixed, pitch, from, rows);
        along_x(to, mixed, pitch, rows);
      }
    });
  }

 private:
  // In both, `rows` count the output's rows through all planes, and `mixed` holds only those.
  void along_y(T* mixed, i64 pitch, const T* from, Range rows) const {
    const i64 height = y_.outputs(), width = from_width_, plane = from_height_ * width;
    from += rows.begin / height * plane;
    for (i64 r = 0, y = rows.begin % height; r < rows.size(); ++r) {
      y_.mix(y, mixed + r * pitch, from, width);
      if (++y == height) y = 0, from += plane;
    }
  }

  void along_x(T* to, const T* mixed, i64 pitch, Range rows) const {
    const i64 inner = inner_, outputs = x_.outputs();
    for (i64 r = 0; r < rows.size();) {
      T* const row = to + (rows.begin + r) * to_width_;
      const T* const from = mixed + r * pitch;
      if (!shuffles_) {
        for (i64 x = 0; x < outputs; ++x) x_.mix(x, row + x * inner, from, inner);
        ++r;
      } else if (r + kStrip <= rows.size()) {
        shuffles_->template apply<kStrip>(row, from, pitch), r += kStrip;
      } else {
        shuffles_->template apply<1>(row, from, pitch), ++r;
      }
    }
  }

  const Taps<T> y_, x_;
  const bool keeps_y_, keeps_x_;
  const i64 inner_, from_height_, from_width_, to_width_;
  std::optional<Shuffles<T>> shuffles_;
};

template <class T>
PO_INLINE T mean(const T* from, i64 size) {
  // A stretch's sum joins the total only when it is complete, which keeps rounding errors small.
  constexpr i64 kStretch = 256 * kLanes<T>;
  Vec<T> total{};
  for (i64 begin = 0; begin < size; begin += kStretch) {
    Vec<T> sums[kStrip] = {};
    for_each_strip<T>(std::min(kStretch, size - begin), [&](i64 i, auto vectors, auto count) {
      constexpr int N = vectors;
      PO_EACH(v) sums[v] += load_strip<N>(from + begin + i, v, count);
    });
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return across_lanes<T>(total, [](Vec<T> a, Vec<T> b) { return a + b; })[0] / size;
}

// Averages whose windows are contiguous and long enough to fill vectors, as whole planes are.
template <class T>
void average_stretches(T* to, const T* from, i64 rows, i64 in, i64 out) {
  std::vector<Span> windows(out);
  for (i64 o = 0; o < out; ++o) windows[o] = adaptive_window(o, in, out);
  const i64 each = ceil_div(kTaskElements, in + 4 * kLanes<T>);
  const int threads = threads_for(rows * (0.5 * in + 10 * out));
  parallel_for(ceil_div(rows, each), threads, [&](i64 task, int) {
    const Range some = piece(task, each, rows);
    for (i64 r = some.begin; r < some.end; ++r) {
      for (i64 o = 0; o < out; ++o) {
        to[r * out + o] = mean(from + r * in + windows[o].begin, windows[o].end - windows[o].begin);
      }
    }
  });
}

template <class T>
void run(const po_call& call) {
  const Params params(call);
  const SpatialMap map(call);
  const Contiguous<T> data(call, 0);
  T* const result = output_data<T>(call, 0);
  if (params.method == Method::kAverage && !map.transposed && map.inner == 1) {
    const i64 rows = map.in[0] * map.in[1];
    if (map.out[0] * map.out[1] * map.out[2] == 1) {
      return average_stretches(result, data.get(), map.planes, rows * map.in[2], 1);
    }
    if (map.rank == 1 && map.in[2] >= map.out[2] * kLanes<T> / 2) {
      return average_stretches(result, data.get(), map.planes, map.in[2], map.out[2]);
    }
  }

  const auto axis = [&](int d) { return params.axis(map.in[d], map.out[d]); };
  const PlanePass<T> planes(axis(1), axis(2), map.inner, map.transposed);
  if (map.in[0] == map.out[0]) return planes.run(result, data.get(), map.planes * map.in[0]);

  // Along z, a whole plane is one row. The order is that with the smaller array between the passes.
  const i64 from_plane = map.from(1) * map.from(2) * map.inner;
  const i64 to_plane = map.to(1) * map.to(2) * map.inner;
  const i64 after_z = checked_product(map.to(0), from_plane);
  const i64 before_z = checked_product(map.from(0), to_plane);
  const bool z_first = after_z < before_z;
  const PlanePass<T> z(axis(0), params.axis(1, 1), z_first ? from_plane : to_plane, map.transposed);
  const Buffer<T> between(checked_product(map.planes, std::min(after_z, before_z)));
  if (z_first) {
    z.run(between.get(), data.get(), map.planes);
    planes.run(result, between.get(), map.planes * map.to(0));
  } else {
    planes.run(between.get(), data.get(), map.planes * map.from(0));
    z.run(result, between.get(), map.planes);
  }
}

void resample(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
}

void describe_taps(const po_call& call) {
  const Contiguous<i64> sizes(call, 0);
  const Axis axis = Params(call).axis(sizes.get()[0], sizes.get()[1]);
  double* const weights = output_data<double>(call, 1);
  std::fill_n(weights, axis.out * axis.most_taps(), 0);
  for (i64 o = 0; o < axis.out; ++o) {
    output_data<i64>(call, 0)[o] = axis.taps(o, weights + o * axis.most_taps()).begin;
  }
}

const CpuKernel kernels[] = {{"resample", resample}, {"resample_taps", describe_taps}};

}  // namespace
}  // namespace po::resample
