// Adaptive max pooling. A vector's lanes are channels. With channels first, a few vectors' worth
// of planes are transposed into the cache to act as such.
#include "common_src/ops/adaptive_max.h"

#include "cpu_src/operation.h"

namespace po::adaptive_max {
namespace {

constexpr i64 kTaskElements = 1 << 14, kTileBytes = 256 << 10;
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

// Each channel's maximum over a box, and its position. `winners` has room for whole vectors.
// Meanwhile the same places of the plane `ahead` are fetched.
template <class T>
PO_INLINE void scan(const Box box, const T* plane, const T* ahead, i64 pitch, i64 channels,
                    T* maxima, Int<T>* winners) {
  for_each_strip<T>(channels, [&](i64 c, auto vectors, auto count) {
    constexpr int N = vectors;
    Vec<T> best[N];
    Vec<Int<T>> found[N];
    PO_EACH(v) {
      best[v] = load_strip<N>(plane + box.first() * pitch + c, v, count);
      found[v] = splat<Int<T>>(box.first());
    }
    box.for_each([&](i64 at) {
      prefetch_strip<N>(ahead + at * pitch + c);
      PO_EACH(v) {
        const Vec<T> value = load_strip<N>(plane + at * pitch + c, v, count);
        const auto wins = beats(value, best[v]);
        best[v] = wins ? value : best[v], found[v] = wins ? splat<Int<T>>(at) : found[v];
      }
    });
    PO_EACH(v) {
      store_strip<N>(maxima + c, v, best[v], count);
      store(winners + c + v * kLanes<T>, found[v]);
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
      constexpr i64 kChannels = 1024;
      Int<T> winners[kChannels];
      for (i64 c = 0; c < map_.inner; c += kChannels) {
        const i64 count = std::min(kChannels, map_.inner - c);
        const T* const ahead = plane + c + 2048 / sizeof(T);
        scan(box, plane + c, ahead, map_.inner, count, y_ + first + c, winners);
        std::copy_n(winners, count, indices_ + first + c);
      }
    });
  }

  void across_planes() const {
    // Several vectors hide a comparison's latency, if they leave the tile in the cache.
    const i64 vectors = std::clamp<i64>(kTileBytes / (in_ * kVectorBytes), 1, kStrip);
    const i64 width = vectors * kLanes<T>, each = round_up(ceil_div(kTaskElements, in_), width);
    PerThread<Buffer<T>> workspaces(threads_);
    parallel_for(ceil_div(map_.planes, each), threads_, [&](i64 task, int thread) {
      T* const tile = workspaces.get(thread, (in_ + 2 * out_) * width).get();
      T *const maxima = tile + in_ * width, *const winners = maxima + out_ * width;
      const auto integers = [](T* bits) { return reinterpret_cast<Int<T>*>(bits); };
      const Range some = piece(task, each, map_.planes);
      for (i64 first = some.begin; first < some.end; first += width) {
        const i64 count = std::min(width, some.end - first);
        const T* const planes = x_.get() + first * in_;
        transpose(tile, width, planes, in_, count, in_);
        for (i64 o = 0; o < out_; ++o) {
          scan(boxes_[o], tile, planes + width * in_, width, count, maxima + o * width,
               integers(winners + o * width));
        }
        // Only floats can be transposed, so the winners pass through y as such.
        T* const y = y_ + first * out_;
        const auto to_y = [&](const T* from) {
          out_ == 1 ? void(std::copy_n(from, count, y))
                    : transpose(y, out_, from, width, out_, count);
        };
        to_y(winners);
        std::copy_n(integers(y), count * out_, indices_ + first * out_);
        to_y(maxima);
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
    const auto each_winner = [=](const auto& visit) {
      for (i64 plane = some.begin; plane < some.end; ++plane) {
        const i64 first = plane * out, origin = plane * in;
        if (inner == 1) {
          for (i64 o = first; o < first + out; ++o) visit(o, origin + found[o]);
          continue;
        }
        for (i64 o = first; o < first + out; o += inner) {
          for (i64 c = 0; c < inner; ++c) visit(o + c, origin + found[o + c] * inner + c);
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
