// Vectors as wide as the instruction set being compiled for, on the vector extensions
// of GCC and Clang. Intrinsics appear only where those have no equivalent.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu_src/runtime/memory.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define PO_INLINE inline __attribute__((always_inline))
#define PO_UNROLL _Pragma("GCC unroll 32")
// Over the N vectors of a strip.
#define PO_EACH(v) PO_UNROLL for (int v = 0; v < N; ++v)

namespace po {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
// The signed integer as wide as T, which is also what comparing two vectors gives.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, i64>;

template <class To, class From>
PO_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
PO_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// 0, 1, 2, ...
template <class T, int Lanes = kLanes<T>>
PO_INLINE auto lane_numbers() {
  typename VectorOf<T, Lanes>::type numbers{};
  PO_UNROLL for (int i = 0; i < Lanes; ++i) numbers[i] = i;
  return numbers;
}

template <class T>
PO_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, kLanes<T>>::unaligned*>(from);
}

template <class T>
PO_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T, kLanes<T>>::unaligned*>(to) = value;
}

// The first `count` lanes, 0 <= count <= kLanes; the rest are zero and are not read.
template <class T>
PO_INLINE Vec<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, from);
#elif defined(__AVX2__)
  const auto mask = bit_cast<__m256i>(lane_numbers<Int<T>>() < count);
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, mask);
  if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, mask);
#else
  if (count == kLanes<T>) return load(from);
  Vec<T> value{};
  PO_UNROLL for (int i = 0; i < kLanes<T> - 1; ++i) value[i] = i < count ? from[i] : 0;
  return value;
#endif
}

template <class T>
PO_INLINE void store(T* to, Vec<T> value, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, value);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, mask, value);
#else
  if (count == kLanes<T>) return store(to, value);
#if defined(__AVX2__)
  const auto mask = bit_cast<__m256i>(lane_numbers<Int<T>>() < count);
  if constexpr (sizeof(T) == 4) _mm256_maskstore_ps(to, mask, value);
  if constexpr (sizeof(T) == 8) _mm256_maskstore_pd(to, mask, value);
#else
  PO_UNROLL for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) to[i] = value[i];
  }
#endif
#endif
}

// Stands for a `count` of every lane, and needs no mask.
struct Whole {};

template <class T>
PO_INLINE Vec<T> load(const T* from, Whole) {
  return load(from);
}

template <class T>
PO_INLINE void store(T* to, Vec<T> value, Whole) {
  store(to, value);
}

// Calls body(offset, count) for each vector of a row, with a count for load and store.
template <class T, class Body>
PO_INLINE void for_each_vector(i64 length, const Body& body) {
  i64 offset = 0;
  for (; offset + kLanes<T> <= length; offset += kLanes<T>) body(offset, Whole{});
  if (offset < length) body(offset, static_cast<int>(length - offset));
}

// Copies without reading the cache lines that it replaces whole.
template <class T>
void copy_past_cache(T* to, const T* from, i64 size) {
  const i64 head =
      std::min<i64>(size, -reinterpret_cast<std::uintptr_t>(to) % kCacheLine / sizeof(T));
  const i64 end = size - (size - head) % (kCacheLine / sizeof(T));
  std::copy(from, from + head, to);
  std::copy(from + end, from + size, to + end);
  for (i64 i = head; i < end; i += kLanes<T>) {
#if defined(__AVX512F__)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + i), bit_cast<__m512i>(load(from + i)));
#elif defined(__AVX2__)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), bit_cast<__m256i>(load(from + i)));
#else
    store(to + i, load(from + i));
#endif
  }
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Four independent vectors hide the latency of a multiply-add.
inline constexpr int kStrip = 4;

// Calls body(column, vectors, count) for strips of up to kStrip vectors; `vectors` is a
// compile-time constant, and the last vector has `count` lanes.
template <class T, class Body>
PO_INLINE void for_each_strip(i64 width, const Body& body) {
  constexpr int lanes = kLanes<T>;
  i64 column = 0;
  for (; width - column > kStrip * lanes; column += kStrip * lanes) {
    body(column, std::integral_constant<int, kStrip>{}, Whole{});
  }
  const int rest = width - column, count = (rest - 1) % lanes + 1;
  switch ((rest - 1) / lanes) {
    case 0:
      return body(column, std::integral_constant<int, 1>{}, count);
    case 1:
      return body(column, std::integral_constant<int, 2>{}, count);
    case 2:
      return body(column, std::integral_constant<int, 3>{}, count);
    default:
      return body(column, std::integral_constant<int, 4>{}, count);
  }
}

template <int N, class T, class Count>
PO_INLINE Vec<T> load_strip(const T* row, int v, Count count) {
  return v + 1 < N ? load(row + v * kLanes<T>) : load(row + v * kLanes<T>, count);
}

template <int N, class T, class Count>
PO_INLINE void store_strip(T* row, int v, Vec<T> value, Count count) {
  v + 1 < N ? store(row + v * kLanes<T>, value) : store(row + v * kLanes<T>, value, count);
}

// Asks for a strip's cache lines. The address may lie outside any array.
template <int N, class T>
PO_INLINE void prefetch_strip(const T* row) {
  PO_UNROLL for (int byte = 0; byte < N * kVectorBytes; byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + byte);
  }
}

// One load for several products, where the compiler would fold a load into each.
template <class V>
PO_INLINE void keep_in_register([[maybe_unused]] V& value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
}

// a > b ? a : b, in one instruction.
template <class V>
PO_INLINE V greater_of(V a, V b) {
#if defined(__AVX512F__)
  // The masked forms, because GCC 12 warns about its own header in the plain ones.
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_mask_max_ps(a, -1, a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_mask_max_pd(a, -1, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_max_pd(a, b);
#endif
  return a > b ? a : b;
}

template <class T>
PO_INLINE Vec<T> square_root(Vec<T> x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_sqrt_ps(x, -1, x);
  if constexpr (sizeof(T) == 8) return _mm512_mask_sqrt_pd(x, -1, x);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_sqrt_ps(x);
  if constexpr (sizeof(T) == 8) return _mm256_sqrt_pd(x);
#else
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

#ifdef __SSE2__
// To 11 bits or more.
PO_INLINE Vec<float> estimate_rsqrt(Vec<float> x) {
#if defined(__AVX512F__)
  return _mm512_mask_rsqrt14_ps(x, -1, x);
#elif defined(__AVX2__)
  return _mm256_rsqrt_ps(x);
#else
  return _mm_rsqrt_ps(x);
#endif
}
#endif

// Whether a <= b in every lane, which a NaN makes false.
template <class T>
PO_INLINE bool all_at_most(Vec<T> a, Vec<T> b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return !_mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ);
  if constexpr (sizeof(T) == 8) return !_mm512_cmp_pd_mask(a, b, _CMP_NLE_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(bit_cast<__m256i>(a <= b)) == -1;
#else
  const auto halves = bit_cast<Vec<i64>>(a <= b);
  return (halves[0] & halves[1]) == -1;
#endif
}

template <class T>
PO_INLINE double sum_lanes(Vec<T> value) {
  double lanes[kLanes<T>];
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) lanes[i] = value[i];
  PO_UNROLL for (int half = kLanes<T> / 2; half > 0; half /= 2) {
    PO_UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// The even (Odd = 0) or odd blocks of `Size` lanes, from a and b in turn.
template <class T, int Size, int Odd, int... I>
PO_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (I + (I & Size ? kLanes<T> - Size : 0) + Odd * Size)...);
#else
  return __builtin_shuffle(a, b,
                           Vec<Int<T>>{(I + (I & Size ? kLanes<T> - Size : 0) + Odd * Size)...});
#endif
}

// Combines all the lanes, and leaves the result in each.
template <class T, int Size = kLanes<T> / 2, class Combine>
PO_INLINE Vec<T> across_lanes(Vec<T> x, const Combine& combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  x = combine(interleave<T, Size, 0>(x, x, lanes), interleave<T, Size, 1>(x, x, lanes));
  if constexpr (Size > 1) x = across_lanes<T, Size / 2>(x, combine);
  return x;
}

// Transposes a square of vectors, by swapping off-diagonal blocks of each size. The compiler can
// drop the most work for unused results if large blocks go first, and for rows of zeros if last.
template <class T, bool kLargeFirst = true, int Size = kLanes<T> / 2>
PO_INLINE void transpose_square(Vec<T>* rows) {
  if constexpr (Size > 1 && !kLargeFirst) transpose_square<T, false, Size / 2>(rows);
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i & Size) continue;
    const Vec<T> a = rows[i], b = rows[i + Size];
    rows[i] = interleave<T, Size, 0>(a, b, lanes);
    rows[i + Size] = interleave<T, Size, 1>(a, b, lanes);
  }
  if constexpr (Size > 1 && kLargeFirst) transpose_square<T, true, Size / 2>(rows);
}

}  // namespace po
