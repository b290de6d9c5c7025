// A complex FFT over three axes whose lengths are powers of two, or 3 or 5 times one.
//
// Butterflies work down columns, so the last axis is transformed after a transposition.
#pragma once

#include <numeric>

#include "cpu_src/ops/conv/butterflies.h"
#include "cpu_src/runtime/threads.h"
#include "cpu_src/runtime/tiling.h"
#include "cpu_src/simd/copy.h"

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
        fft_(std::lcm(std::lcm(lengths[1], lengths[2]), lengths[3]), half_) {}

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
      fft_.template column<false>(spectrum + row, lengths_[3], turned_pitch_);
    });
  }

  void inverse(T* spectrum, T* signal, int threads = 1) const {
    for_each_column(rows_, threads, [&](i64 row) {
      fft_.template column<true>(spectrum + row, lengths_[3], turned_pitch_);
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
        const auto product = fft_.get(a + i).template turned<true>(fft_.get(b + i));
        fft_.put(sum + i, add ? fft_.get(sum + i) + product : product);
      }
    }
  }

 private:
  static constexpr i64 lanes = kLanes<T>;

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
        for_each_column(lengths_[3], threads, [&](i64 x) {
          fft_.template column<kInverse>(signal + row + x, length, step);
        });
      }
    }
  }

  const Extent lengths_;
  const i64 rows_, pitch_, turned_pitch_, half_;
  const Butterflies<T> fft_;
};

}  // namespace po::conv
