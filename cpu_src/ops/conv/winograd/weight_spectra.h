// Takes the weights between a slab of sources and one of targets to their spectrum, and back.
//
// A batch of source channels is staged. Each is then transformed by itself, so that the levels
// between stay in L1. A stage turns the k taps of one axis into n points, and every entry below is
// a row of target channels.
//
//   level 0              level 1              level 2              level 3
//   [k_z][k_y][k_x] -x-> [k_z][k_y][n_x] -y-> [k_z][n_y][n_x] -z-> [n_z][n_y][n_x]
//   in staged_           in between_          in between_          in the spectrum
//
// The way back runs the stages in the opposite order. An axis with one tap has no stage.
#pragma once

#include "cpu_src/ops/conv/staging.h"
#include "cpu_src/ops/conv/winograd/plan.h"
#include "cpu_src/ops/conv/winograd/transforms.h"

namespace po::conv::winograd_parts {

// Each thread has its own.
template <class T>
class WeightSpectra {
 public:
  explicit WeightSpectra(const Plan& plan)
      : plan_(plan),
        width_(plan.targets.width),
        step_(plan.point_step(plan.sources.width, width_)),
        staged_(kBatch * plan.points * width_),
        between_(kBatch * plan.points * width_) {
    i64 lines = plan.taps(), rows = 1;
    for (int d = 3; d > 0; rows *= plan.n[d--]) {
      const i64 taps = plan.kernel[d];
      if (taps == 1) continue;
      lines /= taps;
      stages_[stage_count_++] = {pass_for<T>(Kind::kEvaluate, plan.n[d], taps),
                                 pass_for<T>(Kind::kRecover, plan.n[d], taps),
                                 taps,
                                 plan.n[d],
                                 lines,
                                 rows};
    }
  }

  void make(T* spectrum, const T* w, i64 group, i64 source_slab, i64 target_slab) {
    const Range sources = plan_.sources[source_slab], targets = plan_.targets[target_slab];
    for (i64 c = sources.begin; c < sources.end; c += kBatch, spectrum += kBatch * width_) {
      const Batch batch = batch_of(group, {c, std::min(c + kBatch, sources.end)}, targets);
      if (targets.size() % kLanes<T>) std::fill_n(staged_.get(), batch.size, 0);
      copy_strided(staged_.get(), w + batch.offset, batch.axes, 3);
      transform<Way::kToSpectrum>(spectrum, batch);
    }
  }

  // With `add`, the result is added to what dw holds.
  void recover(T* spectrum, T* dw, bool add, i64 group, i64 source_slab, i64 target_slab) {
    const Range sources = plan_.sources[source_slab], targets = plan_.targets[target_slab];
    for (i64 c = sources.begin; c < sources.end; c += kBatch, spectrum += kBatch * width_) {
      const Batch batch = batch_of(group, {c, std::min(c + kBatch, sources.end)}, targets);
      transform<Way::kBack>(spectrum, batch);
      if (add) {
        T *const sums = staged_.get(), *const earlier = between_.get();
        std::fill_n(earlier, batch.size, 0);
        copy_strided<T>(earlier, dw + batch.offset, batch.axes, 3);
        for (i64 i = 0; i < batch.size; ++i) sums[i] += earlier[i];
      }
      copy_back(staged_.get(), dw + batch.offset, batch.axes, 3);
    }
  }

 private:
  // Enough source channels that staging transposes whole vectors, whichever axis of w is dense.
  static constexpr i64 kBatch = 16;

  // Some of the weights, which are staged as [source][tap][target].
  struct Batch {
    i64 offset;  // In w.
    CopyAxis axes[3];
    i64 sources, vectors, size;  // The vectors of targets, and the staged elements.
  };

  // Its level before is [lines][taps][rows], and its level after [lines][points][rows].
  struct Stage {
    Pass<T> evaluate, recover;
    i64 taps, points, lines, rows;
  };

  Batch batch_of(i64 group, Range sources, Range targets) const {
    const WeightLayout& layout = plan_.weights;
    const i64 each = plan_.taps() * width_;
    return {group * layout.group + sources.begin * layout.source + targets.begin * layout.target,
            {{sources.size(), each, layout.source},
             {plan_.taps(), width_, layout.tap},
             {targets.size(), 1, layout.target}},
            sources.size(),
            ceil_div(targets.size(), kLanes<T>),
            sources.size() * each};
  }

  template <Way kWay>
  void transform(T* spectrum, const Batch& batch) {
    for (i64 c = 0; c < batch.sources; ++c) {
      T* levels[] = {staged_.get() + c * plan_.taps() * width_, between_.get(),
                     between_.get() + plan_.points * width_, nullptr};
      levels[stage_count_] = spectrum + c * width_;
      for (int done = 0; done < stage_count_; ++done) {
        const int i = kWay == Way::kToSpectrum ? done : stage_count_ - 1 - done;
        const i64 row_step = i + 1 == stage_count_ ? step_ : width_;
        run_stage<kWay>(stages_[i], levels[i], levels[i + 1], row_step, batch.vectors);
      }
    }
  }

  // The rows of the level `after` are `row_step` apart.
  template <Way kWay>
  void run_stage(const Stage& stage, T* before, T* after, i64 row_step, i64 vectors) const {
    const Pass<T> pass = kWay == Way::kToSpectrum ? stage.evaluate : stage.recover;
    const i64 tap_step = stage.rows * width_, point_step = stage.rows * row_step;
    // A flipped filter is read from its last tap backwards.
    const i64 first_tap = plan_.flip ? stage.taps - 1 : 0;
    for (i64 line = 0; line < stage.lines; ++line) {
      run_pass<kWay>(pass, before + (line * stage.taps + first_tap) * tap_step,
                     plan_.flip ? -tap_step : tap_step, after + line * stage.points * point_step,
                     point_step, {stage.rows, width_, row_step}, {vectors, kLanes<T>, kLanes<T>});
    }
  }

  const Plan& plan_;
  const i64 width_, step_;  // The length of a row, and the spectrum's step from point to point.
  const Buffer<T> staged_, between_;
  Stage stages_[3];
  int stage_count_ = 0;
};

}  // namespace po::conv::winograd_parts
