// Which pixels a block of a grid's points reads, and with which weights.
#pragma once

#include "common_src/ops/grid_sample.h"
#include "cpu_src/simd/vector.h"

namespace po::grid {

// Points in a block. The taps of a 2-D block fit in L1 beside the pixels that they read.
inline constexpr int kBlock = 128;

template <class T>
PO_INLINE Vec<T> floor_of(Vec<T> x) {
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

// A corner is one choice of a tap on each axis. Each corner has a row of pixels, with -1 for one
// outside the image, and rows of weights. The rows are filled to a whole number of vectors.
template <class T>
class Taps {
 public:
  // With `slopes` there is a set of weights for each axis, which is differentiated along it.
  Taps(const Problem<T>& problem, bool slopes)
      : problem_(problem),
        corners_(1 << int(problem.method) * problem.rank),
        sets_(slopes ? problem.rank : 1),
        slopes_(slopes),
        pixels_(corners_ * kBlock),
        weights_(sets_ * corners_ * kBlock) {}

  int corners() const { return corners_; }
  int count() const { return count_; }
  // Both are [corner][kBlock].
  const Int<T>* pixels() const { return pixels_.get(); }
  const T* weights(int set = 0) const { return weights_.get() + set * corners_ * kBlock; }

  void place(const T* grid, int count) {
    count_ = count;
    const int rank = problem_.rank;
    rank == 1 ? split<1>(grid) : rank == 2 ? split<2>(grid) : split<3>(grid);
    Int<T> stride = 1;
    for (int d = 0; d < rank; stride *= problem_.axes[d++].size) {
      switch (problem_.method) {
        case Method::kNearest:
          add_axis<1>(d, stride);
          break;
        case Method::kLinear:
          add_axis<2>(d, stride);
          break;
        case Method::kCubic:
          add_axis<4>(d, stride);
      }
    }
  }

 private:
  template <int kRank>
  void split(const T* __restrict grid) {
    for (int p = 0, count = count_; p < count; ++p) {
      PO_UNROLL for (int d = 0; d < kRank; ++d) coordinates_[d][p] = grid[p * kRank + d];
    }
  }

  // Turns each corner of the axes before d into N corners.
  template <int N>
  void add_axis(int d, Int<T> stride) {
    using V = Vec<T>;
    using I = Vec<Int<T>>;
    Axis<T> axis = problem_.axes[d];
    axis.taps = N;  // Now a constant.
    const auto floor = [](V x) { return floor_of<T>(x); };
    const int rows = (1 << int(problem_.method) * d) * kBlock, set_size = corners_ * kBlock;
    const int sets = sets_, sloped_set = slopes_ ? d : -1, count = count_;
    Int<T>* const pixels = pixels_.get();
    T* const weights = weights_.get();
    for (int p = 0; p < count; p += kLanes<T>) {
      const Place<V> place = locate(axis, load(coordinates_[d] + p), floor);
      I offsets[N];
      PO_EACH(tap) {
        V pixel = tap_pixel(axis, place, tap, floor);
        pixel = pixel <= axis.last ? pixel : splat(T(-1));  // NaN too.
        const I index = __builtin_convertvector(pixel, I);
        offsets[tap] = index < 0 ? splat(Int<T>(-1)) : index * stride;
      }
      for (int row = p; row < rows; row += kBlock) {
        const I before = d ? load(pixels + row) : I{};
        PO_EACH(tap) {
          store(pixels + tap * rows + row,
                (before | offsets[tap]) < 0 ? splat(Int<T>(-1)) : before + offsets[tap]);
        }
      }
      for (int set = 0; set < sets; ++set) {
        V own[N];
        PO_EACH(tap) own[tap] = tap_weight(axis.weights[set == sloped_set], place, tap);
        for (int row = p; row < rows; row += kBlock) {
          T* const first = weights + set * set_size + row;
          const V before = d ? load(first) : splat(T(1));
          PO_EACH(tap) store(first + tap * rows, before * own[tap]);
        }
      }
    }
  }

  const Problem<T>& problem_;
  const int corners_, sets_;
  const bool slopes_;
  int count_ = 0;
  const Buffer<Int<T>> pixels_;
  const Buffer<T> weights_;
  alignas(kCacheLine) T coordinates_[kMostRank][kBlock] = {};
};

}  // namespace po::grid
