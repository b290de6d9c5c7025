// Turns the number of a position or of a tap into its place in the arrays of a convolution.
#pragma once

#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/conv.h"

namespace po::cuda {

// What a position or a tap adds to an element's offset in the source, and to its coordinates.
template <class I>
struct alignas(16) Source {
  Unsigned<I> offset, at[3];
};

// A coordinate that no other can bring back inside, and an offset that does not exist.
template <class I>
inline constexpr Unsigned<I> kFar = Unsigned<I>(1) << (8 * sizeof(I) - 2);
template <class I>
inline constexpr Unsigned<I> kNone = ~Unsigned<I>(0);

// Member m is target `target + m * target_step`. Its jth tap, `tap + j * tap_step`, reads the
// source at `source + m * source_step + j * tap_shift`.
template <class I>
struct Phase {
  I target, source, tap, taps;
};

template <class I>
PO_DEVICE Phase<I> phase_of(const ConvAxis<I>& axis, Direction direction, I number) {
  if (direction != Direction::kInput) return {0, -axis.before, 0, axis.kernel};
  for (I tap = 0; tap < lesser(axis.tap_step, axis.kernel); ++tap) {
    const I distance = number + axis.before - tap * axis.dilation;
    if (distance % axis.stride != 0) continue;
    return {number, distance / axis.stride, tap, (axis.kernel - 1 - tap) / axis.tap_step + 1};
  }
  return {number, 0, 0, 0};
}

// These two fill in a table's entry, and return its offset in the target or in the weights.

template <class T, class I>
PO_DEVICE Unsigned<I> decode_position(const Conv<T, I>& p, const Phase<I>* phase, I index,
                                      Source<I>& entry) {
  using U = Unsigned<I>;
  U offset = 0, other = 0;
  bool exists = true;
#pragma unroll
  for (int d = 2; d >= 0; --d) {
    const ConvAxis<I>& axis = p.axes[d];
    const I member = peel(index, axis.members);
    const I target = phase[d].target + member * axis.target_step;
    const U at = phase[d].source + member * axis.source_step;
    exists &= target < axis.target_size;
    entry.at[d] = at;
    offset += at * p.source.axes[d];
    other += target * p.target.axes[d];
  }
  entry.offset = offset + index * p.source.sample;
  if (exists && index < p.batch) return other + index * p.target.sample;
  entry.at[0] = kFar<I>;
  return kNone<I>;
}

template <class T, class I>
PO_DEVICE Unsigned<I> decode_tap(const Conv<T, I>& p, const Phase<I>* phase, I index, I count,
                                 Source<I>& entry) {
  using U = Unsigned<I>;
  if (index >= count) {
    entry = {0, {kFar<I>, 0, 0}};
    return kNone<I>;
  }
  // In the order of memory.
  I channel = p.channels_last ? peel(index, p.source_channels) : 0;
  U offset = 0, other = p.weights.origin;
#pragma unroll
  for (int d = 2; d >= 0; --d) {
    const I j = peel(index, phase[d].taps);
    const U at = j * p.axes[d].tap_shift;
    entry.at[d] = at;
    offset += at * p.source.axes[d];
    other += (phase[d].tap + j * p.axes[d].tap_step) * p.weights.axes[d];
  }
  channel += index;
  entry.offset = offset + channel * p.source.channel;
  return other + channel * p.weights.source_channel;
}

}  // namespace po::cuda
