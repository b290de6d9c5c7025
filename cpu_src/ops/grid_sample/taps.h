// Which pixels a block of a grid's points reads, and with which weights.
#pragma once

#include "common_src/ops/grid_sample.h"
#include "cpu_src/simd/vector.h"

namespace po::grid {

// Points in a block. The taps of a 2-D block fit in L1 beside the pixels that they read.
inline constexpr int kBlock = 128;

// The most channels that are gathered one by one where they lie together.
inline constexpr int kFewChannels = 4;

template <class T>
struct Math {
  static PO_INLINE Vec<T> floor(Vec<T> x) {
#if defined(__AVX512F__)
    constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
    if constexpr (sizeof(T) == 4) return _mm512_mask_roundscale_ps(x, -1, x, kDown);
    if constexpr (sizeof(T) == 8) return _mm512_mask_roundscale_pd(x, -1, x, kDown);
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) return _mm256_floor_ps(x);
    if constexpr (sizeof(T) == 8) return _mm256_floor_pd(x);
#else
    PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) x[i] = std::floor(x[i]);
    return x;
#endif
  }

  static PO_INLINE Vec<T> clip(Vec<T> x, T low, T high) {
    x = greater_of(splat(low), x);
    return high < x ? splat(high) : x;
  }
};

// These two turn [count][width] into [width][kBlock] and back, for a width up to kFewChannels.
template <class T, int N = kFewChannels>
void separate(T* __restrict rows, const T* __restrict together, int width, int count) {
  if constexpr (N > 1) {
    if (width < N) return separate<T, N - 1>(rows, together, width, count);
  }
  for (i64 p = 0; p < count; ++p) PO_EACH(i) rows[i * kBlock + p] = together[p * N + i];
}

template <class T, int N = kFewChannels>
void join(T* __restrict together, const T* __restrict rows, int width, int count) {
  if constexpr (N > 1) {
    if (width < N) return join<T, N - 1>(together, rows, width, count);
  }
  for (i64 p = 0; p < count; ++p) PO_EACH(i) together[p * N + i] = rows[i * kBlock + p];
}

// A corner is one choice of a tap on each axis. Each corner has a row of pixels, which are negative
// outside the image, and rows of weights. The rows are filled to a whole number of vectors.
template <class T>
class Taps {
 public:
  // Pixels are numbered in steps of `step`. With `slopes` there is a set of weights for each axis,
  // which is differentiated along it.
  Taps(const Problem<T>& problem, int step, bool slopes)
      : problem_(problem),
        corners_(1 << int(problem.method) * problem.rank),
        step_(step),
        slopes_(slopes),
        pixels_(corners_ * kBlock),
        weights_((slopes ? problem.rank : 1) * corners_ * kBlock) {}

  int corners() const { return corners_; }
  int count() const { return count_; }
  // Whether corners 2 * k and 2 * k + 1 are neighbours in memory wherever both are inside.
  bool are_paired() const {
    const Axis<T>& axis = problem_.axes[0];
    const bool pads_each_tap = axis.taps == kMostTaps && axis.padding != Padding::kZeros;
    return step_ == 1 && axis.size > 1 && axis.taps > 1 && !pads_each_tap;
  }
  // [corner][kBlock], and [set][corner][kBlock].
  const Int<T>* pixels() const { return pixels_.get(); }
  const T* weights() const { return weights_.get(); }

  void place(const T* grid, int count) {
    count_ = count;
    separate(coordinates_[0], grid, problem_.rank, count);
    const Method method = problem_.method;
    method == Method::kNearest  ? add_axes<1>()
    : method == Method::kLinear ? add_axes<2>()
                                : add_axes<4>();
  }

 private:
  // A sum of pixels that holds this is negative.
  static constexpr Int<T> kOutside = -kMostPositions;

  // Turns each corner of the axes before d into N corners, and goes on to the next axis.
  template <int N, int d = 0, int kRows = kBlock>
  __attribute__((flatten)) void add_axes(Int<T> before = 1) {
    using V = Vec<T>;
    using I = Vec<Int<T>>;
    Axis<T> axis = problem_.axes[d];
    axis.taps = N;  // Now a constant.
    const Polynomials<T>* const polynomials = problem_.axes[d].weights;
    const int sets = slopes_ ? problem_.rank : 1, sloped_set = slopes_ ? d : -1;
    const int count = count_, set_size = corners_ * kBlock;
    const Int<T> stride = before * step_;
    Int<T>* const pixels = pixels_.get();
    T* const weights = weights_.get();
    for (i64 p = 0; p < count; p += kLanes<T>) {
      const Place<V> place = locate<Math<T>>(axis, load(coordinates_[d] + p));
      I offsets[N], offset{};
      PO_EACH(tap) {
        const V pixel = tap_pixel<Math<T>>(axis, place, tap);
        // Only cubic taps may not be neighbours. NaN must not be converted.
        offset = tap && N < kMostTaps
                     ? offset + stride
                     : __builtin_convertvector(greater_of(pixel, splat(T(-1))), I) * stride;
        offsets[tap] = Math<T>::clip(pixel, 0, axis.last) == pixel ? offset : splat(kOutside);
      }
      for (i64 row = 0; row < kRows; row += kBlock) {
        I others = d ? load(pixels + row + p) : I{};
        if (d == 2) others = greater_of(others, splat(kOutside));  // Three would overflow.
        PO_EACH(tap) store(pixels + tap * kRows + row + p, others + offsets[tap]);
      }
      for (int set = 0; set < sets; ++set) {
        V own[N];
        PO_EACH(tap) own[tap] = tap_weight(polynomials[set == sloped_set], place, tap, N);
        for (i64 row = 0; row < kRows; row += kBlock) {
          T* const first = weights + set * set_size + row + p;
          const V others = d ? load(first) : splat(T(1));
          PO_EACH(tap) store(first + tap * kRows, others * own[tap]);
        }
      }
    }
    if constexpr (d + 1 < kMostRank) {
      if (d + 1 < problem_.rank) add_axes<N, d + 1, kRows * N>(before * axis.size);
    }
  }

  const Problem<T>& problem_;
  const int corners_, step_;
  const bool slopes_;
  int count_ = 0;
  const Buffer<Int<T>> pixels_;
  const Buffer<T> weights_;
  alignas(kCacheLine) T coordinates_[kMostRank][kBlock] = {};
};

}  // namespace po::grid
