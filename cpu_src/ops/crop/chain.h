// The cropper's work on some channels of one crop.
//
// It computes a banded weight matrix per axis (band.h) and applies them one axis at a time to the
// region that they reach. Stage d is [channel][patch axes before d][region axes from d on]; the
// last axis is transposed to the front first, so that vectors always run across the axis being
// summed. The image's gradient runs the chain backwards. The gradient of the geometry runs it both
// ways, and meets the two at each axis with the weights' derivatives.
#pragma once

#include "common_src/ops/crop.h"
#include "cpu_src/operation.h"
#include "cpu_src/ops/crop/band_product.h"

namespace po::crop {

// The second stage of a task's chain, which is its largest.
inline constexpr double kStageBytes = 32 << 10;

inline bool usable(double location, double scale) {
  return std::isfinite(location) && std::isfinite(scale) && scale > 0;
}

// Memory that grows to the largest size asked of it.
template <class T>
class Scratch {
 public:
  T* get(i64 count) {
    if (count > capacity_) buffer_ = Buffer<T>(count), capacity_ = count;
    return buffer_.get();
  }

 private:
  Buffer<T> buffer_;
  i64 capacity_ = 0;
};

// Strides of (channel, *spatial), in elements.
using Strides = std::array<i64, kMostRank + 1>;

// One thread's chain of stages.
template <class T>
class Chain {
 public:
  Chain(const po_call& call, const Problem& problem)
      : call_(call), problem_(problem), last_(problem_.rank - 1) {}

  // Places the bands for crop n. False if its geometry is not usable.
  bool place(i64 n) {
    for (int d = 0; d <= last_; ++d) {
      const double location = element<T>(call_.inputs[1], n, d),
                   scale = element<T>(call_.inputs[2], n, d);
      if (!usable(location, scale)) return false;
      Range window{0, problem_.x[d + 2]};
      if (problem_.windowed) {
        window = {element<i64>(call_.inputs[3], n, d), element<i64>(call_.inputs[4], n, d)};
      }
      bands_[d].place(location, scale, problem_.patch[d], window);
    }
    return true;
  }

  bool reaches_image() const {
    return std::all_of(bands_, bands_ + last_ + 1,
                       [](auto& band) { return band.reach().size() > 0; });
  }

  // With `orders` for each axis.
  void compute_weights(const Orders* orders) {
    for (int d = 0; d <= last_; ++d) {
      T* weights = weight_memory_[d].get(checked_product(orders[d].count, bands_[d].size()));
      problem_.normalize ? bands_[d].template fill<true>(weights, orders[d])
                         : bands_[d].template fill<false>(weights, orders[d]);
      weights_[d] = weights + orders[d].applied * bands_[d].size();
    }
  }

  // As many as keep the stages in cache.
  i64 channels_at_once() const {
    return std::max(1.0, kStageBytes / sizeof(T) / (problem_.patch[0] * inner(0)));
  }

  void crop(const T* x, const Strides& strides, i64 channels, T* y) {
    forward(x, strides, channels);
    const i64 width = outer(last_), patch = problem_.patch[last_];
    T* result = patch_.get(patch * padded(width));
    gather<T>(bands_[last_], weights_[last_], {stages_[last_], padded(width)},
              {result, padded(width)}, width);
    transpose(y, patch, result, padded(width), patch, width);
  }

  // Writes only the region that the bands reach.
  void spread_back(const T* dy, i64 channels, T* dx, const Strides& strides) {
    channels_ = channels;
    spread_to(dy, dx + corner(strides), strides);
  }

  // The same, but adds to what is there.
  void add_back(const T* dy, i64 channels, T* dx, const Strides& strides) {
    channels_ = channels;
    Strides dense{size(0) * inner(0)};
    for (int d = 0; d <= last_; ++d) dense[d + 1] = inner(d);
    T* const region = region_.get(checked_product(channels, dense[0]));
    spread_to(dy, region, dense);
    const i64 width = size(last_), rows = last_ > 0 ? size(last_ - 1) : 1,
              planes = last_ > 1 ? size(0) : 1;
    const T* from = region;
    for (i64 plane = 0; plane < channels * planes; ++plane) {
      T* to = dx + corner(strides) + plane / planes * strides[0] + plane % planes * strides[1];
      for (i64 row = 0; row < rows; ++row, from += width, to += strides[last_]) {
        for_each_vector<T>(width, [=](i64 i, auto count) {
          store(to + i, load(to + i, count) + load(from + i, count), count);
        });
      }
    }
  }

  // Adds each axis's gradients, for the `Sets` orders after the first, to totals[axis][set].
  template <int Sets>
  void add_geometry_gradient(const T* x, const Strides& strides, const T* dy, i64 channels,
                             double* totals) {
    forward(x, strides, channels);
    const T* upstream = stage_patch(dy);
    for (int d = last_; d >= 0; --d) {
      const T* weights[Sets];
      for (int s = 0; s < Sets; ++s) weights[s] = weights_[d] + (s + 1) * bands_[d].size();
      if (d == last_) {
        const i64 pitch = padded(outer(d));
        correlate<Sets>(bands_[d], weights, {stages_[d], pitch}, {upstream, pitch}, outer(d),
                        totals + d * Sets);
        if (d > 0) upstream = back_through_last(upstream, nullptr, 0);
        continue;
      }
      for_each_slab(d, strides_, [&](i64 image, i64 pitch, i64 patch, i64 width) {
        correlate<Sets>(bands_[d], weights, {stages_[d] + image, pitch},
                        {upstream + patch, inner(d)}, width, totals + d * Sets);
      });
      if (d > 0) upstream = back_through(d, upstream, nullptr, strides_);
    }
  }

 private:
  static i64 padded(i64 width) { return round_up(width, kLanes<T>); }
  i64 size(int d) const { return bands_[d].reach().size(); }

  // Stage d is (outer, size, inner), and stage d + 1 is (outer, patch, inner).
  i64 outer(int d) const {
    return d == 0 ? channels_ : checked_product(outer(d - 1), problem_.patch[d - 1]);
  }
  i64 inner(int d) const { return d == last_ ? 1 : size(d + 1) * inner(d + 1); }

  i64 corner(const Strides& strides) const {
    i64 offset = 0;
    for (int d = 0; d <= last_; ++d) offset += bands_[d].reach().begin * strides[d + 1];
    return offset;
  }

  // Calls body(offset in stage d, its pitch, offset in stage d + 1, width) for the matrices
  // that make up an axis other than the last. Stage 0 is the image, with its own strides.
  template <class Body>
  void for_each_slab(int d, const Strides& strides, const Body& body) const {
    const i64 count = outer(d), width = inner(d), patch = problem_.patch[d];
    for (i64 o = 0; o < count; ++o) {
      if (d > 0) {
        body(o * size(d) * width, width, o * patch * width, width);
        continue;
      }
      for (i64 row = 0; row * size(last_) < width; ++row) {
        body(o * strides[0] + row * strides[last_], strides[1],
             o * patch * width + row * size(last_), size(last_));
      }
    }
  }

  // Fills stages_, with the last one transposed.
  void forward(const T* x, const Strides& strides, i64 channels) {
    channels_ = channels;
    stages_[0] = x + corner(strides), strides_ = strides;
    if (strides[last_ + 1] != 1) {
      CopyAxis axes[kMostRank + 1] = {{channels, size(0) * inner(0), strides[0]}};
      for (int d = 0; d <= last_; ++d) axes[d + 1] = {size(d), inner(d), strides[d + 1]};
      T* region = region_.get(checked_product(channels, axes[0].to_stride));
      copy_strided(region, stages_[0], axes, last_ + 2);
      stages_[0] = region;
      for (int d = 0; d <= last_ + 1; ++d) strides_[d] = axes[d].to_stride;
    }
    for (int d = 0; d < last_; ++d) {
      T* next = stage_memory_[d].get(checked_product(outer(d + 1), inner(d)));
      for_each_slab(d, strides_, [&](i64 image, i64 pitch, i64 patch, i64 width) {
        gather<T>(bands_[d], weights_[d], {stages_[d] + image, pitch}, {next + patch, inner(d)},
                  width);
      });
      stages_[d + 1] = next;
    }
    const i64 width = outer(last_);
    T* turned = stage_memory_[last_].get(checked_product(size(last_), padded(width)));
    transpose(turned, padded(width), stages_[last_], last_ == 0 ? strides_[0] : size(last_), width,
              size(last_));
    stages_[last_] = turned;
  }

  const T* stage_patch(const T* dy) {
    const i64 width = outer(last_), patch = problem_.patch[last_];
    T* turned = patch_.get(patch * padded(width));
    transpose(turned, padded(width), dy, patch, width, patch);
    return turned;
  }

  void spread_to(const T* dy, T* region, const Strides& strides) {
    const T* upstream = back_through_last(stage_patch(dy), region, strides[0]);
    for (int d = last_ - 1; d >= 0; --d) upstream = back_through(d, upstream, region, strides);
  }

  // These two return the gradient of the stage before, which for stage 0 they write to dx.
  const T* back_through_last(const T* upstream, T* dx, i64 channel_stride) {
    const i64 width = outer(last_), pitch = padded(width),
              count = checked_product(size(last_), pitch);
    T* turned = turned_gradient_.get(count);
    spread<T>(bands_[last_], weights_[last_], {turned, pitch}, {upstream, pitch}, width);
    T* result = last_ == 0 ? dx : gradient_memory_[last_].get(count);
    transpose(result, last_ == 0 ? channel_stride : size(last_), turned, pitch, size(last_), width);
    return result;
  }

  const T* back_through(int d, const T* upstream, T* dx, const Strides& strides) {
    T* result =
        d == 0 ? dx : gradient_memory_[d].get(checked_product(outer(d), size(d) * inner(d)));
    for_each_slab(d, strides, [&](i64 image, i64 pitch, i64 patch, i64 width) {
      spread<T>(bands_[d], weights_[d], {result + image, pitch}, {upstream + patch, inner(d)},
                width);
    });
    return result;
  }

  const po_call& call_;
  const Problem& problem_;
  const int last_;
  Band<T> bands_[kMostRank];
  const T *weights_[kMostRank], *stages_[kMostRank];
  Strides strides_;  // Of stage 0.
  i64 channels_;
  Scratch<T> weight_memory_[kMostRank], stage_memory_[kMostRank];
  Scratch<T> gradient_memory_[kMostRank], region_, patch_, turned_gradient_;
};

}  // namespace po::crop
