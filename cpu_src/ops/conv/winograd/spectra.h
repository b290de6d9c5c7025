// Takes blocks of data, and slabs of weights, to their spectra and back.
#pragma once

#include "cpu_src/ops/conv/staging.h"
#include "cpu_src/ops/conv/winograd/plan.h"
#include "cpu_src/ops/conv/winograd/transforms.h"

namespace po::conv::winograd_parts {

// One thread's way between the source or the target and its spectra. A vector of channels is
// staged, and then transformed one axis at a time; neighbouring tiles share the first axes' work.
template <class T>
class DataSpectra {
 public:
  DataSpectra(const Plan& plan, Kind kind)
      : plan_(plan),
        is_source_(kind == Kind::kInterpolate),
        layout_(is_source_ ? plan.source : plan.target),
        slabs_(is_source_ ? plan.sources : plan.targets),
        grid_(plan.tiles, plan.block),
        step_(plan.point_step(plan.block_rows(), slabs_.width)) {
    Extent most;
    for (int d = 0; d < 4; ++d) {
      most[d] = plan.block[d] * plan.m[d] + halo(d);
      real_[d] = is_source_ ? plan.used(d) : Range{0, layout_.size[d]};
      passes_[d] = pass_for<T>(kind, plan.n[d], plan.m[d]);
    }
    staged_ = Buffer<T>(elements(most) * lanes);
    planes_ = Buffer<T>(plan.n[1] * most[2] * most[3] * lanes);
    rows_ = Buffer<T>(plan.n[2] * most[3] * lanes);
  }

  i64 rows(i64 block) const {
    const Box box = grid_[block];
    return box[0].size() * box[1].size() * box[2].size() * box[3].size();
  }

  // Returns the block's rows, which are its tiles.
  i64 aim(i64 block) {
    const Box box = box_of(block);
    for (int d = 0; d < 4; ++d) count_[d] = (box[d].size() - halo(d)) / plan_.m[d];
    staging_.aim(layout_, box, real_);
    staging_.pad(staged_.get());
    return rows(block);
  }

  void make(T* spectrum, const T* array, i64 group, i64 slab) {
    const Range channels = slabs_[slab];
    for (i64 c = channels.begin; c < channels.end; c += lanes, spectrum += lanes) {
      staging_.read(staged_.get(), array + group * layout_.group + c * layout_.channel,
                    std::min<i64>(lanes, channels.end - c));
      transform<true>(spectrum);
    }
  }

  void recover(T* spectrum, T* array, const T* bias, i64 group, i64 slab) {
    const Range channels = slabs_[slab];
    for (i64 c = channels.begin; c < channels.end; c += lanes, spectrum += lanes) {
      const int count = std::min<i64>(lanes, channels.end - c);
      const Vec<T> offset = bias ? load(bias + group * slabs_.channels + c, count) : Vec<T>{};
      transform<false>(spectrum);
      staging_.write(
          staged_.get(), array + group * layout_.group + c * layout_.channel, count,
          [=, kind = plan_.activation](Vec<T> v) { return activate<T>(v + offset, kind); });
    }
  }

 private:
  static constexpr i64 lanes = kLanes<T>;

  i64 halo(int d) const { return is_source_ ? plan_.kernel[d] - 1 : 0; }

  Box box_of(i64 block) const {
    Box box = grid_[block];
    for (int d = 0; d < 4; ++d) {
      const i64 first = box[d].begin * plan_.m[d] - (is_source_ ? plan_.before[d] : 0);
      box[d] = {first, first + box[d].size() * plan_.m[d] + halo(d)};
    }
    return box;
  }

  template <bool kToSpectrum>
  void transform(T* spectrum) {
    const Extent &strides = staging_.strides(), &n = plan_.n, &m = plan_.m;
    const i64 row = strides[2], plane = strides[1], width = slabs_.width;
    // The loops name the data's strides first, whichever way the pass goes.
    const auto apply = [&](int d, T* data, i64 data_step, T* points, i64 point_step, Loop outer,
                           Loop inner) {
      if (kToSpectrum) return passes_[d](data, data_step, points, point_step, outer, inner);
      std::swap(outer.from, outer.to), std::swap(inner.from, inner.to);
      passes_[d](points, point_step, data, data_step, outer, inner);
    };
    // Does a leading axis around `rest`, which gets where that axis's points are.
    const auto around = [&](int d, T* data, i64 size, T* points, const auto& rest) {
      if (n[d] == 1) return rest(data);
      if (!kToSpectrum) rest(points);
      apply(d, data, size, points, size, {1, 0, 0}, {size / lanes, lanes, lanes});
      if (kToSpectrum) rest(points);
    };
    for (i64 layer = 0; layer < count_[0] * count_[1]; ++layer) {
      T* const data =
          staged_.get() + layer / count_[1] * strides[0] + layer % count_[1] * m[1] * plane;
      around(1, data, plane, planes_.get(), [&](T* planes) {
        for (i64 z = 0; z < n[1]; ++z) {
          for (i64 y = 0; y < count_[2]; ++y) {
            T* const tiles =
                spectrum + z * n[2] * n[3] * step_ + (layer * count_[2] + y) * count_[3] * width;
            around(2, planes + z * plane + y * m[2] * row, row, rows_.get(), [&](T* rows) {
              apply(3, rows, lanes, tiles, step_, {n[2], row, n[3] * step_},
                    {count_[3], m[3] * lanes, width});
            });
          }
        }
      });
    }
  }

  const Plan& plan_;
  const bool is_source_;
  const DataLayout& layout_;
  const Slabs& slabs_;
  const TileGrid grid_;
  const i64 step_;
  Box real_;
  Pass<T> passes_[4];
  Staging<T> staging_;
  Extent count_{};
  Buffer<T> staged_, planes_, rows_;
};

// The same for the weights. A few source channels at a time are staged as [source][tap][target].
template <class T>
class WeightSpectra {
 public:
  explicit WeightSpectra(const Plan& plan)
      : plan_(plan),
        width_(plan.targets.width),
        step_(plan.point_step(plan.sources.width, width_)),
        size_(kBatch * plan.points * width_),
        buffers_(2 * size_) {}

  void make(T* spectrum, const T* w, i64 group, i64 source, i64 target) {
    for_each_batch(spectrum, w, group, source, target,
                   [&](T* part, const T* first, const CopyAxis* axes) {
                     if (axes[2].size % kLanes<T>)
                       std::fill_n(buffer(0), axes[0].size * axes[0].to_stride, 0);
                     copy_strided(buffer(0), first, axes, 3);
                     transform<true>(part, axes[0].size, ceil_div(axes[2].size, kLanes<T>));
                   });
  }

  void recover(T* spectrum, T* dw, bool add, i64 group, i64 source, i64 target) {
    for_each_batch(spectrum, dw, group, source, target,
                   [&](T* part, T* first, const CopyAxis* axes) {
                     transform<false>(part, axes[0].size, ceil_div(axes[2].size, kLanes<T>));
                     if (add) {
                       T *const sums = buffer(0), *const earlier = buffer(1);
                       const i64 size = axes[0].size * axes[0].to_stride;
                       std::fill_n(earlier, size, 0);
                       copy_strided<T>(earlier, first, axes, 3);
                       for (i64 i = 0; i < size; ++i) sums[i] += earlier[i];
                     }
                     copy_back(buffer(0), first, axes, 3);
                   });
  }

 private:
  // Enough that staging transposes whole vectors, whichever axis of w is contiguous.
  static constexpr i64 kBatch = 16;

  T* buffer(int index) const { return buffers_.get() + index * size_; }

  template <class Array, class Body>
  void for_each_batch(T* spectrum, Array* w, i64 group, i64 source, i64 target, const Body& body) {
    const WeightLayout& layout = plan_.weights;
    const Range sources = plan_.sources[source], targets = plan_.targets[target];
    w += group * layout.group + targets.begin * layout.target;
    for (i64 c = sources.begin; c < sources.end; c += kBatch, spectrum += kBatch * width_) {
      const CopyAxis axes[] = {
          {std::min(kBatch, sources.end - c), plan_.taps() * width_, layout.source},
          {plan_.taps(), width_, layout.tap},
          {targets.size(), 1, layout.target}};
      body(spectrum, w + c * layout.source, axes);
    }
  }

  // One source channel at a time, so that the steps between stay in L1.
  template <bool kToSpectrum>
  void transform(T* spectrum, i64 sources, i64 vectors) {
    struct Step {
      Pass<T> pass;
      i64 taps, lines, inner, points;  // Each of the `lines` has `inner` rows for a tap or a point.
    } steps[3];
    int count = 0;
    for (i64 d = 3, inner = 1, lines = plan_.taps(); d > 0; inner *= plan_.n[d--]) {
      const i64 taps = plan_.kernel[d], points = plan_.n[d];
      if (taps == 1) continue;
      steps[count++] = {pass_for<T>(kToSpectrum ? Kind::kEvaluate : Kind::kRecover, points, taps),
                        taps, lines /= taps, inner, points};
    }
    for (i64 c = 0; c < sources; ++c) {
      const auto level = [&](int i) {
        if (i == 0) return buffer(0) + c * plan_.taps() * width_;
        return i == count ? spectrum + c * width_ : buffer(1) + (i - 1) * plan_.points * width_;
      };
      for (int j = 0; j < count; ++j) {
        const int i = kToSpectrum ? j : count - 1 - j;
        const auto [pass, taps, lines, inner, points] = steps[i];
        const i64 row = i + 1 == count ? step_ : width_, tap = inner * width_;
        const i64 sign = plan_.flip ? -1 : 1;
        for (i64 line = 0; line < lines; ++line) {
          T* const data = level(i) + (line * taps + (plan_.flip ? taps - 1 : 0)) * tap;
          T* const result = level(i + 1) + line * points * inner * row;
          const Loop along{vectors, kLanes<T>, kLanes<T>};
          kToSpectrum ? pass(data, sign * tap, result, inner * row, {inner, width_, row}, along)
                      : pass(result, inner * row, data, sign * tap, {inner, row, width_}, along);
        }
      }
    }
  }

  const Plan& plan_;
  const i64 width_, step_, size_;
  const Buffer<T> buffers_;
};

}  // namespace po::conv::winograd_parts
