// Max and average pooling, and their gradients.
//
// A vector holds one position of several channels, so that every lane has the same window
// and borders need neither masks nor padding. A task copies a tile of those channels into
// [z][y][x][lane] order, visits its windows, and copies the result back. A gradient's task
// owns a tile of the input and visits every window that touches it, so tasks never write to
// the same place. The maximum's gradient finds the maxima again, which costs less than
// storing them. Integers take the same route with one lane.
#include <numeric>

#include "common/operation.h"
#include "common/simd.h"
#include "common/tiling.h"
#include "common/window.h"

namespace po {
namespace {

// A staged tile of the input; a task holds up to three.
constexpr double kTileBytes = 64 << 10;
// Past this, one window is so large that idle lanes would waste real memory.
constexpr double kMostVectorBytes = 16 << 20;

enum class Pass { kMax, kMaxGrad, kMaxSelect, kAverage, kAverageGrad };

constexpr bool is_gradient(Pass pass) {
  return pass == Pass::kMaxGrad || pass == Pass::kAverageGrad;
}

// Dilated taps can step right over a short input.
void require_real_elements(const WindowAxis& axis, int d) {
  if (!known(axis.in) || axis.dilation <= axis.in) return;
  const i64 period = axis.dilation / std::gcd(axis.dilation, axis.stride);
  for (i64 o = 0; o < std::min(axis.out, period) && axis.start(o) < 0; ++o) {
    require(axis.taps_within(o, {0, axis.in}).size() > 0,
            "every window must hold an element of x, but with dilation ", axis.dilation, " window ",
            o, " on spatial axis ", d, " (size ", axis.in, ") holds only padding");
  }
}

struct Pooling {
  Pooling(const WindowOptions& options, const Shape& x)
      : window(options.slide(x, Shape(options.extra + 2, options.rank), options.extra[0])),
        count_padding(options.extra[1]),
        channels_last(options.channels_last),
        x_shape(x),
        y_shape(options.data_shape(x[0], x[options.channel_axis()], window, &WindowAxis::out)),
        batch(x[0]),
        channels(x[options.channel_axis()]) {}

  Window window;
  bool count_padding, channels_last;
  Shape x_shape, y_shape;
  i64 batch, channels;
};

// The inputs are x; x and dy; x and an array like x; x; and dy and x's shape.
template <Pass pass>
Pooling validate(const po_call& call) {
  const WindowOptions options(call);
  const po_tensor& first = call.inputs[0];
  require_type(first, "x", first.dtype, options.rank + 2);
  Shape x = pass == Pass::kAverageGrad ? shape_of_gradient(call.inputs[1], first) : Shape(first);
  if (pass == Pass::kMaxSelect) {
    require_type(call.inputs[1], "the tangent", first.dtype, first.ndim);
    x = require_shape(call.inputs[1], "the tangent", x);
  }
  const Pooling pooling(options, x);
  for (int d = 0; d < options.rank; ++d) {
    require_real_elements(pooling.window[kSpatialAxes - options.rank + d], d);
  }
  if (is_gradient(pass)) {
    const po_tensor& dy = call.inputs[pass == Pass::kMaxGrad];
    require_type(dy, "the output's gradient", first.dtype, first.ndim);
    require_shape(dy, "the output's gradient", pooling.y_shape);
  }
  return pooling;
}

template <Pass pass>
void infer(const po_call& call) {
  const Pooling pooling = validate<pass>(call);
  set_output(call, 0, call.inputs[0].dtype, is_gradient(pass) ? pooling.x_shape : pooling.y_shape);
  if (call.n_outputs > 1) set_output(call, 1, kDtype<i64>, pooling.y_shape);
}

using Box = std::array<Range, kSpatialAxes>;

// Strides of the input or the output. Channels first, batch and channels are one axis.
struct Layout {
  Layout(const Pooling& pooling, i64 WindowAxis::* size) {
    const Window& w = pooling.window;
    const Extent extent{1, w[0].*size, w[1].*size, w[2].*size};
    strides = dense_strides(extent, pooling.channels_last ? pooling.channels : 1);
    lane = pooling.channels_last ? 1 : strides[0];
  }
  i64 offset(const Box& box) const {
    return box[0].begin * strides[1] + box[1].begin * strides[2] + box[2].begin * strides[3];
  }

  Extent strides;
  i64 lane;
};

// Neighbouring outputs on one axis whose windows are clipped alike.
struct Run {
  Range outputs, taps;
  i64 divisor;
};

void find_runs(std::vector<Run>& runs, const WindowAxis& axis, Range outputs, bool count_padding) {
  runs.clear();
  for (i64 o = outputs.begin; o < outputs.end;) {
    const Range taps = axis.taps_within(o, {0, axis.in});
    const Range padded = axis.taps_within(o, {-axis.before, axis.in + axis.after});
    const i64 whole_end = (axis.in + axis.before - axis.span()) / axis.stride + 1;
    const i64 end = taps.size() == axis.kernel ? std::min(whole_end, outputs.end) : o + 1;
    runs.push_back({{o, end}, taps, (count_padding ? padded : taps).size()});
    o = end;
  }
}

template <class T, int Lanes>
struct LaneTypes {
  using Value = Vec<T>;
  using Tap = Vec<Int<T>>;
};

template <class T>
struct LaneTypes<T, 1> {
  using Value = T;
  using Tap = i64;
};

// A row of windows with the same taps, in staged tiles.
struct WindowRow {
  i64 input, input_step, output, count;  // Offsets of the first tap and the first output.
  const i64* taps;
  i64 tap_count;
  double divisor;
};

// The first tap with the greatest value, where NaN is greatest of all.
template <class Tap, class V>
PO_INLINE Tap find_maximum(const V* x, const i64* taps, i64 tap_count, V& best) {
  best = x[0];
  Tap where{}, tap{};
  for (i64 t = 1; t < tap_count; ++t) {
    tap += 1;
    const V value = x[taps[t]];
    const auto stays = (value <= best) | (best != best);
    where = stays ? where : tap;
    best = stays ? best : value;
  }
  return where;
}

template <class T>
struct Arrays {
  const T *x, *other;  // `other` is dy, or the array that kMaxSelect picks from.
  T* result;
  i64* indices;
};

template <Pass pass, class T, int Lanes>
class Worker {
  using V = typename LaneTypes<T, Lanes>::Value;
  using Tap = typename LaneTypes<T, Lanes>::Tap;

 public:
  Worker(const Pooling& pooling, const Arrays<T>& arrays, i64 most_inputs, i64 most_outputs)
      : pooling_(pooling),
        arrays_(arrays),
        in_(pooling, &WindowAxis::in),
        out_(pooling, &WindowAxis::out),
        memory_(2 * most_inputs + most_outputs),
        x_(memory_.get()),
        like_x_(x_ + most_inputs),
        y_(like_x_ + most_inputs) {}

  // `own` is a box of outputs, or of inputs for a gradient.
  void run(i64 sample, Range lanes, const Box& own) {
    lanes_ = lanes.size();
    in_base_ = sample * in_.strides[0] + lanes.begin * in_.lane;
    out_base_ = sample * out_.strides[0] + lanes.begin * out_.lane;
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& axis = pooling_.window[d];
      outputs_[d] = is_gradient(pass) ? axis.outputs_of(own[d]) & Range{0, axis.out} : own[d];
      inputs_[d] = axis.inputs_of(outputs_[d]) & Range{0, axis.in};
      if (is_gradient(pass)) {
        inputs_[d] = {std::min(inputs_[d].begin, own[d].begin),
                      std::max(inputs_[d].end, own[d].end)};
      }
      find_runs(runs_[d], axis, outputs_[d], pooling_.count_padding);
    }
    if (pass != Pass::kAverageGrad) stage(x_, arrays_.x + in_base_, in_, inputs_);
    if (pass == Pass::kMaxSelect) stage(like_x_, arrays_.other + in_base_, in_, inputs_);
    if (is_gradient(pass)) {
      stage(y_, arrays_.other + out_base_, out_, outputs_);
      std::memset(like_x_, 0, strides_of(inputs_)[0] * sizeof(V));
    }
    for (const Run& z : runs_[0]) {
      for (const Run& y : runs_[1]) {
        for (const Run& x : runs_[2]) visit_windows({z, y, x});
      }
    }
    if (is_gradient(pass)) {
      unstage(arrays_.result + in_base_, in_, own, like_x_, inputs_);
    } else {
      unstage(arrays_.result + out_base_, out_, own, y_, own);
    }
  }

 private:
  static Extent strides_of(const Box& box, i64 width = 1) {
    return dense_strides({1, box[0].size(), box[1].size(), box[2].size()}, width);
  }

  void stage(V* tile, const T* array, const Layout& layout, const Box& box) const {
    const Extent to = strides_of(box, Lanes), &from = layout.strides;
    // Idle lanes would otherwise hold stray denormals, which are slow.
    if (lanes_ < Lanes && pass != Pass::kMax) std::memset(tile, 0, to[0] * sizeof(T));
    copy_strided(reinterpret_cast<T*>(tile), array + layout.offset(box),
                 {{box[0].size(), to[1], from[1]},
                  {box[1].size(), to[2], from[2]},
                  {box[2].size(), to[3], from[3]},
                  {lanes_, 1, layout.lane}});
  }

  void unstage(T* array, const Layout& layout, const Box& box, const V* tile,
               const Box& staged) const {
    const Extent from = strides_of(staged, Lanes), &to = layout.strides;
    const T* first = reinterpret_cast<const T*>(tile);
    for (int d = 0; d < kSpatialAxes; ++d) first += (box[d].begin - staged[d].begin) * from[d + 1];
    copy_strided(array + layout.offset(box), first,
                 {{box[0].size(), to[1], from[1]},
                  {box[1].size(), to[2], from[2]},
                  {box[2].size(), to[3], from[3]},
                  {lanes_, layout.lane, 1}});
  }

  // The offsets of a window's real taps from the first of them.
  void list_taps(std::vector<i64>& offsets, const std::array<Run, 3>& runs,
                 const Extent& strides) const {
    const Window& w = pooling_.window;
    offsets.resize(runs[0].taps.size() * runs[1].taps.size() * runs[2].taps.size());
    i64* offset = offsets.data();
    for (i64 z = 0; z < runs[0].taps.size(); ++z) {
      for (i64 y = 0; y < runs[1].taps.size(); ++y) {
        const i64 row = z * w[0].dilation * strides[1] + y * w[1].dilation * strides[2];
        for (i64 x = 0; x < runs[2].taps.size(); ++x) *offset++ = row + x * w[2].dilation;
      }
    }
  }

  void visit_windows(const std::array<Run, 3>& runs) {
    const Window& w = pooling_.window;
    const Extent in = strides_of(inputs_), out = strides_of(outputs_);
    const Extent plane = dense_strides({1, w[0].in, w[1].in, w[2].in}, 1);
    list_taps(taps_, runs, in);
    if (arrays_.indices) list_taps(plane_taps_, runs, plane);
    WindowRow row{0,
                  w[2].stride,
                  0,
                  runs[2].outputs.size(),
                  taps_.data(),
                  static_cast<i64>(taps_.size()),
                  static_cast<double>(runs[0].divisor) * runs[1].divisor * runs[2].divisor};
    i64 o[] = {0, 0, runs[2].outputs.begin};
    for (o[0] = runs[0].outputs.begin; o[0] < runs[0].outputs.end; ++o[0]) {
      for (o[1] = runs[1].outputs.begin; o[1] < runs[1].outputs.end; ++o[1]) {
        i64 first_index = 0, index_offset = out_base_;
        row.input = row.output = 0;
        for (int d = 0; d < kSpatialAxes; ++d) {
          const i64 first = w[d].start(o[d]) + runs[d].taps.begin * w[d].dilation;
          row.input += (first - inputs_[d].begin) * in[d + 1];
          row.output += (o[d] - outputs_[d].begin) * out[d + 1];
          first_index += first * plane[d + 1];
          index_offset += o[d] * out_.strides[d + 1];
        }
        if (pass == Pass::kMax && arrays_.indices) {
          maxima_with_indices(row, first_index, arrays_.indices + index_offset);
        } else {
          visit_row(row, x_ + row.input, like_x_ + row.input, y_ + row.output);
        }
      }
    }
  }

  static void visit_row(const WindowRow row, const V* x, V* like_x, V* y) {
    const i64* __restrict taps = row.taps;
    const T divisor = pass == Pass::kAverage || pass == Pass::kAverageGrad ? row.divisor : 1;
    for (i64 o = 0; o < row.count; ++o, x += row.input_step, like_x += row.input_step) {
      if constexpr (pass == Pass::kAverage) {
        y[o] = sum_taps(x, taps, row.tap_count) / divisor;
      } else if constexpr (pass == Pass::kAverageGrad) {
        const V share = y[o] / divisor;
        for (i64 t = 0; t < row.tap_count; ++t) like_x[taps[t]] += share;
      } else {
        V best;
        const Tap where = find_maximum<Tap>(x, taps, row.tap_count, best);
        if constexpr (pass != Pass::kMax) {
          const V upstream = pass == Pass::kMaxGrad ? y[o] : V{};
          Tap tap{};
          for (i64 t = 0; t < row.tap_count; ++t, tap += 1) {
            V& element = like_x[taps[t]];
            if (pass == Pass::kMaxGrad) element = where == tap ? element + upstream : element;
            if (pass == Pass::kMaxSelect) best = where == tap ? element : best;
          }
        }
        if constexpr (pass != Pass::kMaxGrad) y[o] = best;
      }
    }
  }

  // Pairwise above a few taps, so that a global average keeps its precision.
  static V sum_halves(const V* x, const i64* taps, i64 count) {
    return sum_taps(x, taps, count / 2) + sum_taps(x, taps + count / 2, count - count / 2);
  }

  static PO_INLINE V sum_taps(const V* x, const i64* taps, i64 count) {
    if (count > 32) return sum_halves(x, taps, count);
    V sum = x[taps[0]];
    for (i64 t = 1; t < count; ++t) sum += x[taps[t]];
    return sum;
  }

  void maxima_with_indices(const WindowRow row, i64 first_index, i64* indices) const {
    for (i64 o = 0; o < row.count; ++o) {
      const Tap where = find_maximum<Tap>(x_ + row.input + o * row.input_step, row.taps,
                                          row.tap_count, y_[row.output + o]);
      for (i64 lane = 0; lane < lanes_; ++lane) {
        i64 tap;
        if constexpr (Lanes == 1) {
          tap = where;
        } else {
          tap = where[lane];
        }
        indices[o * out_.strides[3] + lane * out_.lane] =
            first_index + o * row.input_step + plane_taps_[tap];
      }
    }
  }

  const Pooling& pooling_;
  const Arrays<T> arrays_;
  const Layout in_, out_;
  const Buffer<V> memory_;
  V *const x_, *const like_x_, *const y_;
  // Of the current tile.
  Box inputs_, outputs_;
  i64 lanes_, in_base_, out_base_;
  std::vector<Run> runs_[kSpatialAxes];
  std::vector<i64> taps_, plane_taps_;
};

// How the tasks divide the outputs, or for a gradient the inputs.
struct Tiles {
  Tiles(const Window& window, bool gradient, i64 position_bytes)
      : window(window), gradient(gradient) {
    Extent halo{};
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& axis = window[d];
      const i64 overlap = std::max<i64>(axis.span() - axis.stride, 0);
      whole[d + 1] = gradient ? axis.in : axis.out;
      halo[d + 1] = 4 * (gradient ? axis.span() - 1 : overlap / axis.stride);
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
      size[d] = std::min(axis.in, gradient ? size[d] + 2 * (axis.span() - 1)
                                           : axis.inputs_of({0, size[d]}).size());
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
void run_tiles(const Pooling& pooling, const Arrays<T>& arrays, const Tiles& tiles) {
  const i64 samples = pooling.channels_last ? pooling.batch : 1;
  const i64 planes = pooling.batch * pooling.channels / samples;
  const i64 blocks = ceil_div(planes, Lanes);
  const i64 boxes = tiles.count(0) * tiles.count(1) * tiles.count(2);
  const i64 most_inputs = dense_strides(tiles.inputs(tiles.tile), 1)[0];
  const i64 most_outputs = dense_strides(tiles.outputs(tiles.tile), 1)[0];
  const i64 tasks = samples * blocks * boxes;
  const int threads = threads_for(10.0 * tasks * (most_inputs + most_outputs));
  PerThread<Worker<pass, T, Lanes>> workers(threads);
  parallel_for(tasks, threads, [&](i64 task, int thread) {
    // In memory order, so that the prefetcher can follow.
    const bool last = pooling.channels_last;
    const i64 block = last ? task % blocks : task / boxes,
              rest = last ? task / blocks : task % boxes;
    workers.get(thread, pooling, arrays, most_inputs, most_outputs)
        .run(rest / boxes, piece(block, Lanes, planes), tiles.box(rest % boxes));
  });
}

template <Pass pass, class T>
void run_typed(const po_call& call) {
  const Pooling pooling = validate<pass>(call);
  const Contiguous<T> first(call.inputs[0]);
  const Contiguous<T> second(call, pass == Pass::kAverageGrad ? call.n_inputs : 1);
  const Arrays<T> arrays{first.get(), pass == Pass::kAverageGrad ? first.get() : second.get(),
                         output_data<T>(call, 0),
                         call.n_outputs > 1 ? output_data<i64>(call, 1) : nullptr};
  if constexpr (std::is_floating_point_v<T>) {
    const Tiles tiles(pooling.window, is_gradient(pass), kVectorBytes);
    if (elements(tiles.inputs(tiles.tile)) * kVectorBytes <= kMostVectorBytes) {
      return run_tiles<pass, T, kLanes<T>>(pooling, arrays, tiles);
    }
  }
  run_tiles<pass, T, 1>(pooling, arrays, Tiles(pooling.window, is_gradient(pass), sizeof(T)));
}

template <class... Types>
bool run_integer_maximum(const po_call& call) {
  const i64 given = call.inputs[0].dtype;
  const i64 dtype = given / 256 == 'b' ? kDtype<std::uint8_t> : given;
  return ((dtype == kDtype<Types> && (run_typed<Pass::kMax, Types>(call), true)) || ...);
}

template <Pass pass>
void run(const po_call& call) {
  using namespace std;
  if (pass == Pass::kMax &&
      run_integer_maximum<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>(
          call)) {
    return;
  }
  with_float_type(call.inputs[0], [&](auto zero) { run_typed<pass, decltype(zero)>(call); });
}

const Registration kernels[] = {
    {"max_pool", infer<Pass::kMax>, run<Pass::kMax>},
    {"max_pool_grad", infer<Pass::kMaxGrad>, run<Pass::kMaxGrad>},
    {"max_pool_select", infer<Pass::kMaxSelect>, run<Pass::kMaxSelect>},
    {"avg_pool", infer<Pass::kAverage>, run<Pass::kAverage>},
    {"avg_pool_grad", infer<Pass::kAverageGrad>, run<Pass::kAverageGrad>},
};

}  // namespace
}  // namespace po
