// Maxima and averages over windows, and the average's gradient.
//
// A vector holds one position of several planes, so that every lane has the same window and
// borders need neither masks nor padding. A task copies a tile of those planes into
// [z][y][x][lane] order, visits its windows, and copies the result back. The gradient's task
// owns a tile of the input and visits every window that touches it, so tasks never write to
// the same place. Integers take the same route with one lane.
#include "common/operation.h"
#include "common/simd.h"
#include "pool/problem.h"

namespace po::pool {
namespace {

// A staged tile of the input: in L2, with rows long enough for the prefetcher.
constexpr double kTileBytes = 256 << 10;
// Past this, one window is so large that idle lanes would waste real memory.
constexpr double kMostVectorBytes = 16 << 20;
// Windows in flight at once, to hide the latency of each one's chain of taps.
constexpr int kAbreast = 4;

enum class Pass { kMaximum, kAverage, kAverageGrad };

// Neighbouring outputs on one axis whose windows are clipped alike.
struct Run {
  Range outputs, taps;
  i64 divisor;
};

void find_runs(std::vector<Run>& runs, const WindowAxis& axis, Range outputs, Count count) {
  runs.clear();
  for (i64 o = outputs.begin; o < outputs.end;) {
    const Range taps = axis.taps_within(o, {0, axis.in});
    const Range padded = axis.taps_within(o, {-axis.before, axis.in + axis.after});
    const i64 whole_end = (axis.in + axis.before - axis.span()) / axis.stride + 1;
    const i64 end = taps.size() == axis.kernel ? std::min(whole_end, outputs.end) : o + 1;
    runs.push_back({{o, end},
                    taps,
                    count == Count::kOne ? 1 : (count == Count::kPadded ? padded : taps).size()});
    o = end;
  }
}

template <class T, int Lanes>
struct LaneTypes {
  using Value = Vec<T>;
  using Label = Int<T>;
  using Labels = Vec<Label>;
};

template <class T>
struct LaneTypes<T, 1> {
  using Value = T;
  using Label = i64;
  using Labels = i64;
};

// The windows that are clipped alike, as offsets into the staged tiles.
template <class Label>
struct Windows {
  struct Place {
    i64 input, output;
  };
  std::vector<Place> places;  // Of each window's first tap and its output.
  std::vector<i64> taps;      // From the first.
  std::vector<Label> labels;  // What to record when a tap wins.
};

// The first tap with the greatest value, where NaN is greatest of all.
template <int N, bool kLabelled, bool kMayBeNan, class V, class Labels, class Label>
PO_INLINE void find_maxima(const Windows<Label>& windows, i64 first, const V* x, V* y,
                           Labels* found) {
  const auto* places = &windows.places[first];
  const V* corner[N];
  V best[N];
  Labels label[N];
  PO_UNROLL for (int n = 0; n < N; ++n) {
    corner[n] = x + places[n].input, best[n] = *corner[n], label[n] = Labels{} + windows.labels[0];
  }
  for (size_t t = 1; t < windows.taps.size(); ++t) {
    const Labels tap = Labels{} + windows.labels[t];
    PO_UNROLL for (int n = 0; n < N; ++n) {
      const V value = corner[n][windows.taps[t]];
      if constexpr (kMayBeNan) {
        const auto stays = (value <= best[n]) | (best[n] != best[n]);
        label[n] = stays ? label[n] : tap;
        best[n] = stays ? best[n] : value;
      } else {
        label[n] = value > best[n] ? tap : label[n];
        best[n] = greater_of(value, best[n]);
      }
    }
  }
  PO_UNROLL for (int n = 0; n < N; ++n) {
    y[places[n].output] = best[n];
    if constexpr (kLabelled) found[places[n].output] = label[n];
  }
}

// Pairwise above a few taps, so that a global average keeps its precision.
template <class V>
V sum_taps(const V* x, const i64* taps, i64 count) {
  if (count > 32)
    return sum_taps(x, taps, count / 2) + sum_taps(x, taps + count / 2, count - count / 2);
  V sum = x[taps[0]];
  for (i64 t = 1; t < count; ++t) sum += x[taps[t]];
  return sum;
}

template <class T>
struct Arrays {
  const T* given;
  T* result;
  Positions positions;
};

template <Pass pass, class T, int Lanes>
class Worker {
  using V = typename LaneTypes<T, Lanes>::Value;
  using Label = typename LaneTypes<T, Lanes>::Label;
  using Labels = typename LaneTypes<T, Lanes>::Labels;

 public:
  Worker(const Problem& problem, const Arrays<T>& arrays, i64 most_inputs, i64 most_outputs)
      : problem_(problem),
        arrays_(arrays),
        in_(problem, &WindowAxis::in),
        out_(problem, &WindowAxis::out),
        x_(most_inputs),
        y_(most_outputs),
        labelled_(arrays.positions.taps || arrays.positions.indices),
        labels_(labelled_ ? 2 * most_outputs : 0) {}

  // `own` is a box of outputs, or of inputs for the gradient.
  void run(i64 sample, Range planes, const Box& own) {
    constexpr bool gradient = pass == Pass::kAverageGrad;
    lanes_ = planes.size();
    const i64 in_base = sample * in_.strides[0] + planes.begin * in_.plane;
    out_base_ = sample * out_.strides[0] + planes.begin * out_.plane;
    if (!(own == own_)) plan(own);
    if (gradient) {
      stage(y_.get(), arrays_.given + out_base_, out_, outputs_);
      std::memset(x_.get(), 0, strides_of(inputs_)[0] * sizeof(V));
    } else {
      stage(x_.get(), arrays_.given + in_base, in_, inputs_);
    }
    const bool may_be_nan = pass == Pass::kMaximum && holds_nan();
    size_t index = 0;
    for (const Run& z : runs_[0]) {
      for (const Run& y : runs_[1]) {
        for (const Run& x : runs_[2]) visit({z, y, x}, windows_of({z, y, x}, index++), may_be_nan);
      }
    }
    if (gradient) return unstage(arrays_.result + in_base, in_, own, x_.get(), inputs_);
    unstage(arrays_.result + out_base_, out_, own, y_.get(), own);
    if (arrays_.positions.taps) unstage_taps();
  }

 private:
  static Extent strides_of(const Box& box, i64 width = 1) {
    return dense_strides({1, box[0].size(), box[1].size(), box[2].size()}, width);
  }

  static i64 offset_of(const Box& box, const Extent& strides) {
    return box[0].begin * strides[1] + box[1].begin * strides[2] + box[2].begin * strides[3];
  }

  void plan(const Box& own) {
    own_ = own;
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& axis = problem_.window[d];
      const bool gradient = pass == Pass::kAverageGrad;
      outputs_[d] = gradient ? axis.outputs_of(own[d]) & Range{0, axis.out} : own[d];
      Range& inputs = inputs_[d] = axis.inputs_of(outputs_[d]) & Range{0, axis.in};
      if (gradient)
        inputs = {std::min(inputs.begin, own[d].begin), std::max(inputs.end, own[d].end)};
      // Whole rows copy faster, being contiguous with the next.
      if (own[d].size() == axis.out && !gradient) inputs = {0, axis.in};
      find_runs(runs_[d], axis, outputs_[d], problem_.count);
    }
    listed_ = 0;
  }

  void stage(V* tile, const T* array, const Layout& layout, const Box& box) const {
    const Extent to = strides_of(box, Lanes), &from = layout.strides;
    // Idle lanes would otherwise hold stray denormals or NaNs, which are slow.
    if (lanes_ < Lanes) std::memset(tile, 0, to[0] * sizeof(T));
    copy_strided(reinterpret_cast<T*>(tile), array + offset_of(box, from),
                 {{box[0].size(), to[1], from[1]},
                  {box[1].size(), to[2], from[2]},
                  {box[2].size(), to[3], from[3]},
                  {lanes_, 1, layout.plane}});
  }

  void unstage(T* array, const Layout& layout, const Box& box, const V* tile,
               const Box& staged) const {
    const Extent from = strides_of(staged, Lanes), &to = layout.strides;
    const T* first =
        reinterpret_cast<const T*>(tile) + offset_of(box, from) - offset_of(staged, from);
    copy_strided(array + offset_of(box, to), first,
                 {{box[0].size(), to[1], from[1]},
                  {box[1].size(), to[2], from[2]},
                  {box[2].size(), to[3], from[3]},
                  {lanes_, layout.plane, 1}});
  }

  // Narrows the labels to bytes, in rows along whichever axis the output has contiguous.
  void unstage_taps() const {
    const Extent &to = out_.strides, from = strides_of(outputs_);
    const Label* labels = reinterpret_cast<const Label*>(labels_.get());
    std::uint8_t* taps = arrays_.positions.taps + out_base_ + offset_of(outputs_, to);
    const auto narrow = [](std::uint8_t* __restrict row, const Label* __restrict wide, i64 count) {
      for (i64 i = 0; i < count; ++i) row[i] = wide[i];
    };
    if constexpr (Lanes > 1) {
      if (!problem_.channels_last) {
        // The bits travel as T, which the copy only moves.
        T* turned = reinterpret_cast<T*>(labels_.get() + from[0]);
        transpose(turned, from[0], reinterpret_cast<const T*>(labels), Lanes, from[0], lanes_);
        labels = reinterpret_cast<const Label*>(turned);
      }
    }
    const bool whole_rows = !problem_.channels_last && from[2] == to[2];
    const i64 rows = whole_rows ? 1 : outputs_[1].size(), width = from[1] / rows;
    for (i64 z = 0; z < outputs_[0].size(); ++z) {
      for (i64 y = 0; y < rows; ++y) {
        std::uint8_t* row = taps + z * to[1] + y * to[2];
        const i64 at = z * from[1] + y * from[2];
        if (problem_.channels_last) {
          for (i64 x = 0; x < width; ++x)
            narrow(row + x * to[3], labels + (at + x) * Lanes, lanes_);
        } else {
          for (i64 lane = 0; lane < lanes_; ++lane) {
            narrow(row + lane * out_.plane, labels + lane * from[0] + at, width);
          }
        }
      }
    }
  }

  bool holds_nan() const {
    if constexpr (Lanes == 1) {
      return std::is_floating_point_v<T>;
    } else {
      // A NaN survives a sum; opposite infinities only send the tile the careful way.
      const V* x = x_.get();
      const i64 count = strides_of(inputs_)[0];
      V sums[8] = {};
      i64 i = 0;
      for (; i + 8 <= count; i += 8) {
        PO_UNROLL for (int n = 0; n < 8; ++n) sums[n] += x[i + n];
      }
      for (; i < count; ++i) sums[0] += x[i];
      PO_UNROLL for (int n = 1; n < 8; ++n) sums[0] += sums[n];
      return !all_at_most<T>(sums[0], sums[0]);
    }
  }

  // The lists are kept while the tile's box stays the same, unless there are very many.
  const Windows<Label>& windows_of(const std::array<Run, 3>& runs, size_t index) {
    constexpr size_t kMostKept = 1024;
    if (index < listed_) return windows_[index];
    const Window& w = problem_.window;
    const i64 tap_count = runs[0].taps.size() * runs[1].taps.size() * runs[2].taps.size();
    if (index == listed_ && index < kMostKept && tap_count <= i64{kMostKept}) ++listed_;
    index = std::min(index, listed_);
    if (windows_.size() <= index) windows_.resize(index + 1);
    Windows<Label>& windows = windows_[index];
    const Extent in = strides_of(inputs_), out = strides_of(outputs_);
    windows.places.clear(), windows.taps.clear(), windows.labels.clear();
    for_each_in({runs[0].outputs, runs[1].outputs, runs[2].outputs}, [&](const i64* o) {
      auto& place = windows.places.emplace_back();
      for (int d = 0; d < kSpatialAxes; ++d) {
        const i64 first = w[d].start(o[d]) + runs[d].taps.begin * w[d].dilation;
        place.input += (first - inputs_[d].begin) * in[d + 1];
        place.output += (o[d] - outputs_[d].begin) * out[d + 1];
      }
    });
    for_each_in({runs[0].taps, runs[1].taps, runs[2].taps}, [&](const i64* t) {
      i64 offset = 0;
      for (int d = 0; d < kSpatialAxes; ++d)
        offset += (t[d] - runs[d].taps.begin) * w[d].dilation * in[d + 1];
      const bool numbered = arrays_.positions.taps;
      windows.labels.push_back(numbered ? (t[0] * w[1].kernel + t[1]) * w[2].kernel + t[2]
                                        : windows.taps.size());
      windows.taps.push_back(offset);
    });
    return windows;
  }

  void visit(const std::array<Run, 3>& runs, const Windows<Label>& windows, bool may_be_nan) {
    V *x = x_.get(), *y = y_.get();
    if constexpr (pass == Pass::kMaximum) {
      if (may_be_nan) {
        labelled_ ? maxima<true, true>(windows) : maxima<false, true>(windows);
      } else {
        labelled_ ? maxima<true, false>(windows) : maxima<false, false>(windows);
      }
      if (arrays_.positions.indices) write_indices(runs, windows);
    } else {
      const T divisor = static_cast<double>(runs[0].divisor) * runs[1].divisor * runs[2].divisor;
      for (const auto& place : windows.places) {
        if constexpr (pass == Pass::kAverage) {
          y[place.output] =
              sum_taps(x + place.input, windows.taps.data(), windows.taps.size()) / divisor;
        } else {
          const V share = y[place.output] / divisor;
          for (const i64 tap : windows.taps) x[place.input + tap] += share;
        }
      }
    }
  }

  template <bool kLabelled, bool kMayBeNan>
  void maxima(const Windows<Label>& windows) const {
    const i64 count = windows.places.size();
    i64 i = 0;
    for (; i + kAbreast <= count; i += kAbreast) {
      find_maxima<kAbreast, kLabelled, kMayBeNan>(windows, i, x_.get(), y_.get(), labels_.get());
    }
    for (; i < count; ++i)
      find_maxima<1, kLabelled, kMayBeNan>(windows, i, x_.get(), y_.get(), labels_.get());
  }

  void write_indices(const std::array<Run, 3>& runs, const Windows<Label>& windows) {
    const Window& w = problem_.window;
    const auto index_of = [&](i64 z, i64 y, i64 x) { return (z * w[1].in + y) * w[2].in + x; };
    plane_taps_.clear();
    for_each_in({Range{0, runs[0].taps.size()}, {0, runs[1].taps.size()}, {0, runs[2].taps.size()}},
                [&](const i64* t) {
                  plane_taps_.push_back(
                      index_of(t[0] * w[0].dilation, t[1] * w[1].dilation, t[2] * w[2].dilation));
                });
    const auto* place = windows.places.data();
    for_each_in({runs[0].outputs, runs[1].outputs, runs[2].outputs}, [&](const i64* o) {
      const auto first = [&](int d) {
        return w[d].start(o[d]) + runs[d].taps.begin * w[d].dilation;
      };
      const i64 corner = index_of(first(0), first(1), first(2));
      i64* indices = arrays_.positions.indices + out_base_;
      for (int d = 0; d < kSpatialAxes; ++d) indices += o[d] * out_.strides[d + 1];
      const Label* labels = reinterpret_cast<const Label*>(labels_.get() + place++->output);
      for (i64 lane = 0; lane < lanes_; ++lane)
        indices[lane * out_.plane] = corner + plane_taps_[labels[lane]];
    });
  }

  const Problem& problem_;
  const Arrays<T> arrays_;
  const Layout in_, out_;
  const Buffer<V> x_, y_;
  const bool labelled_;
  const Buffer<Labels> labels_;
  // Of the current tile.
  Box own_{}, inputs_, outputs_;
  i64 lanes_, out_base_;
  std::vector<Run> runs_[kSpatialAxes];
  std::vector<Windows<Label>> windows_;
  size_t listed_ = 0;
  std::vector<i64> plane_taps_;
};

// How the tasks divide the outputs, or for the gradient the inputs.
struct Tiles {
  Tiles(const Window& window, bool gradient, i64 position_bytes)
      : window(window), gradient(gradient) {
    Extent halo{};
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& axis = window[d];
      const i64 overlap = std::max<i64>(axis.span() - axis.stride, 0);
      whole[d + 1] = gradient ? axis.in : axis.out;
      halo[d + 1] = 2 * (gradient ? axis.span() - 1 : overlap / axis.stride);
    }
    tile = choose_tile(whole, halo, [&](const Extent& candidate) {
      return elements(inputs(candidate)) * position_bytes <= kTileBytes;
    });
    // Windows that do not overlap then belong to one tile each.
    for (int d = 1; gradient && d < 4; ++d) {
      tile[d] = std::min(round_up(tile[d], window[d - 1].stride), whole[d]);
    }
  }

  // Upper bounds on what a tile of this size stages.
  Extent outputs(Extent size) const {
    for (int d = 1; gradient && d < 4; ++d) {
      const WindowAxis& axis = window[d - 1];
      size[d] = std::min(ceil_div(size[d] + axis.span() - 1, axis.stride), axis.out);
    }
    return size;
  }
  Extent inputs(Extent size) const {
    for (int d = 1; d < 4; ++d) {
      const WindowAxis& axis = window[d - 1];
      const i64 reach =
          gradient ? size[d] + 2 * (axis.span() - 1) : axis.inputs_of({0, size[d]}).size();
      size[d] = size[d] == whole[d] ? axis.in : std::min(axis.in, reach);
    }
    return size;
  }

  i64 count(int d) const { return ceil_div(whole[d + 1], tile[d + 1]); }
  Box box(i64 index) const {
    Box result;
    for (int d = kSpatialAxes - 1; d >= 0; index /= count(d--)) {
      result[d] = piece(index % count(d), tile[d + 1], whole[d + 1]);
    }
    return result;
  }

  const Window& window;
  bool gradient;
  Extent whole{1}, tile;
};

template <Pass pass, class T, int Lanes>
void run_tiles(const Problem& problem, const Arrays<T>& arrays, const Tiles& tiles) {
  const i64 blocks = ceil_div(problem.planes(), Lanes), stacks = problem.samples() * blocks;
  const i64 tasks = stacks * tiles.count(0) * tiles.count(1) * tiles.count(2);
  const i64 most_inputs = dense_strides(tiles.inputs(tiles.tile), 1)[0];
  const i64 most_outputs = dense_strides(tiles.outputs(tiles.tile), 1)[0];
  const int threads = threads_for(10.0 * tasks * (most_inputs + most_outputs));
  PerThread<Worker<pass, T, Lanes>> workers(threads);
  // Tile by tile, so that a thread's lists of windows serve many planes.
  parallel_for(tasks, threads, [&](i64 task, int thread) {
    workers.get(thread, problem, arrays, most_inputs, most_outputs)
        .run(task % stacks / blocks, piece(task % blocks, Lanes, problem.planes()),
             tiles.box(task / stacks));
  });
}

template <Pass pass, class T>
void run(const Problem& problem, const Arrays<T>& arrays) {
  constexpr bool gradient = pass == Pass::kAverageGrad;
  if constexpr (std::is_floating_point_v<T>) {
    const Tiles tiles(problem.window, gradient, kVectorBytes);
    if (elements(tiles.inputs(tiles.tile)) * kVectorBytes <= kMostVectorBytes) {
      return run_tiles<pass, T, kLanes<T>>(problem, arrays, tiles);
    }
  }
  run_tiles<pass, T, 1>(problem, arrays, Tiles(problem.window, gradient, kCacheLine));
}

}  // namespace

template <class T>
void maximum(const Problem& problem, const T* x, T* y, Positions positions) {
  run<Pass::kMaximum, T>(problem, {x, y, positions});
}

template <class T>
void average(const Problem& problem, const T* x, T* y) {
  run<Pass::kAverage, T>(problem, {x, y, {}});
}

template <class T>
void average_grad(const Problem& problem, const T* dy, T* dx) {
  run<Pass::kAverageGrad, T>(problem, {dy, dx, {}});
}

#define PO_MAXIMUM(T) template void maximum(const Problem&, const T*, T*, Positions);
PO_FOR_EACH_TYPE(PO_MAXIMUM)
template void average(const Problem&, const float*, float*);
template void average(const Problem&, const double*, double*);
template void average_grad(const Problem&, const float*, float*);
template void average_grad(const Problem&, const double*, double*);

}  // namespace po::pool
