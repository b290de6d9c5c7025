// A complex FFT down a column of vectors, each lane its own transform.
//
// Frequencies stay in the order that decimation leaves them in, which a product of spectra does not
// mind, and the inverse retraces the steps. It is not divided by the length.
#pragma once

#include <cmath>
#include <vector>

#include "cpu_src/simd/vector.h"

namespace po::conv {

template <class T>
class Butterflies {
 public:
  struct Complex {
    Vec<T> re, im;

    PO_INLINE Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
    PO_INLINE Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
    // Times z, or its conjugate.
    template <bool kConjugate>
    PO_INLINE Complex turned(Complex z) const {
      if (kConjugate) return {re * z.re + im * z.im, im * z.re - re * z.im};
      return {re * z.re - im * z.im, im * z.re + re * z.im};
    }
  };

  // For lengths that divide `longest`, which has no prime factor above 5. An imaginary part is
  // `half` elements after its real one.
  Butterflies(i64 longest, i64 half) : half_(half), longest_(longest), roots_(2 * longest) {
    for (i64 i = 0; i < (longest & (longest - 1) ? longest : longest * 3 / 4); ++i) {
      const double angle = -2 * M_PI * i / longest;
      roots_[2 * i] = std::cos(angle), roots_[2 * i + 1] = std::sin(angle);
    }
  }

  PO_INLINE Complex get(const T* at) const { return {load(at), load(at + half_)}; }
  PO_INLINE void put(T* at, Complex z) const { store(at, z.re), store(at + half_, z.im); }

  // Depth first, so that a long column's parts come to fit the cache.
  template <bool kInverse>
  void column(T* data, i64 length, i64 step) const {
    constexpr i64 kShort = 64;
    if (length & (length - 1)) {
      return length % 3 == 0 ? odd_column<kInverse, 3>(data, length, step)
                             : odd_column<kInverse, 5>(data, length, step);
    }
    if (length > kShort) {
      if (!kInverse) stage<kInverse>(data, length, length, step);
      for (int i = 0; i < 4; ++i) column<kInverse>(data + i * length / 4 * step, length / 4, step);
      if (kInverse) stage<kInverse>(data, length, length, step);
      return;
    }
    const i64 least = __builtin_ctzl(length) % 2 ? 2 : 4;
    for (i64 size = kInverse ? least : length; least <= size && size <= length;
         size = kInverse ? size * 4 : size / 4) {
      stage<kInverse>(data, length, size, step);
    }
  }

 private:
  // Splits a transform into 3 or 5, around those parts' own.
  template <bool kInverse, int kRadix>
  void odd_column(T* data, i64 length, i64 step) const {
    constexpr int kPairs = kRadix / 2;
    const i64 part = length / kRadix, spread = longest_ / length;
    const auto root = [&](i64 angle) {
      const T* at = roots_.data() + 2 * angle * spread;
      return Complex{splat(at[0]), splat(at[1])};
    };
    Complex unit[kRadix];
    PO_UNROLL for (int k = 0; k < kRadix; ++k) unit[k] = root(k * part);
    for (int k = 0; kInverse && k < kRadix; ++k) column<true>(data + k * part * step, part, step);
    for (i64 j = 0; j < part; ++j) {
      Complex z[kRadix], y[kRadix];
      PO_UNROLL for (int k = 0; k < kRadix; ++k) {
        z[k] = get(data + (j + k * part) * step);
        if (kInverse && k) z[k] = z[k].template turned<true>(root(j * k));
      }
      y[0] = z[0];
      PO_UNROLL for (int k = 1; k <= kPairs; ++k) y[0] = y[0] + (z[k] + z[kRadix - k]);
      // Opposite frequencies share their cosine terms, and their sine terms differ in sign.
      PO_UNROLL for (int q = 1; q <= kPairs; ++q) {
        Complex cosines = z[0], sines{};
        PO_UNROLL for (int k = 1; k <= kPairs; ++k) {
          const Complex sum = z[k] + z[kRadix - k], gap = z[k] - z[kRadix - k];
          const Complex w = unit[k * q % kRadix];
          cosines = {cosines.re + w.re * sum.re, cosines.im + w.re * sum.im};
          sines = {sines.re - w.im * gap.im, sines.im + w.im * gap.re};
        }
        y[kInverse ? kRadix - q : q] = cosines + sines;
        y[kInverse ? q : kRadix - q] = cosines - sines;
      }
      PO_UNROLL for (int q = 0; q < kRadix; ++q) {
        if (!kInverse && q) y[q] = y[q].template turned<false>(root(j * q));
        put(data + (j + q * part) * step, y[q]);
      }
    }
    for (int k = 0; !kInverse && k < kRadix; ++k) column<false>(data + k * part * step, part, step);
  }

  // Splits each transform of `size` into four, or at size 2 finishes it.
  template <bool kInverse>
  void stage(T* data, i64 length, i64 size, i64 step) const {
    const i64 half = half_;
    const auto get = [=](const T* at) { return Complex{load(at), load(at + half)}; };
    const auto put = [=](T* at, Complex z) { store(at, z.re), store(at + half, z.im); };
    T* const end = data + length * step;
    if (size == 2) {
      for (T* p = data; p < end; p += 2 * step) {
        const Complex a = get(p), b = get(p + step);
        put(p, a + b), put(p + step, a - b);
      }
      return;
    }
    const i64 quarter = size / 4 * step, spread = longest_ / size;
    const auto butterflies = [&](i64 j, auto turns) __attribute__((always_inline)) {
      Complex roots[4];
      PO_UNROLL for (int k = 1; k < 4; ++k) {
        const T* root = roots_.data() + 2 * k * j * spread;
        roots[k] = {splat(root[0]), splat(root[1])};
      }
      const auto turn = [&](Complex z, int k) {
        return turns ? z.template turned<kInverse>(roots[k]) : z;
      };
      for (T* p = data + j * step; p < end; p += 4 * quarter) {
        Complex z[4];
        PO_UNROLL for (int k = 0; k < 4; ++k) z[k] = get(p + k * quarter);
        PO_UNROLL for (int k = 1; k < 4 * kInverse; ++k) z[k] = turn(z[k], k);
        const Complex even = z[0] + z[2], odd = z[1] + z[3], rest = z[0] - z[2],
                      cross = z[1] - z[3];
        const Complex minus{rest.re + cross.im, rest.im - cross.re},
            plus{rest.re - cross.im, rest.im + cross.re};
        z[0] = even + odd, z[1] = kInverse ? plus : minus, z[2] = even - odd,
        z[3] = kInverse ? minus : plus;
        PO_UNROLL for (int k = 1; k < 4 * !kInverse; ++k) z[k] = turn(z[k], k);
        PO_UNROLL for (int k = 0; k < 4; ++k) put(p + k * quarter, z[k]);
      }
    };
    butterflies(0, std::false_type{});
    for (i64 j = 1; j < size / 4; ++j) butterflies(j, std::true_type{});
  }

  const i64 half_, longest_;
  std::vector<T> roots_;
};

}  // namespace po::conv
