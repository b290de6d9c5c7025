// Convolutions of signals that a layer's kernels would do badly.
#pragma once

#include "common_src/ops/convolve/plan.h"
#include "cpu_src/operation.h"

namespace po::convolve {

// y[i] += the sum of x[i + j] * w[j * step] over the taps j, with vectors along the outputs.
template <class T>
void add_windows(T* y, i64 outputs, const T* x, const T* w, i64 step, i64 taps) {
  for_each_strip<T>(outputs, [&](i64 i, auto vectors, auto count) {
    constexpr int N = decltype(vectors)::value;
    Vec<T> sums[N];
    PO_EACH(v) sums[v] = load_strip<N>(y + i, v, count);
    for (i64 j = 0; j < taps; ++j) {
      const Vec<T> weight = splat(w[j * step]);
      PO_EACH(v) sums[v] += weight * load_strip<N>(x + i + j, v, count);
    }
    PO_EACH(v) store_strip<N>(y + i, v, sums[v], count);
  });
}

// The same for a step of 1, with vectors along the taps.
template <class T>
void add_dots(T* y, i64 outputs, const T* x, const T* w, i64 taps) {
  constexpr int N = kStrip;
  for (i64 i = 0; i < outputs; i += N) {
    Vec<T> sums[N] = {};
    for_each_vector<T>(taps, [&](i64 j, auto count) {
      const Vec<T> weights = load(w + j, count);
      PO_EACH(v) sums[v] += load(x + std::min(i + v, outputs - 1) + j, count) * weights;
    });
    PO_EACH(v) if (i + v < outputs) y[i + v] += sum_lanes<T>(sums[v]);
  }
}

// The outputs at either end of a "full" one, which only some taps reach.
template <class T>
void add_ends(T* y, const T* x, i64 in, const T* w, i64 step, i64 taps) {
  for (i64 j = 0; j < taps; ++j) {
    const T weight = w[j * step];
    T* const to = y + (taps - 1 - j);
    for (i64 i = 0; i < j; ++i) to[i] += weight * x[i];
    for (i64 i = in - (taps - 1 - j); i < in; ++i) to[i] += weight * x[i];
  }
}

// For few products. No padding is multiplied.
template <class T>
void along_rows(const Plan& plan, const T* image, const T* filter, T* result) {
  const Sizes& s = plan.sizes;
  const i64 in = s.in[1], taps = s.taps[1], out = s.out[1];
  const bool dots = !s.full && out < taps;
  const Buffer<T> turned = dots && s.flip ? Buffer<T>(taps) : Buffer<T>();
  std::fill_n(result, plan.result_size(), 0);
  for (i64 pair = 0; pair < plan.planes() * s.channels; ++pair) {
    const i64 plane = pair / s.channels, c = pair % s.channels;
    const T* const x = image + (plane / s.filters * s.channels + c) * in;
    const T* const w = filter + (plane % (s.groups * s.filters) * s.channels + c) * taps;
    T* const y = result + plane * out;
    if (dots) {
      if (s.flip) std::reverse_copy(w, w + taps, turned.get());
      add_dots(y, out, x, s.flip ? turned.get() : w, taps);
      continue;
    }
    const T* const first = s.flip ? w + taps - 1 : w;
    const i64 step = s.flip ? -1 : 1;
    add_windows(y + (s.full ? taps - 1 : 0), in - taps + 1, x, first, step, taps);
    if (s.full) add_ends(y, x, in, first, step, taps);
  }
}

// For a "full" one of two long signals, where half of a layer's products would be with padding. A
// block of outputs stays in registers, and visits only the taps that reach it.
template <class T>
void by_overlap(const Plan& plan, const T* image, const T* filter, T* result) {
  constexpr int N = 8;
  // Sums start afresh after this many taps, which keeps their rounding small.
  constexpr i64 kBlock = N * kLanes<T>, kTaps = 1024;
  const Sizes& s = plan.sizes;
  const i64 in = s.in[1], taps = s.taps[1], out = s.out[1], pitch = in + 2 * kBlock;
  const Buffer<T> padded(s.samples * s.groups * pitch);
  std::fill_n(padded.get(), s.samples * s.groups * pitch, 0);
  for (i64 row = 0; row < s.samples * s.groups; ++row) {
    std::copy_n(image + row * in, in, padded.get() + row * pitch + kBlock);
  }
  const i64 blocks = ceil_div(out, kBlock), step = s.flip ? -1 : 1;
  parallel_for(
      plan.planes() * blocks, threads_for(plan.products / kLanes<T> / 2), [&](i64 task, int) {
        const i64 plane = task / blocks, first = task % blocks * kBlock, left = first - (taps - 1);
        const T* const x = padded.get() + plane / s.filters * pitch + kBlock;
        const T* const w = filter + plane % (s.groups * s.filters) * taps + s.flip * (taps - 1);
        T totals[kBlock] = {};
        for (i64 j = std::max<i64>(0, -left - kBlock + 1), end = std::min(taps, in - left);
             j < end;) {
          Vec<T> sums[N] = {};
          for (const i64 stop = std::min(end, j + kTaps); j < stop; ++j) {
            const Vec<T> weight = splat(w[j * step]);
            PO_EACH(v) sums[v] += weight * load(x + (left + j) + v * kLanes<T>);
          }
          PO_EACH(v) store(totals + v * kLanes<T>, load(totals + v * kLanes<T>) + sums[v]);
        }
        std::copy_n(totals, std::min(kBlock, out - first), result + plane * out + first);
      });
}

}  // namespace po::convolve
