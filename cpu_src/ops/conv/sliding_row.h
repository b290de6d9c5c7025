// One row of a depthwise layer's output, with channels last, for the usual widths of a filter.
// Neighbouring outputs stay in registers together, so that they share each load.
#pragma once

#include "cpu_src/ops/conv/algorithm.h"

namespace po::conv {

// Offsets of a source that a target reads, and of the weight that it does so with.
struct Link {
  i64 source, tap;
};
struct Links {
  const Link *begin, *end;
};

template <class T>
struct DepthwiseRow {
  const WindowAxis& axis;
  i64 channels;
  Links rows;  // Of x and of w.
  const T *x, *w, *bias;
  Activation activation;
  T* y;
};

template <class T, int kTaps, int kStride>
void slide_along(const DepthwiseRow<T>& given) {
  constexpr int kOutputs = 8, kInputs = (kOutputs - 1) * kStride + kTaps;
  const WindowAxis& axis = given.axis;
  const i64 channels = given.channels;
  const Links rows = given.rows;
  const T *const x = given.x, *const w = given.w, *const bias = given.bias;
  for (i64 first = 0; first < axis.out; first += kOutputs) {
    const i64 start = axis.start(first), outputs = axis.out - first;
    const Range real = Range{-start, axis.in - start} & Range{0, (outputs - 1) * kStride + kTaps};
    const auto compute = [&](i64 c, auto count, auto is_inside) __attribute__((always_inline)) {
      Vec<T> sums[kOutputs];
      PO_UNROLL for (Vec<T>& sum : sums) sum = bias ? load(bias + c, count) : Vec<T>{};
      for (const Link* row = rows.begin; row < rows.end; ++row) {
        Vec<T> taps[kTaps];
        PO_UNROLL for (int t = 0; t < kTaps; ++t) taps[t] =
            load(w + row->tap + t * channels + c, count);
        const T* from = x + row->source + start * channels + c;
        PO_UNROLL for (int j = 0; j < kInputs; ++j, from += channels) {
          asm("" : "+r"(from));  // Keeps the compiler from giving each input a pointer of its own.
          if (!is_inside && (j < real.begin || j >= real.end)) continue;
          Vec<T> value = load(from, count);
          keep_in_register(value);
          PO_UNROLL for (int t = j % kStride; t < kTaps; t += kStride) {
            if (j >= t && (j - t) / kStride < kOutputs) sums[(j - t) / kStride] += value * taps[t];
          }
        }
      }
      // The furthest rows of x are new to the cache. These are the next tile's, in their order.
      const i64 ahead = kOutputs * (channels + c);
      for (const Link* row = std::max(rows.begin, rows.end - kStride); row < rows.end; ++row) {
        prefetch_strip<kOutputs * kStride>(x + row->source + (start + kTaps - kStride) * channels +
                                           ahead * kStride);
      }
      T* to = given.y + first * channels;
      prefetch_strip<kOutputs>(to + ahead);
      PO_UNROLL for (int i = 0; i < kOutputs; ++i, to += channels) {
        if (is_inside || i < outputs) store(to + c, activate<T>(sums[i], given.activation), count);
      }
    };
    const bool is_inside = real.begin <= 0 && real.end >= kInputs;
    i64 c = 0;
    for (; is_inside && c + kLanes<T> <= channels; c += kLanes<T>)
      compute(c, Whole{}, std::true_type{});
    for (; c < channels; c += kLanes<T>)
      compute(c, int(std::min<i64>(channels - c, kLanes<T>)), std::false_type{});
  }
}

template <class T>
using SlidingRow = void (*)(const DepthwiseRow<T>&);

// Null for any other window.
template <class T>
SlidingRow<T> sliding_row(const WindowAxis& axis) {
  if (axis.dilation != 1 || axis.stride > 2) return nullptr;
  if (axis.kernel == 3) return axis.stride == 1 ? slide_along<T, 3, 1> : slide_along<T, 3, 2>;
  if (axis.kernel == 5) return axis.stride == 1 ? slide_along<T, 5, 1> : slide_along<T, 5, 2>;
  return axis.kernel == 7 && axis.stride == 1 ? slide_along<T, 7, 1> : nullptr;
}

}  // namespace po::conv
