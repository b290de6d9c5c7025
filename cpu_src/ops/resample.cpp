// Resizing, adaptive averaging and their gradients, which differ only in their tables of taps.
//
// A few rows at a time are mixed along y into the cache, and from there along x into the output.
// Small planes are done in one step, each as one row. A third axis gets a pass of its own.
#include <optional>

#include "cpu_src/ops/resample/recent.h"
#include "cpu_src/ops/resample/shuffles.h"

namespace po::resample {
namespace {

constexpr i64 kBlockBytes = 16 << 10;
// What a row costs by itself, in terms of a shuffle; and the most terms that stay near the cache.
constexpr i64 kTermsPerRow = 5, kMostPlaneTerms = 512;

// (planes, y, x, inner), along y and x.
template <class T>
class PlanePass {
 public:
  PlanePass(const Axis& y, const Axis& x, i64 inner, bool transposed)
      : y_(Taps<T>::along(y, transposed)),
        x_(Taps<T>::along(x, transposed)),
        keeps_y_(y.in == y.out),
        keeps_x_(x.in == x.out),
        inner_(inner),
        from_width_(x_.sources() * inner),
        to_width_(x_.outputs() * inner) {
    if (keeps_x_ || 2 * inner > kLanes<T>) return;
    shuffles_.emplace(x_, inner);
    if (keeps_y_ || 1.0 * y_.size() * x_.size() * inner > kMostPlaneTerms * kLanes<T>) return;
    whole_planes_.emplace(Taps<T>::joined(y_, x_), inner);
    const i64 mixing = y_.size() * ceil_div(from_width_, kLanes<T>) / 2;
    const i64 by_rows = mixing + y_.outputs() * (shuffles_->terms() + kTermsPerRow);
    if (whole_planes_->terms() > by_rows) whole_planes_.reset();
  }

  i64 bytes() const {
    const auto of = [](const auto& table) { return table ? table->bytes() : 0; };
    return y_.bytes() + x_.bytes() + of(shuffles_) + of(whole_planes_);
  }

  void run(T* to, const T* from, i64 planes) const {
    const i64 total = planes * y_.outputs();
    if (whole_planes_) return whole_planes_->run(to, from, planes);
    if (shuffles_ && keeps_y_) return shuffles_->run(to, from, total);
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
      if (keeps_y_) return along_x(to, from + some.begin * from_width_, from_width_, some);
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
    const i64 height = y_.outputs();
    for (i64 plane = rows.begin / height; plane * height < rows.end; ++plane) {
      const Range own =
          Range{rows.begin - plane * height, rows.end - plane * height} & Range{0, height};
      y_.mix(own, mixed, pitch, from + plane * y_.sources() * from_width_, from_width_);
      mixed += own.size() * pitch;
    }
  }

  void along_x(T* to, const T* mixed, i64 pitch, Range rows) const {
    if (shuffles_) return shuffles_->apply(to + rows.begin * to_width_, mixed, pitch, rows.size());
    for (i64 r = rows.begin; r < rows.end; ++r, mixed += pitch) {
      x_.mix({0, x_.outputs()}, to + r * to_width_, inner_, mixed, inner_);
    }
  }

  Taps<T> y_, x_;
  bool keeps_y_, keeps_x_;
  i64 inner_, from_width_, to_width_;
  std::optional<Shuffles<T>> shuffles_, whole_planes_;
};

template <class T>
std::shared_ptr<const PlanePass<T>> plane_pass(const Axis& y, const Axis& x, i64 inner,
                                               bool transposed) {
  const std::array<i64, 10> key{i64(y.method), y.in,  y.out,           i64(x.method), x.in,
                                x.out,         inner, y.align_corners, y.antialias,   transposed};
  return recent(key, [&] { return PlanePass<T>(y, x, inner, transposed); });
}

// Its lanes add up to the sum of the elements.
template <class T>
PO_INLINE Vec<T> partial_sums(const T* from, i64 size) {
  if (size <= kLanes<T>) return load(from, int(size));
  // A stretch's sum joins the total only when it is complete, which keeps rounding errors small.
  constexpr i64 kStretch = 64 * kLanes<T>;
  Vec<T> total{};
  for (i64 begin = 0; begin < size; begin += kStretch) {
    Vec<T> part{};
    for_each_vector<T>(std::min(kStretch, size - begin), [&](i64 i, auto count) {
      __builtin_prefetch(from + begin + i + kAhead<T>);
      part += load(from + begin + i, count);
    });
    total += part;
  }
  return total;
}

// Averages whose windows are contiguous, as whole planes are. A vector's worth of windows shares
// the work of adding across lanes.
template <class T>
void average_stretches(T* to, const T* from, i64 rows, i64 in, i64 out) {
  std::vector<Span> windows(out);
  for (i64 o = 0; o < out; ++o) windows[o] = adaptive_window(o, in, out);
  const i64 total = rows * out, work = in / out + kLanes<T>, each = ceil_div(kTaskElements, work);
  parallel_for(ceil_div(total, each), threads_for(0.5 * total * work), [&](i64 task, int) {
    const Range some = piece(task, each, total);
    const T* row = from + some.begin / out * in;
    for (i64 first = some.begin, o = first % out; first < some.end; first += kLanes<T>) {
      const int count = std::min<i64>(kLanes<T>, some.end - first);
      Vec<T> sums[kLanes<T>];
      T sizes[kLanes<T>];
      for (int l = 0; l < count; ++l) {
        const i64 size = windows[o].end - windows[o].begin;
        sums[l] = partial_sums(row + windows[o].begin, size), sizes[l] = size;
        if (++o == out) o = 0, row += in;
      }
      for (int l = count; l < kLanes<T>; ++l) sums[l] = Vec<T>{}, sizes[l] = 1;
      transpose_square<T>(sums);
      PO_UNROLL for (int l = 1; l < kLanes<T>; ++l) sums[0] += sums[l];
      store(to + first, sums[0] / load(sizes), count);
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
  const auto planes = plane_pass<T>(axis(1), axis(2), map.inner, map.transposed);
  if (map.in[0] == map.out[0]) return planes->run(result, data.get(), map.planes * map.in[0]);

  // Along z, a whole plane is one row. The order is that with the smaller array between the passes.
  const i64 from_plane = map.from(1) * map.from(2) * map.inner;
  const i64 to_plane = map.to(1) * map.to(2) * map.inner;
  const i64 after_z = checked_product(map.to(0), from_plane);
  const i64 before_z = checked_product(map.from(0), to_plane);
  const bool z_first = after_z < before_z;
  const auto z =
      plane_pass<T>(axis(0), params.axis(1, 1), z_first ? from_plane : to_plane, map.transposed);
  const Buffer<T> between(checked_product(map.planes, std::min(after_z, before_z)));
  if (z_first) {
    z->run(between.get(), data.get(), map.planes);
    planes->run(result, between.get(), map.planes * map.to(0));
  } else {
    planes->run(between.get(), data.get(), map.planes * map.from(0));
    z->run(result, between.get(), map.planes);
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
