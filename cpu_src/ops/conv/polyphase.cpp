// Turns a stride into channels. Under a stride s, the inputs i = p (mod s) meet only the taps of
// their own phase p. With each phase as a channel, the convolution has stride 1 and a filter s
// times shorter, which the other algorithms suit. The data is rearranged a few samples at a time.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/ops/conv/remembered.h"
#include "cpu_src/runtime/processor.h"

namespace po::conv {
namespace {

// Of rearranged samples, in L2 caches.
constexpr i64 kCachesPerChunk = 8;

i64 phases_of(const WindowAxis& axis) { return std::min(axis.stride, axis.kernel); }

// Calls body(the phase's number, its place on each axis).
template <class Body>
void for_each_phase(const Window& window, const Body& body) {
  for (i64 z = 0, phase = 0; z < phases_of(window[0]); ++z) {
    for (i64 y = 0; y < phases_of(window[1]); ++y) {
      for (i64 x = 0; x < phases_of(window[2]); ++x) body(phase++, std::array{z, y, x});
    }
  }
}

template <class T>
class Phases {
 public:
  explicit Phases(const Problem& problem)
      : outer_(problem),
        inner_(by_phases(problem, sizeof(T))),
        x_(outer_, outer_.window, &WindowAxis::in, outer_.in_channels),
        y_(outer_, outer_.window, &WindowAxis::out, outer_.out_channels),
        phased_(inner_, inner_.window, &WindowAxis::in, inner_.in_channels),
        weight_size_(inner_.groups * inner_.in_channels * inner_.out_channels *
                     volume(inner_.window, &WindowAxis::kernel)),
        data_(inner_.batch * phased_.strides[0]) {}

  void forward(const T* x, const T* w, const T* bias, T* y) {
    const Prepared<T> weights = by_phase(w);
    clear_padding();
    for_each_chunk(
        Direction::kForward, [&](const Problem& part, const Algorithm<T>& algorithm, i64 first) {
          move_data<true>(x + first * x_.strides[0], part.batch);
          algorithm.forward(part, data_.get(), weights.get(), bias, y + first * y_.strides[0]);
        });
  }

  void backward_input(const T* dy, const T* w, const T* bias, T* dx) {
    const Prepared<T> weights = by_phase(w);
    const i64 channels = outer_.in_channels;
    std::vector<T> biases(bias ? inner_.groups * inner_.in_channels : 0);
    for (size_t i = 0; i < biases.size(); ++i)
      biases[i] = bias[i / inner_.in_channels * channels + i % channels];
    const bool has_gaps =
        std::any_of(outer_.window.begin(), outer_.window.end(), [](const WindowAxis& a) {
          return a.stride > a.kernel || a.inputs_of({0, a.out}).end < a.in;
        });
    for_each_chunk(Direction::kInput,
                   [&](const Problem& part, const Algorithm<T>& algorithm, i64 first) {
                     T* const samples = dx + first * x_.strides[0];
                     algorithm.backward_input(part, dy + first * y_.strides[0], weights.get(),
                                              bias ? biases.data() : nullptr, data_.get());
                     if (has_gaps) fill(samples, part.batch, bias);
                     move_data<false>(samples, part.batch);
                   });
  }

  void backward_weight(const T* x, const T* dy, T* dw) {
    const Buffer<T> sums(weight_size_), more(inner_.batch < outer_.batch ? weight_size_ : 0);
    clear_padding();
    for_each_chunk(Direction::kWeight,
                   [&](const Problem& part, const Algorithm<T>& algorithm, i64 first) {
                     move_data<true>(x + first * x_.strides[0], part.batch);
                     algorithm.backward_weight(part, data_.get(), dy + first * y_.strides[0],
                                               (first ? more : sums).get());
                     for (i64 i = 0; first && i < weight_size_; ++i) sums.get()[i] += more.get()[i];
                   });
    move_weights<false>(sums.get(), dw);
  }

 private:
  template <class Body>
  void for_each_chunk(Direction direction, const Body& body) const {
    Problem part = inner_;
    for (i64 first = 0; first < outer_.batch; first += part.batch) {
      part.batch = std::min(part.batch, outer_.batch - first);
      body(part, choose<T>(part, direction).algorithm, first);
    }
  }

  static void clear(T* data, i64 size) {
    map_vectors<T>(size, 0.3, [=](i64 i, auto count) { store(data + i, Vec<T>{}, count); });
  }

  // Once, as no chunk writes there.
  void clear_padding() {
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& a = outer_.window[d];
      const i64 end = (inner_.window[d].in - 1) * a.stride + phases_of(a) - a.before;
      if (a.before > 0 || end > std::min(a.in, a.inputs_of({0, a.out}).end)) {
        return clear(data_.get(), inner_.batch * phased_.strides[0]);
      }
    }
  }

  void fill(T* samples, i64 count, const T* bias) const {
    if (!bias) return clear(samples, count * x_.strides[0]);
    const i64 channels = outer_.groups * outer_.in_channels, places = x_.strides[0] / channels;
    parallel_for(count, threads_for(1.0 * count * x_.strides[0]), [&](i64 n, int) {
      copy_strided(samples + n * x_.strides[0], bias,
                   {{channels, x_.channel, 1}, {places, x_.strides[3], 0}});
    });
  }

  // Channel c of phase p becomes channel p * channels + c of its group.
  template <bool kToPhases, class Array>
  void move_data(Array* samples, i64 count) const {
    const i64 channels = outer_.in_channels;
    const Extent whole{count * outer_.groups, outer_.channels_last ? 1 : channels, phased_.size[1],
                       phased_.size[2]};
    // Every phase of a task's rows, which should stay in L1 from the first to the last.
    const double row = 1.0 * phased_.strides[0] / elements(whole) * count;
    const Extent tile = choose_tile(
        whole, {}, [&](const Extent& e) { return e[0] == 1 && elements(e) * row <= 4096; });
    const TileGrid grid(whole, tile);
    parallel_for(grid.count(), threads_for(1.0 * count * phased_.strides[0]), [&](i64 task, int) {
      const auto box = grid[task];
      const i64 n = box[0].begin / outer_.groups, group = box[0].begin % outer_.groups;
      const Range some = outer_.channels_last ? Range{0, channels} : box[1];
      for_each_phase(outer_.window, [&](i64 phase, const auto& place) {
        i64 to = n * phased_.strides[0] + group * phased_.group +
                 (phase * channels + some.begin) * phased_.channel;
        i64 from = n * x_.strides[0] + group * x_.group + some.begin * x_.channel;
        CopyAxis axes[4] = {{some.size(), phased_.channel, x_.channel}};
        for (int d = 1; d < 4; ++d) {
          const WindowAxis& a = outer_.window[d - 1];
          const i64 first = place[d - 1] - a.before;
          const Range real =
              steps_within(first, a.stride, Range{0, a.in} & a.inputs_of({0, a.out})) &
              (d < 3 ? box[d + 1] : Range{0, phased_.size[d]});
          if (real.size() == 0) return;
          axes[d] = {real.size(), phased_.strides[d], std::min(a.stride, a.in) * x_.strides[d]};
          to += real.begin * phased_.strides[d],
              from += (first + real.begin * a.stride) * x_.strides[d];
        }
        transfer<kToPhases>(data_.get() + to, samples + from, axes);
      });
    });
  }

  Prepared<T> by_phase(const T* w) const {
    const Recipe recipe = recipe_of<T>(outer_, Direction::kForward, Method::kPolyphase);
    return {w, recipe, weight_size_, [&](T* phased) {
              clear(phased, weight_size_);
              move_weights<true>(phased, w);
            }};
  }

  template <bool kToPhases, class Array>
  void move_weights(T* phased, Array* w) const {
    const WeightLayout given(outer_, false), own(inner_, false);
    const i64 channels = outer_.in_channels, all = outer_.groups * outer_.out_channels;
    const i64 each = even_piece(all, std::max<i64>(4096 * all / weight_size_, kLanes<T>));
    parallel_for(ceil_div(all, each), threads_for(2.0 * weight_size_), [&](i64 task, int) {
      const Range some = piece(task, each, all);
      for_each_phase(outer_.window, [&](i64 phase, const auto& place) {
        i64 from = some.begin * given.target, to_step = own.tap, from_step = given.tap;
        CopyAxis axes[5];
        for (int d = kSpatialAxes - 1; d >= 0; --d) {
          const WindowAxis& a = outer_.window[d];
          const i64 step = std::min(a.stride, a.kernel) * from_step;
          axes[d] = {ceil_div(a.kernel - place[d], a.stride), to_step, outer_.flip ? -step : step};
          from += (outer_.flip ? a.kernel - 1 - place[d] : place[d]) * from_step;
          to_step *= inner_.window[d].kernel, from_step *= a.kernel;
        }
        axes[3] = {some.size(), own.target, given.target};
        axes[4] = {channels, own.source, given.source};
        transfer<kToPhases>(phased + some.begin * own.target + phase * channels * own.source,
                            w + from, axes);
      });
    });
  }

  const Problem outer_, inner_;
  const DataLayout x_, y_, phased_;
  const i64 weight_size_;
  const Buffer<T> data_;
};

template <class T>
double cycles(const Problem& problem, Direction direction) {
  const Window& window = problem.window;
  const auto dilated = [](const WindowAxis& axis) { return axis.dilation > 1 && axis.kernel > 1; };
  if (is_dense(window) || std::any_of(window.begin(), window.end(), dilated)) return kUnsuitable;
  const Problem inner = by_phases(problem, sizeof(T));
  const double channels = 1.0 * inner.groups * inner.in_channels;
  const double data = problem.batch * channels * volume(inner.window, &WindowAxis::in);
  const double weights = channels * inner.out_channels * volume(inner.window, &WindowAxis::kernel);
  // Unless channels are last, elements move one by one, and each row has its setting up.
  const double run = problem.channels_last ? problem.in_channels : inner.window[2].in;
  const double each = (problem.channels_last ? 0 : 0.8) + 8 / run + 2 * kMemoryCycles / kLanes<T>;
  return choose<T>(inner, direction).cycles * problem.batch / inner.batch + data * each +
         (problem.constant_weights ? 0 : 3 * weights) + 5e3;
}

}  // namespace

Problem by_phases(const Problem& problem, int item_size) {
  Problem inner = problem;
  inner.flip = false, inner.method = Method::kAuto;
  double sample = 1.0 * item_size * problem.groups * problem.in_channels;
  for (WindowAxis& axis : inner.window) {
    const i64 kernel = ceil_div(axis.kernel, axis.stride), phases = phases_of(axis);
    inner.in_channels *= phases;
    axis = {axis.out + kernel - 1, axis.out, kernel};
    sample *= phases * axis.in;
  }
  inner.batch = even_piece(problem.batch, kCachesPerChunk * cache_bytes() / sample);
  return inner;
}

template <class T>
Algorithm<T> polyphase() {
  return {
      cycles<T>,
      [](const Problem& problem, auto... arrays) { Phases<T>(problem).forward(arrays...); },
      [](const Problem& problem, auto... arrays) { Phases<T>(problem).backward_input(arrays...); },
      [](const Problem& problem, auto... arrays) {
        Phases<T>(problem).backward_weight(arrays...);
      }};
}

template Algorithm<float> polyphase();
template Algorithm<double> polyphase();

}  // namespace po::conv
