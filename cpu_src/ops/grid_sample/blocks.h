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

// The next sample's image, which is fetched a little with each vector of taps. The processor cannot
// guess it from reads that follow a grid.
struct Lookahead {
  PO_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address += step), 0, 2);
  }

  std::uintptr_t address, step;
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
void sample_across_points(const Taps<T>& taps, View<const T> x, View<T> y, i64 channels,
                          Lookahead next) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int end = taps.corners() * kBlock;
  for (i64 c = 0; c < channels; ++c) {
    for_each_vector<T>(taps.count(), [&](i64 p, auto count) {
      Vec<T> sum{};
      for (i64 at = p; at < end; at += kBlock) {
        next.advance();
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
    for (i64 p = 0; p < points; ++p) {
      Vec<T> sums[N];
      PO_EACH(v) sums[v] = splat(weights[p] * 0);  // NaN for a point that has no place.
      for (i64 at = p; at < end; at += kBlock) {
        if (pixels[at] < 0) continue;
        const T* const pixel = x.data + pixels[at] * x.position + c;
        PO_EACH(v) sums[v] += weights[at] * load_strip<N>(pixel, v, count);
      }
      PO_EACH(v) store_strip<N>(y.data + p * y.position + c, v, sums[v], count);
    }
  });
}

// A read that overlaps a recent write has to wait. So the image's gradient takes a block's points
// in steps of kApart.
inline constexpr int kApart = 16, kTurns = kBlock / kApart;

// Adds to the image's gradient, N corners at a time. Points may share a pixel, so only the products
// are vectors, and each point's are then added by themselves.
template <int N, class T>
void spread_across_points(const Taps<T>& taps, View<T> dx, View<const T> dy, i64 channels, i64 size,
                          Lookahead next) {
  using V = Vec<T>;
  using I = Vec<Int<T>>;
  using Sum = typename VectorOf<T, N>::unaligned;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  const i64 points = taps.count(), end = taps.corners() * kBlock;
  const I last = splat<Int<T>>(size - N);
  alignas(kCacheLine) Int<T> targets[kBlock];
  alignas(kCacheLine) T products[N][kBlock];
  for (i64 c = 0; c < channels; ++c) {
    for (i64 row = 0; row < end; row += N * kBlock) {
      const Int<T>* const pixels = taps.pixels() + row;
      const T* const weights = taps.weights() + row;
      for_each_vector<T>(points, [&](i64 p, auto count) {
        const V upstream = load(dy.data + c * dy.channel + p, count);
        const I left = load(pixels + p);
        const V own = left < 0 ? V{} : load(weights + p) * upstream;
        // A point outside adds 0 to a pixel of its own, so that these sums do not form a chain.
        I spare = (lane_numbers<Int<T>>() + Int<T>(p)) * N;
        spare = (spare < last ? spare : last) * Int<T>(dx.position);
        if constexpr (N == 1) {
          store(targets + p, left < 0 ? spare : left), store(products[0] + p, own);
        } else {
          // At an edge, the pair moves inwards by a pixel.
          const I right = load(pixels + kBlock + p);
          const V other = right < 0 ? V{} : load(weights + kBlock + p) * upstream;
          store(targets + p,
                left < 0 ? (right < 0 ? spare : right) : (right < 0 ? left - 1 : left));
          const V first = left < 0 ? other : right < 0 ? V{} : own;
          const V second = left < 0 ? V{} : right < 0 ? own : other;
          store(products[0] + p, interleave<T, 1, 0>(first, second, lanes));
          store(products[1] + p, interleave<T, 1, 1>(first, second, lanes));
        }
      });
      T* const plane = dx.data + c * dx.channel;
      const auto add = [&](i64 p, int odd) {
        *reinterpret_cast<Sum*>(plane + targets[p]) +=
            *reinterpret_cast<const Sum*>(products[odd] + p - odd);
      };
      if (points == kBlock) {
        for (i64 i = 0; i < kApart; i += N) {
          PO_EACH(odd) {
            next.advance();
            PO_UNROLL for (int p = 0; p < kBlock; p += kApart) add(i + odd + p, odd);
          }
        }
      } else {
        for (i64 p = 0; p < points; ++p) add(p, p % N);
      }
    }
  }
}

template <class T>
void spread_across_channels(const Taps<T>& taps, View<T> dx, View<const T> dy, i64 channels) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int points = taps.count(), end = taps.corners() * kBlock;
  for_each_strip<T>(channels, [=](i64 c, auto vectors, auto count) {
    constexpr int N = vectors;
    for (i64 i = 0; i < kBlock; ++i) {
      const i64 p = i % kTurns * kApart + i / kTurns;
      if (p >= points) continue;
      Vec<T> upstream[N];
      PO_EACH(v) upstream[v] = load_strip<N>(dy.data + p * dy.position + c, v, count);
      for (i64 at = p; at < end; at += kBlock) {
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
                          T* slopes, Lookahead next) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int end = taps.corners() * kBlock;
  for_each_vector<T>(taps.count(), [&](i64 p, auto count) {
    Vec<T> sums[kRank] = {};
    for (i64 at = p; at < end; at += kBlock) {
      Vec<T> product{};
      for (i64 c = 0; c < channels; ++c) {
        next.advance();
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
                            T* slopes, Lookahead) {
  const Int<T>* const pixels = taps.pixels();
  const T* const weights = taps.weights();
  const int end = taps.corners() * kBlock;
  const int points = taps.count();
  // NaN for a point that has no place.
  for (i64 p = 0; p < points; p += kLanes<T>) {
    PO_UNROLL for (int d = 0; d < kRank; ++d) store(slopes + d * kBlock + p, load(weights + p) * 0);
  }
  for_each_strip<T>(channels, [=](i64 c, auto vectors, auto count) {
    constexpr int N = vectors;
    for (int first = 0; first < points; first += kLanes<T>) {
      Vec<T> totals[kRank][kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) {
        const i64 p = std::min(first + i, points - 1);
        Vec<T> upstream[N], sums[kRank] = {};
        PO_EACH(v) upstream[v] = load_strip<N>(dy.data + p * dy.position + c, v, count);
        for (i64 at = p; at < end; at += kBlock) {
          if (pixels[at] < 0) continue;
          const T* const pixel = x.data + pixels[at] * x.position + c;
          Vec<T> product = upstream[0] * load_strip<N>(pixel, 0, count);
          PO_UNROLL for (int v = 1; v < N; ++v) product +=
              upstream[v] * load_strip<N>(pixel, v, count);
          PO_UNROLL for (int d = 0; d < kRank; ++d) sums[d] += weights[d * end + at] * product;
        }
        PO_UNROLL for (int d = 0; d < kRank; ++d) totals[d][i] = sums[d];
      }
      for (int d = 0; d < kRank; ++d) {
        sum_each<T>(totals[d]);
        store(slopes + d * kBlock + first, load(slopes + d * kBlock + first) + totals[d][0]);
      }
    }
  });
}

}  // namespace po::grid
