// Filters nearly as large as their image, by an FFT of each whole plane.
//
// Tiles would each have to hold the filter and its padding. Here the padding overlaps by wrapping
// around, and is never stored. A real plane of 2H rows is folded into a complex one of H, as
// (row r + i row r+H) exp(i pi r / 2H), which turns a cyclic convolution of half the size into the
// real one. Each pass works on one strip of vectors at a time, which stays in the cache.
#pragma once

#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/butterflies.h"
#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/runtime/processor.h"

namespace po::conv {

template <class T>
class WholePlanes : Correlation {
 public:
  WholePlanes(const Problem& problem, Direction direction)
      : Correlation(problem, direction), for_weights_(direction == Direction::kWeight) {
    const Extent taps = dense_strides(kernel, weights.tap);
    const Plane w{{kernel[2], kernel[3]}, {taps[2], taps[3]}, 0}, turned = flip ? w.reversed() : w;
    image_ = plane_of(source);
    filter_ = (for_weights_ ? plane_of(target) : turned).reversed();
    result_ = for_weights_ ? turned : plane_of(target);
    suits_ = is_dense(problem.window) && source.size[1] * target.size[1] * kernel[1] == 1 &&
             (forced().shared || std::min(kernel[2], kernel[3]) >= kLeastTaps);
    for (int d = 0; d < 2 && suits_; ++d) {
      const i64 n = image_.size[d], k = filter_.size[d];
      first_[d] = k - 1 - before[d + 2];
      const i64 end = first_[d] + result_.size[d];
      // Every result must meet the image, and the whole image some result.
      suits_ = 0 <= first_[d] && first_[d] < k && n <= end && end < n + k;
      const i64 least = std::max({end, n + k - 1 - first_[d], k});
      if (suits_) length_[d] = lanes * smooth(ceil_div(least, d ? lanes : 2 * lanes));
    }
  }

  double cycles() const {
    if (!suits_) return kUnsuitable;
    const double pairs = 1.0 * source.size[0] * groups * source_channels * target_channels;
    const double results = pairs / (for_weights_ ? source.size[0] : source_channels);
    return kOverTiles * (pairs * pair_cycles() + results * strip_cycles(result_)) +
           100.0 * (2 * length_[0] + length_[1]);
  }

  void correlate(const T* from, const T* w, const T* bias, T* to) const {
    Passes passes(*this);
    for (i64 i = 0; i < source.size[0] * groups * target_channels; ++i) {
      const i64 k = i % target_channels, g = i / target_channels % groups,
                n = i / target_channels / groups;
      for (i64 c = 0; c < source_channels; ++c) {
        passes.add(from + offset(source, n, g, c), w + offset(g, k, c), c > 0);
      }
      passes.finish(to + offset(target, n, g, k), bias ? bias[g * target_channels + k] : 0);
    }
  }

  void differentiate(const T* x, const T* dy, T* dw) const {
    Passes passes(*this);
    for (i64 i = 0; i < groups * target_channels * source_channels; ++i) {
      const i64 c = i % source_channels, k = i / source_channels % target_channels,
                g = i / source_channels / target_channels;
      for (i64 n = 0; n < source.size[0]; ++n) {
        passes.add(x + offset(source, n, g, c), dy + offset(target, n, g, k), n > 0);
      }
      passes.finish(dw + offset(g, k, c), 0);
    }
  }

 private:
  // A vector of complex numbers takes `step` elements.
  static constexpr i64 lanes = kLanes<T>, step = 2 * lanes;
  // Threads share each pass, so small planes would leave them idle.
  static constexpr i64 kLeastTaps = 32;
  // What a cycle counted here takes beside one of the tiles', measured from 48 to 4096 pixels.
  static constexpr double kOverTiles = 1.5;

  struct Plane {
    i64 size[2], stride[2], start;

    Plane reversed() const {
      return {{size[0], size[1]},
              {-stride[0], -stride[1]},
              start + (size[0] - 1) * stride[0] + (size[1] - 1) * stride[1]};
    }
  };

  static Plane plane_of(const DataLayout& a) {
    return {{a.size[2], a.size[3]}, {a.strides[2], a.strides[3]}, 0};
  }

  static i64 offset(const DataLayout& a, i64 sample, i64 group, i64 channel) {
    return sample * a.strides[0] + group * a.group + channel * a.channel;
  }

  i64 offset(i64 group, i64 k, i64 c) const {
    return group * weights.group + k * weights.target + c * weights.source;
  }

  // The next length that is a power of two times one of these, which the butterflies can split.
  static i64 smooth(i64 least) {
    i64 best = std::numeric_limits<i64>::max();
    for (const i64 odd : {1, 3, 5, 9, 15, 25, 27}) {
      i64 length = odd;
      while (length < least) length *= 2;
      best = std::min(best, length);
    }
    return best;
  }

  double strip_cycles(const Plane& plane) const {
    const double copy = 2 * kMemoryCycles + (plane.stride[1] == 1 ? kCopyCycles : 2 * lanes);
    return 1.0 * ceil_div(plane.size[1], lanes) * length_[0] *
           (2.5 * std::log2(length_[0]) + 2 * (kTransposeCycles + copy));
  }

  double pair_cycles() const {
    return strip_cycles(image_) + strip_cycles(filter_) + 3e4 +
           3.0 * length_[0] / lanes * length_[1] * (2.5 * std::log2(length_[1]) + kMemoryCycles);
  }

  // Between passes a plane is [lanes of vertical frequencies][column][real, imaginary].
  class Passes {
   public:
    explicit Passes(const WholePlanes& plan)
        : p_(plan),
          height_(plan.length_[0]),
          width_(plan.length_[1]),
          threads_(threads_for(plan.pair_cycles())),
          down_(height_, lanes),
          across_(width_, lanes),
          image_(checked_product(2 * height_, plan.image_.size[1])),
          filter_(checked_product(2 * height_, plan.filter_.size[1])),
          result_(checked_product(2 * height_, plan.result_.size[1])),
          strips_(threads_),
          twists_(2 * height_) {
      for (i64 r = 0; r < height_; ++r) {
        const double angle = M_PI / 2 * r / height_;
        twists_[2 * r] = std::cos(angle), twists_[2 * r + 1] = std::sin(angle);
      }
    }

    // Starts a result with this pair's convolution, or adds that to it.
    void add(const T* image, const T* filter, bool more) {
      down(p_.image_, image, image_.get()), down(p_.filter_, filter, filter_.get());
      const T scale = 1.0 / height_ / width_;
      parallel_for(height_ / lanes, threads_, [&](i64 block, int thread) {
        T *const a = strip(thread), *const b = a + width_ * step;
        across(a, image_.get(), block, p_.image_.size[1]);
        across(b, filter_.get(), block, p_.filter_.size[1]);
        for (i64 i = 0; i < width_ * step; i += step) {
          const auto w = across_.get(b + i);
          across_.put(a + i,
                      across_.get(a + i).template turned<false>({scale * w.re, scale * w.im}));
        }
        across_.template column<true>(a, width_, step);
        const i64 size = p_.result_.size[1] * step;
        const T* const from = a + p_.first_[1] * step;
        T* const to = result_.get() + block * size;
        for (i64 i = 0; i < size; i += lanes) {
          store(to + i, more ? load(to + i) + load(from + i) : load(from + i));
        }
      });
    }

    void finish(T* result, T bias) {
      const Plane& plane = p_.result_;
      parallel_for(ceil_div(plane.size[1], lanes), threads_, [&](i64 task, int thread) {
        const Range columns = piece(task, lanes, plane.size[1]);
        T* const z = strip(thread);
        if (columns.size() < lanes) std::fill_n(z, height_ * step, 0);
        for_each_square(plane, columns, [&](i64 in_strip, i64 at) {
          transpose(z + in_strip, step, result_.get() + at, step, columns.size(), lanes);
        });
        down_.template column<true>(z, height_, step);
        for (i64 r = 0; r < height_; ++r) {
          const auto y = twisted<true>(z, r);
          down_.put(z + r * step, {activate<T>(y.re + bias, p_.activation),
                                   activate<T>(y.im + bias, p_.activation)});
        }
        move<false>(z, plane, result, p_.first_[0], columns);
      });
    }

   private:
    T* strip(int thread) { return strips_.get(thread, std::max(height_, 2 * width_) * step).get(); }

    template <bool kBack>
    PO_INLINE auto twisted(const T* z, i64 r) const {
      return down_.get(z + r * step)
          .template turned<kBack>({splat(twists_[2 * r]), splat(twists_[2 * r + 1])});
    }

    // Between a plane and a strip, in which the plane starts at row `top` of the unfolded 2H.
    template <bool kIn, class Data>
    void move(T* z, const Plane& plane, Data* data, i64 top, Range columns) const {
      for (i64 half = 0; half < 2; ++half) {
        const Range rows = piece(half, height_, 2 * height_) & Range{top, top + plane.size[0]};
        if (!rows.size()) continue;
        transfer<kIn>(z + (rows.begin - half * height_) * step + half * lanes,
                      data + plane.start + (rows.begin - top) * plane.stride[0] +
                          columns.begin * plane.stride[1],
                      {{rows.size(), step, plane.stride[0]}, {columns.size(), 1, plane.stride[1]}});
      }
    }

    // Calls body(its place in a strip, its place between passes).
    template <class Body>
    void for_each_square(const Plane& plane, Range columns, const Body& body) const {
      for (i64 block = 0; block < height_ / lanes; ++block) {
        for (const i64 part : {i64{0}, lanes}) {
          body(block * lanes * step + part, (block * plane.size[1] + columns.begin) * step + part);
        }
      }
    }

    void down(const Plane& plane, const T* data, T* to) {
      parallel_for(ceil_div(plane.size[1], lanes), threads_, [&](i64 task, int thread) {
        const Range columns = piece(task, lanes, plane.size[1]);
        T* const z = strip(thread);
        std::fill_n(z, height_ * step, 0);
        move<true>(z, plane, data, 0, columns);
        for (i64 r = 0; r < height_; ++r) down_.put(z + r * step, twisted<false>(z, r));
        down_.template column<false>(z, height_, step);
        for_each_square(plane, columns, [&](i64 in_strip, i64 at) {
          transpose(to + at, step, z + in_strip, step, lanes, columns.size());
        });
      });
    }

    void across(T* z, const T* from, i64 block, i64 columns) const {
      std::copy_n(from + block * columns * step, columns * step, z);
      std::fill(z + columns * step, z + width_ * step, 0);
      across_.template column<false>(z, width_, step);
    }

    const WholePlanes& p_;
    const i64 height_, width_;
    const int threads_;
    const Butterflies<T> down_, across_;
    const Buffer<T> image_, filter_, result_;
    PerThread<Buffer<T>> strips_;
    std::vector<T> twists_;
  };

  const bool for_weights_;
  bool suits_;
  // The result is the full convolution of the other two, from `first_` on.
  Plane image_, filter_, result_;
  i64 first_[2] = {}, length_[2] = {};
};

}  // namespace po::conv
