// Convolutions of signals that a layer's kernels would do badly.
#pragma once

#include "common/operation.h"
#include "convolve/plan.h"

namespace po::convolve {

// For few products. Vectors run along the outputs, or along the taps where those are more.
// No padding is multiplied.
template <class T>
void along_rows(const Plan& plan, const T* image, const T* filter, T* result) {
  const Sizes& s = plan.sizes;
  const i64 in = s.in[1], taps = s.taps[1], out = s.out[1];
  std::fill_n(result, plan.result_size(), 0);
  for (i64 pair = 0; pair < plan.planes() * s.channels; ++pair) {
    const i64 plane = pair / s.channels, c = pair % s.channels;
    const T* const x = image + (plane / s.filters * s.channels + c) * in;
    const T* const w = filter + (plane % (s.groups * s.filters) * s.channels + c) * taps;
    T* const y = result + plane * out;
    if (!s.full && out < taps) {
      const Buffer<T> turned = s.flip ? Buffer<T>(taps) : Buffer<T>();
      if (s.flip) std::reverse_copy(w, w + taps, turned.get());
      const T* const v = s.flip ? turned.get() : w;
      for (i64 i = 0; i < out; ++i) {
        Vec<T> sum{};
        for_each_vector<T>(
            taps, [&](i64 j, auto count) { sum += load(x + i + j, count) * load(v + j, count); });
        y[i] += sum_lanes<T>(sum);
      }
      continue;
    }
    for (i64 j = 0; j < taps; ++j) {
      const T weight = w[s.flip ? taps - 1 - j : j], *const from = x + (s.full ? 0 : j);
      T* const to = y + (s.full ? taps - 1 - j : 0);
      for (i64 i = 0, count = s.full ? in : out; i < count; ++i) to[i] += weight * from[i];
    }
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
