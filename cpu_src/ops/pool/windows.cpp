// Maxima and averages over windows, and the average's gradient.
//
// A task takes one tile through the steps of the plan, each of which pools along some axes.
// A step splits its results into runs that the borders clip alike, so nothing is padded.
// The gradient is a pooling too: each input sums the outputs whose windows hold it. Tasks
// therefore never write to the same place.
#include "cpu_src/operation.h"
#include "cpu_src/ops/pool/plan.h"
#include "cpu_src/ops/pool/runs.h"
#include "cpu_src/ops/pool/sweep.h"

namespace po::pool {
namespace {

enum class Pass { kMaximum, kAverage, kAverageGrad };

using Runs = std::array<std::vector<Run>, kSpatialAxes>;

// Memory that grows to the most that is asked of it.
template <class T>
class Scratch {
 public:
  T* take(i64 count) {
    if (count > size_) buffer_ = Buffer<T>(size_ = count);
    return buffer_.get();
  }

 private:
  Buffer<T> buffer_;
  i64 size_ = 0;
};

template <class T>
struct Job {
  Pass pass;
  const Problem& problem;
  const T* given;
  T* result;
  Positions positions;
};

template <class T, class Label>
class Worker {
 public:
  Worker(const Job<T>& job, const Plan& plan) : job_(job), plan_(plan) {}

  void run(const Tile& tile) {
    const bool gradient = job_.pass == Pass::kAverageGrad, moved = !(tile.box == tile_.box);
    tile_ = tile;
    if (moved) sources_ = gradient ? find_backward_runs() : find_forward_runs();
    View view = within(const_cast<T*>(job_.given), gradient ? plan_.out : plan_.in, sources_);
    const View result = within(job_.result, gradient ? plan_.in : plan_.out, tile.box);
    if (view.elements == 0) return clear(result);
    if (plan_.transposed) view = copy(view, scratch(sources_));
    if (gradient) view = step(view, scratch(sources_), shares_, {true, true, true});
    for (const Axes& axes : plan_.steps) {
      Box box = view.box;
      for (int d = 0; d < kSpatialAxes; ++d) box[d] = axes[d] ? tile.box[d] : box[d];
      const bool in_place = &axes == &plan_.steps.back() && !plan_.transposed && !labelled();
      view = step(view, in_place ? result : scratch(box, labelled()), runs_, axes);
    }
    if (view.values != result.values) copy(view, result);
    if (labelled()) write_positions(view, result);
  }

 private:
  // The tile's samples and channels within a box, somewhere in memory.
  struct View {
    T* values;
    Label* labels;
    Strides strides;
    Box box;
    i64 elements;
  };

  bool labelled() const { return job_.positions.taps || job_.positions.indices; }

  // These two return the box that the tile's results are made from.
  Box find_forward_runs() {
    Box inputs;
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& axis = plan_.window[d];
      inputs[d] = axis.inputs_of(tile_.box[d]) & Range{0, axis.in};
      // Whole rows copy faster, being contiguous with the next.
      if (plan_.transposed && tile_.box[d].size() == axis.out) inputs[d] = {0, axis.in};
      forward_runs(runs_[d], axis, tile_.box[d], inputs[d], job_.problem.count);
    }
    return inputs;
  }

  Box find_backward_runs() {
    Box outputs;
    for (int d = 0; d < kSpatialAxes; ++d) {
      const WindowAxis& axis = plan_.window[d];
      outputs[d] = axis.outputs_of(tile_.box[d]) & Range{0, axis.out};
      backward_runs(runs_[d], axis, outputs[d], tile_.box[d]);
      // A window of one tap, with the real one's divisor, gives each input's share.
      forward_runs(shares_[d], axis, outputs[d], tile_.box[d], job_.problem.count);
      for (Run& run : shares_[d]) run.source = run.target, run.advance = run.taps = 1;
    }
    return outputs;
  }

  Extent extent_of(const Box& box) const {
    return {tile_.samples.size(), box[0].size(), box[1].size(), box[2].size()};
  }

  View within(T* array, const Strides& strides, const Box& box) const {
    const i64 count = elements(extent_of(box)) * tile_.channels.size();
    i64 offset = tile_.samples.begin * strides.outer[0] + tile_.channels.begin * strides.channel;
    for (int d = 0; count && d < kSpatialAxes; ++d) offset += box[d].begin * strides.outer[d + 1];
    return {array + offset, nullptr, strides, box, count};
  }

  // Two buffers take turns, so a view lasts while the next one is made from it.
  View scratch(const Box& box, bool labels = false) {
    const Extent strides = dense_strides(extent_of(box), tile_.channels.size());
    const i64 count = strides[0] * tile_.samples.size();
    turn_ = !turn_;
    return {values_[turn_].take(count),
            labels ? labels_[turn_].take(count) : nullptr,
            {strides, 1},
            box,
            count};
  }

  Places places_between(const View& from, const View& to) const {
    const Extent extent = extent_of(to.box);
    Places places;
    for (int d = 0; d < 4; ++d) places.add({extent[d], to.strides.outer[d], from.strides.outer[d]});
    places.add({tile_.channels.size(), to.strides.channel, from.strides.channel});
    return places;
  }

  View copy(const View& from, const View& to) const {
    const Places places = places_between(from, to);
    copy_strided(to.values, from.values, places.axes, places.count);
    return to;
  }

  // For inputs that no window holds.
  void clear(const View& to) const {
    T zero{};
    copy({&zero, nullptr, {}, to.box, to.elements}, to);
  }

  // Pools along `axes`, and carries the other axes over as they are.
  View step(const View& from, const View& to, const Runs& runs, const Axes& axes) const {
    const Fold fold = job_.pass != Pass::kMaximum ? Fold::kSum
                      : from.labels               ? Fold::kRelabelled
                      : to.labels                 ? Fold::kLabelled
                                                  : Fold::kMaximum;
    Box choices;
    for (int d = 0; d < kSpatialAxes; ++d) choices[d] = {0, axes[d] ? i64(runs[d].size()) : 1};
    for_each_in(choices, [&](const i64* choice) {
      Run chosen[kSpatialAxes];
      Places places;
      places.add({tile_.samples.size(), to.strides.outer[0], from.strides.outer[0]});
      for (int d = 0; d < kSpatialAxes; ++d) {
        const Run& run = chosen[d] = axes[d] ? runs[d][choice[d]] : Run{0, 0, to.box[d].size()};
        const i64 to_stride = to.strides.outer[d + 1], from_stride = from.strides.outer[d + 1];
        places.first.to += run.target * to_stride, places.first.from += run.source * from_stride;
        places.add({run.count, run.pitch * to_stride, run.advance * from_stride});
        places.add({run.repeat, to_stride, 0});
      }
      places.add({tile_.channels.size(), 1, 1});
      sweep<T, Label>(fold, {to.values, to.labels, from.values, from.labels}, places,
                      list_taps(chosen, from.strides.outer));
    });
    return to;
  }

  // A label is the tap's number, or its offset in the plane from the first tap inside it.
  Taps list_taps(const Run* runs, const Extent& strides) const {
    Taps taps;
    taps.count = 1, taps.divisor = 1, taps.step = taps.label_step = 0;
    taps.offsets[0] = taps.labels[0] = 0;
    const bool numbered = job_.positions.taps;
    i64 label_stride = labelled();
    for (int d = kSpatialAxes - 1; d >= 0; --d) {
      const Run& run = runs[d];
      const i64 step = run.step * strides[d + 1];
      const i64 label_step = (numbered ? 1 : run.step) * label_stride, inner = taps.count;
      taps.count *= run.taps, taps.divisor *= run.divisor;
      if (run.taps > 1) taps.step = inner == 1 ? step : 0, taps.label_step = label_step;
      for (i64 t = 0; numbered && t < std::min<i64>(inner, Taps::kListed); ++t) {
        taps.labels[t] += run.first_tap * label_step;
      }
      for (i64 t = inner; t < std::min<i64>(taps.count, Taps::kListed); ++t) {
        taps.offsets[t] = taps.offsets[t - inner] + step;
        taps.labels[t] = taps.labels[t - inner] + label_step;
      }
      label_stride *= numbered ? plan_.window[d].kernel : plan_.window[d].in;
    }
    return taps;
  }

  void write_positions(View found, const View& result) {
    const i64 first = result.values - job_.result;
    if (job_.positions.indices) add_corners(found);
    if constexpr (kVectors<T, Label>) {
      if (plan_.transposed) {
        // Back into planes. The bits travel as T, which a copy only moves.
        View planes = scratch(found.box, true);
        const Extent strides = dense_strides(extent_of(found.box), 1);
        planes.strides = {strides, strides[0]};
        planes.values = reinterpret_cast<T*>(planes.labels);
        found.values = reinterpret_cast<T*>(found.labels);
        found = copy(found, planes);
      }
    }
    job_.positions.taps ? convert_labels(job_.positions.taps + first, found, result)
                        : convert_labels(job_.positions.indices + first, found, result);
  }

  // Adds to each label the offset of its window's first tap inside the plane.
  void add_corners(const View& found) {
    const Window& w = plan_.window;
    for (int d = 0; d < kSpatialAxes; ++d) {
      corners_[d].clear();
      for (const Run& run : runs_[d]) {
        const i64 first = sources_[d].begin + run.source;
        for (i64 i = 0; i < run.count; ++i) corners_[d].push_back(first + i * run.advance);
      }
    }
    Label* labels = found.labels;
    const i64 channels = tile_.channels.size();
    for (i64 sample = 0; sample < tile_.samples.size(); ++sample) {
      for (const i64 z : corners_[0]) {
        for (const i64 y : corners_[1]) {
          const i64 row = (z * w[1].in + y) * w[2].in;
          for (const i64 x : corners_[2]) {
            for (i64 c = 0; c < channels; ++c) *labels++ += row + x;
          }
        }
      }
    }
  }

  // `found` is dense and in the order of the result.
  template <class Position>
  void convert_labels(Position* positions, const View& found, const View& result) const {
    const Extent extent = extent_of(found.box), &to = result.strides.outer;
    const CopyAxis channels{tile_.channels.size(), result.strides.channel, found.strides.channel};
    Places places;
    if (plan_.transposed) places.add(channels);
    for (int d = 0; d < 4; ++d) places.add({extent[d], to[d], found.strides.outer[d]});
    if (!plan_.transposed) places.add(channels);
    const bool rows = places.count > 0 && places.axes[places.count - 1].to_stride == 1;
    const i64 length = rows ? places.axes[--places.count].size : 1;
    for_each_index(positions, found.labels, places.axes, places.count,
                   [=](Position* __restrict row, const Label* __restrict labels) {
                     for (i64 i = 0; i < length; ++i) row[i] = labels[i];
                   });
  }

  const Job<T>& job_;
  const Plan& plan_;
  Tile tile_{};
  Box sources_;
  Runs runs_, shares_;
  std::vector<i64> corners_[kSpatialAxes];
  Scratch<T> values_[2];
  Scratch<Label> labels_[2];
  bool turn_ = false;
};

template <class Label, class T>
void run(const Job<T>& job) {
  const Plan plan(job.problem, job.pass == Pass::kAverageGrad, kVectors<T, Label> ? kLanes<T> : 1,
                  sizeof(Label));
  const int threads = threads_for(plan.cycles());
  PerThread<Worker<T, Label>> workers(threads);
  parallel_for(plan.tasks(), threads,
               [&](i64 task, int thread) { workers.get(thread, job, plan).run(plan.tile(task)); });
}

}  // namespace

template <class T>
void maximum(const Problem& problem, const T* x, T* y, Positions positions) {
  const Job<T> job{Pass::kMaximum, problem, x, y, positions};
  if constexpr (std::is_same_v<T, float>) {
    const bool narrow = volume(problem.window, &WindowAxis::in) <= INT32_MAX || !positions.indices;
    if (narrow) return run<Int<T>>(job);
  }
  run<i64>(job);
}

template <class T>
void average(const Problem& problem, const T* x, T* y) {
  run<Int<T>, T>({Pass::kAverage, problem, x, y, {}});
}

template <class T>
void average_grad(const Problem& problem, const T* dy, T* dx) {
  run<Int<T>, T>({Pass::kAverageGrad, problem, dy, dx, {}});
}

#define PO_MAXIMUM(T) template void maximum(const Problem&, const T*, T*, Positions);
PO_FOR_EACH_TYPE(PO_MAXIMUM)
template void average(const Problem&, const float*, float*);
template void average(const Problem&, const double*, double*);
template void average_grad(const Problem&, const float*, float*);
template void average_grad(const Problem&, const double*, double*);

}  // namespace po::pool
