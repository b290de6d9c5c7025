// The three passes over one block of points, in two forms. With the image's channels apart, a
// vector's lanes are points, which are gathered. With them together, its lanes are channels.
#pragma once

#include "cpu_src/ops/grid_sample/taps.h"

namespace po::grid {

// Some channels of an image's pixels, or of a block's points.
template <class T>
struct View {
  T* data;
  i64 position, channel;  // Strides.
};

// A negative index gives 0, and reads nothing.
template <class T>
PO_INLINE Vec<T> gather(const T* plane, Vec<Int<T>> index) {
#if defined(__AVX512F__)
  const auto at = bit_cast<__m512i>(index);
  if constexpr (sizeof(T) == 4) {
    return _mm512_mask_i32gather_ps(Vec<T>{}, ~_mm512_movepi32_mask(at), at, plane, 4);
  } else {
    return _mm512_mask_i64gather_pd(Vec<T>{}, ~_mm512_movepi64_mask(at), at, plane, 8);
  }
#elif defined(__AVX2__)
  const auto at = bit_cast<__m256i>(index);
  const auto inside = bit_cast<Vec<T>>(~index);
  if constexpr (sizeof(T) == 4) return _mm256_mask_i32gather_ps(Vec<T>{}, plane, at, inside, 4);
  if constexpr (sizeof(T) == 8) return _mm256_mask_i64gather_pd(Vec<T>{}, plane, at, inside, 8);
#else
  Vec<T> values;
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) values[i] = index[i] < 0 ? 0 : plane[index[i]];
  return values;
#endif
}

// Leaves in lane i of rows[0] the sum of rows[i].
template <class T, int Size = kLanes<T> / 2>
PO_INLINE void sum_each(Vec<T>* rows) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  PO_UNROLL for (int i = 0; i < Size; ++i) {
    const Vec<T> a = rows[i], b = rows[i + Size];
    rows[i] = interleave<T, Size, 0>(a, b, lanes) + interleave<T, Size, 1>(a, b, lanes);
  }
  if constexpr (Size > 1) sum_each<T, Size / 2>(rows);
}

template <class T>
void sample_across_points(const Taps<T>& taps, View<const T> x, View<T> y, i64 channels) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int end = taps.corners() * kBlock;
  for (i64 c = 0; c < channels; ++c) {
    for_each_vector<T>(taps.count(), [=](i64 p, auto count) {
      Vec<T> sum{};
      for (i64 at = p; at < end; at += kBlock) {
        sum += load(weights + at) * gather(x.data + c * x.channel, load(pixels + at));
      }
      store(y.data + c * y.channel + p, sum, count);
    });
  }
}

template <class T>
void sample_across_channels(const Taps<T>& taps, View<const T> x, View<T> y, i64 channels) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int points = taps.count(), end = taps.corners() * kBlock;
  for_each_strip<T>(channels, [=](i64 c, auto vectors, auto count) {
    constexpr int N = vectors;
    for (int p = 0; p < points; ++p) {
      Vec<T> sums[N];
      PO_EACH(v) sums[v] = splat(weights[p] * 0);  // NaN for a point that has no place.
      for (int at = p; at < end; at += kBlock) {
        if (pixels[at] < 0) continue;
        const T* const pixel = x.data + pixels[at] * x.position + c;
        PO_EACH(v) sums[v] += weights[at] * load_strip<N>(pixel, v, count);
      }
      PO_EACH(v) store_strip<N>(y.data + p * y.position + c, v, sums[v], count);
    }
  });
}

// Adds to the image's gradient, N channels at a time, with any strides. Points may share a pixel,
// so they cannot be a vector's lanes.
template <class T, int N = 4>
void spread_one_by_one(const Taps<T>& taps, View<T> dx, View<const T> dy, i64 channels) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int points = taps.count(), end = taps.corners() * kBlock;
  for (; channels >= N; channels -= N, dx.data += N * dx.channel, dy.data += N * dy.channel) {
    for (int p = 0; p < points; ++p) {
      T upstream[N];
      PO_EACH(c) upstream[c] = dy.data[p * dy.position + c * dy.channel];
      for (int at = p; at < end; at += kBlock) {
        if (pixels[at] < 0) continue;
        T* const pixel = dx.data + pixels[at] * dx.position;
        const T weight = weights[at];
        PO_EACH(c) pixel[c * dx.channel] += weight * upstream[c];
      }
    }
  }
  if constexpr (N > 1) spread_one_by_one<T, N - 1>(taps, dx, dy, channels);
}

template <class T>
void spread_across_channels(const Taps<T>& taps, View<T> dx, View<const T> dy, i64 channels) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int points = taps.count(), end = taps.corners() * kBlock;
  for_each_strip<T>(channels, [=](i64 c, auto vectors, auto count) {
    constexpr int N = vectors;
    for (int p = 0; p < points; ++p) {
      Vec<T> upstream[N];
      PO_EACH(v) upstream[v] = load_strip<N>(dy.data + p * dy.position + c, v, count);
      for (int at = p; at < end; at += kBlock) {
        if (pixels[at] < 0) continue;
        T* const pixel = dx.data + pixels[at] * dx.position + c;
        const T weight = weights[at];
        PO_EACH(v) {
          store_strip<N>(pixel, v, load_strip<N>(pixel, v, count) + weight * upstream[v], count);
        }
      }
    }
  });
}

// These two write the grid's gradient as [axis][kBlock].
template <int kRank, class T>
void slopes_across_points(const Taps<T>& taps, View<const T> x, View<const T> dy, i64 channels,
                          T* slopes) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int end = taps.corners() * kBlock;
  for_each_vector<T>(taps.count(), [=](i64 p, auto count) {
    Vec<T> sums[kRank] = {};
    for (i64 at = p; at < end; at += kBlock) {
      Vec<T> product{};
      for (i64 c = 0; c < channels; ++c) {
        product += load(dy.data + c * dy.channel + p, count) *
                   gather(x.data + c * x.channel, load(pixels + at));
      }
      // An infinite dy must not reach the grid through a tap outside the image.
      product = load(pixels + at) < 0 ? Vec<T>{} : product;
      PO_UNROLL for (int d = 0; d < kRank; ++d) sums[d] += load(weights + d * end + at) * product;
    }
    PO_UNROLL for (int d = 0; d < kRank; ++d) store(slopes + d * kBlock + p, sums[d]);
  });
}

template <int kRank, class T>
void slopes_across_channels(const Taps<T>& taps, View<const T> x, View<const T> dy, i64 channels,
                            T* slopes) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int end = taps.corners() * kBlock;
  for (int first = 0; first < taps.count(); first += kLanes<T>) {
    Vec<T> totals[kRank][kLanes<T>];
    const int points = std::min(kLanes<T>, taps.count() - first);
    for (int i = 0; i < kLanes<T>; ++i) {
      const int p = first + i;
      Vec<T> sums[kRank];
      // NaN for a point that has no place.
      PO_UNROLL for (int d = 0; d < kRank; ++d) sums[d] = splat(weights[p] * 0);
      for (int at = p; i < points && at < end; at += kBlock) {
        if (pixels[at] < 0) continue;
        const T *const pixel = x.data + pixels[at] * x.position, *const own =
                                                                     dy.data + p * dy.position;
        Vec<T> product{};
        for_each_vector<T>(channels, [&](i64 c, auto count) {
          product += load(own + c, count) * load(pixel + c, count);
        });
        PO_UNROLL for (int d = 0; d < kRank; ++d) sums[d] += weights[d * end + at] * product;
      }
      PO_UNROLL for (int d = 0; d < kRank; ++d) totals[d][i] = sums[d];
    }
    for (int d = 0; d < kRank; ++d) {
      sum_each<T>(totals[d]);
      store(slopes + d * kBlock + first, totals[d][0]);
    }
  }
}

}  // namespace po::grid
