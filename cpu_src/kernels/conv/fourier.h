// A complex FFT over three axes whose lengths are powers of two, or 3 or 5 times one.
//
// Butterflies work on whole vectors, down columns. So the last axis is transformed after a
// transposition. Frequencies stay in the order that decimation leaves them in, which a product of
// spectra does not mind, and the inverse retraces the steps.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "common/copy.h"
#include "common/simd.h"
#include "common/tiling.h"
#include "core/threads.h"

namespace po::conv {

// A signal is [slot][z][y][x], and its spectrum [x][slot][z][y], each with padded rows, and the
// imaginary parts `half()` after the real ones. Slots are independent; they only fill the vectors.
template <class T>
class Fourier {
 public:
  // The last length, and the product of the others, must be multiples of the vector's.
  explicit Fourier(const Extent& lengths)
      : lengths_(lengths),
        rows_(lengths[0] * lengths[1] * lengths[2]),
        pitch_(lengths[3] | lanes),
        turned_pitch_(rows_ | lanes),
        half_(std::max(rows_ * pitch_, lengths[3] * turned_pitch_) | lanes),
        longest_(std::lcm(std::lcm(lengths[1], lengths[2]), lengths[3])),
        roots_(2 * longest_) {
    for (i64 i = 0; i < (odd_part(longest_) > 1 ? longest_ : longest_ * 3 / 4); ++i) {
      const double angle = -2 * M_PI * i / longest_;
      roots_[2 * i] = std::cos(angle), roots_[2 * i + 1] = std::sin(angle);
    }
  }

  i64 half() const { return half_; }
  i64 size() const { return 2 * half_; }
  Extent strides() const {
    return {lengths_[1] * lengths_[2] * pitch_, lengths_[2] * pitch_, pitch_, 1};
  }

  // Both destroy their input. The inverse is not divided by the number of points. `threads` are
  // for a transform that has no others beside it.
  void forward(T* signal, T* spectrum, int threads = 1) const {
    along_rows<false>(signal, 1, threads), along_rows<false>(signal, 2, threads);
    for_each_column(rows_, threads, [&](i64 row) {
      for (const i64 part : {i64{0}, half_}) {
        transpose(spectrum + part + row, turned_pitch_, signal + part + row * pitch_, pitch_, lanes,
                  lengths_[3]);
      }
      column<false>(spectrum + row, lengths_[3], turned_pitch_);
    });
  }

  void inverse(T* spectrum, T* signal, int threads = 1) const {
    for_each_column(rows_, threads, [&](i64 row) {
      column<true>(spectrum + row, lengths_[3], turned_pitch_);
      for (const i64 part : {i64{0}, half_}) {
        transpose(signal + part + row * pitch_, pitch_, spectrum + part + row, turned_pitch_,
                  lengths_[3], lanes);
      }
    });
    along_rows<true>(signal, 2, threads), along_rows<true>(signal, 1, threads);
  }

  // sum (+)= a * conj(b), which is the spectrum of a correlation.
  void add_product(T* sum, const T* a, const T* b, bool add) const {
    for (i64 x = 0; x < lengths_[3]; ++x) {
      for (i64 i = x * turned_pitch_; i < x * turned_pitch_ + rows_; i += lanes) {
        const Complex product = get(a + i).template turned<true>(get(b + i));
        put(sum + i, add ? get(sum + i) + product : product);
      }
    }
  }

 private:
  static constexpr i64 lanes = kLanes<T>;

  static i64 odd_part(i64 length) { return length >> __builtin_ctzl(length); }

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

  PO_INLINE Complex get(const T* at) const { return {load(at), load(at + half_)}; }
  PO_INLINE void put(T* at, Complex z) const { store(at, z.re), store(at + half_, z.im); }

  template <class Body>
  static void for_each_column(i64 width, int threads, const Body& body) {
    if (threads > 1) {
      return parallel_for(width / lanes, threads, [&](i64 i, int) { body(i * lanes); });
    }
    for (i64 x = 0; x < width; x += lanes) body(x);
  }

  template <bool kInverse>
  void along_rows(T* signal, int d, int threads) const {
    const i64 step = strides()[d], length = lengths_[d];
    for (i64 block = 0; length > 1 && block < rows_ * pitch_; block += length * step) {
      for (i64 row = block; row < block + step; row += pitch_) {
        for_each_column(lengths_[3], threads,
                        [&](i64 x) { column<kInverse>(signal + row + x, length, step); });
      }
    }
  }

  // Depth first, so that a long column's parts come to fit the cache.
  template <bool kInverse>
  void column(T* data, i64 length, i64 step) const {
    constexpr i64 kShort = 64;
    if (const i64 radix = odd_part(length); radix > 1) {
      return radix == 3 ? odd_column<kInverse, 3>(data, length, step)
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

  // One stage by the definition, around transforms of a power of two.
  template <bool kInverse, int kRadix>
  void odd_column(T* data, i64 length, i64 step) const {
    const i64 part = length / kRadix;
    const auto turn = [&](Complex z, i64 angle) {
      const T* root = roots_.data() + 2 * angle * (longest_ / length);
      return z.template turned<kInverse>({splat(root[0]), splat(root[1])});
    };
    for (int k = 0; kInverse && k < kRadix; ++k) column<true>(data + k * part * step, part, step);
    for (i64 j = 0; j < part; ++j) {
      Complex z[kRadix];
      for (int k = 0; k < kRadix; ++k) {
        z[k] = get(data + (j + k * part) * step);
        if (kInverse) z[k] = turn(z[k], j * k);
      }
      for (int q = 0; q < kRadix; ++q) {
        Complex sum = z[0];
        for (int k = 1; k < kRadix; ++k) sum = sum + turn(z[k], k * q % kRadix * part);
        put(data + (j + q * part) * step, kInverse ? sum : turn(sum, j * q));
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

  const Extent lengths_;
  const i64 rows_, pitch_, turned_pitch_, half_, longest_;
  std::vector<T> roots_;
};

}  // namespace po::conv
