// Adaptive max pooling. A vector's lanes are channels. With channels first, a vector's worth of
// planes is transposed into the cache to act as such.
#include "common_src/ops/adaptive_max.h"

#include "cpu_src/operation.h"

namespace po::adaptive_max {
namespace {

constexpr i64 kTaskElements = 1 << 14;
// A larger plane is not transposed, which also keeps its positions within a lane's integer.
constexpr i64 kMostPositions = 1 << 20;

i64 positions(const i64* sizes) { return sizes[0] * sizes[1] * sizes[2]; }

// Every output's box, in row-major order.
std::vector<Box> boxes_of(const SpatialMap& map) {
  const auto window = [&](int d, i64 o) { return adaptive_window(o, map.in[d], map.out[d]); };
  std::vector<Box> boxes;
  for (i64 k = 0; k < map.out[0]; ++k) {
    for (i64 j = 0; j < map.out[1]; ++j) {
      const Span z = window(0, k), y = window(1, j);
      for (i64 i = 0; i < map.out[2]; ++i)
        boxes.push_back({z, y, window(2, i), map.in[1], map.in[2]});
    }
  }
  return boxes;
}

// The maxima of N vectors of channels over a box, and their positions. Meanwhile the same
// places of the plane `ahead` are fetched.
template <int N, class T, class Count>
PO_INLINE void scan(const Box& box, const T* plane, const T* ahead, i64 pitch, Count count,
                    Vec<T>* best, Vec<Int<T>>* found) {
  PO_EACH(v) {
    best[v] = load_strip<N>(plane + box.first() * pitch, v, count);
    found[v] = splat<Int<T>>(box.first());
  }
  box.for_each([&](i64 at) {
    prefetch_strip<N>(ahead + at * pitch);
    PO_EACH(v) {
      const Vec<T> value = load_strip<N>(plane + at * pitch, v, count);
      const auto wins = beats(value, best[v]);
      best[v] = wins ? value : best[v], found[v] = wins ? splat<Int<T>>(at) : found[v];
    }
  });
}

template <class T>
class Pooling {
 public:
  explicit Pooling(const po_call& call)
      : map_(call),
        boxes_(boxes_of(map_)),
        x_(call, 0),
        y_(output_data<T>(call, 0)),
        indices_(output_data<i64>(call, 1)),
        in_(positions(map_.in)),
        out_(boxes_.size()),
        threads_(threads_for(1.0 * map_.planes * map_.inner * (in_ + 4 * out_))) {}

  void run() const {
    if constexpr (std::is_floating_point_v<T>) {
      if (in_ <= kMostPositions && map_.inner > 1) return across_channels();
      if (in_ <= kMostPositions && 4 * map_.planes >= kLanes<T>) return across_planes();
    }
    each_box([&](const Box& box, const T* plane, i64 first) {
      for (i64 c = 0; c < map_.inner; ++c) {
        const i64 found = indices_[first + c] = box.winner(plane + c, map_.inner);
        y_[first + c] = plane[found * map_.inner + c];
      }
    });
  }

 private:
  // Calls body(box, its plane, the offset of its outputs).
  template <class Body>
  void each_box(const Body& body) const {
    const i64 total = map_.planes * out_, inner = map_.inner;
    const i64 each = ceil_div(kTaskElements, inner * ceil_div(in_, out_));
    parallel_for(ceil_div(total, each), threads_, [&](i64 task, int) {
      const Range some = piece(task, each, total);
      for (i64 o = some.begin; o < some.end; ++o) {
        body(boxes_[o % out_], x_.get() + o / out_ * in_ * inner, o * inner);
      }
    });
  }

  void across_channels() const {
    each_box([&](const Box& box, const T* plane, i64 first) {
      for_each_strip<T>(map_.inner, [&](i64 c, auto vectors, auto count) {
        constexpr int N = vectors;
        Vec<T> best[N];
        Vec<Int<T>> found[N];
        scan<N>(box, plane + c, plane + c + 2048 / sizeof(T), map_.inner, count, best, found);
        Int<T> narrow[N * kLanes<T>];
        PO_EACH(v) {
          store_strip<N>(y_ + first + c, v, best[v], count);
          store(narrow + v * kLanes<T>, found[v]);
        }
        std::copy_n(narrow, std::min<i64>(N * kLanes<T>, map_.inner - c), indices_ + first + c);
      });
    });
  }

  void across_planes() const {
    constexpr i64 kWidth = kLanes<T>;
    const i64 each = round_up(ceil_div(kTaskElements, in_), kWidth);
    PerThread<Buffer<T>> workspaces(threads_);
    parallel_for(ceil_div(map_.planes, each), threads_, [&](i64 task, int thread) {
      T* const tile = workspaces.get(thread, in_ * kWidth).get();
      const Range some = piece(task, each, map_.planes);
      for (i64 first = some.begin; first < some.end; first += kWidth) {
        const int count = std::min(kWidth, some.end - first);
        transpose(tile, kWidth, x_.get() + first * in_, in_, count, in_);
        for (i64 o = 0; o < out_; ++o) {
          Vec<T> best;
          Vec<Int<T>> found;
          scan<1>(boxes_[o], tile, x_.get() + (first + kWidth) * in_, kWidth, count, &best, &found);
          for (i64 l = 0, at = first * out_ + o; l < count; ++l, at += out_) {
            y_[at] = best[l], indices_[at] = found[l];
          }
        }
      }
    });
  }

  const SpatialMap map_;
  const std::vector<Box> boxes_;
  const Contiguous<T> x_;
  T* const y_;
  i64* const indices_;
  const i64 in_, out_;
  const int threads_;
};

template <class T>
void route(const po_call& call) {
  const SpatialMap map(call);
  const Contiguous<T> data(call, 0);
  const Contiguous<i64> indices(call, 1);
  T* const result = output_data<T>(call, 0);
  const i64 inner = map.inner, in = positions(map.in) * inner, out = positions(map.out) * inner;
  const i64 each = ceil_div(kTaskElements, in + out);
  const int threads = threads_for(map.planes * (0.5 * in + 2 * out));
  parallel_for(ceil_div(map.planes, each), threads, [&](i64 task, int) {
    const Range some = piece(task, each, map.planes);
    const T* const from = data.get();
    const i64* const found = indices.get();
    // Calls visit(an offset among the maxima, its winner's offset in x).
    const auto each_winner = [&](const auto& visit) {
      for (i64 plane = some.begin; plane < some.end; ++plane) {
        for (i64 o = plane * out, c = 0; o < (plane + 1) * out;
             ++o, c = c + 1 < inner ? c + 1 : 0) {
          visit(o, plane * in + found[o] * inner + c);
        }
      }
    };
    if (!map.transposed) return each_winner([=](i64 o, i64 i) { result[o] = from[i]; });
    std::fill(result + some.begin * in, result + some.end * in, 0);
    each_winner([=](i64 o, i64 i) { result[i] += from[o]; });
  });
}

void run_pooling(const po_call& call) {
  pool::with_compared_type(call.inputs[0], [&](auto zero) { Pooling<decltype(zero)>(call).run(); });
}

void run_routing(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { route<decltype(zero)>(call); });
}

const CpuKernel kernels[] = {{"adaptive_max", run_pooling}, {"adaptive_max_routing", run_routing}};

}  // namespace
}  // namespace po::adaptive_max
