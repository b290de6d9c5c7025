// Walks from an output to its inputs, and back.
#pragma once

#include "cuda_src/device/common.cuh"
#include "cuda_src/device/window.h"

namespace po::cuda {

enum class Side { kIn, kOut };

template <class I>
struct Place {
  I outer, at[3], inner;
  I offset;  // Within the `outer` block.
};

template <Side side, class I>
PO_DEVICE Place<I> locate(const Slide<I>& slide, I index) {
  Place<I> place;
  I rest = index;
  place.inner = peel(rest, slide.inner);
#pragma unroll
  for (int d = 2; d >= 0; --d) {
    place.at[d] = peel(rest, side == Side::kIn ? slide.axes[d].in : slide.axes[d].out);
  }
  place.outer = rest;
  place.offset = index - rest * (side == Side::kIn ? slide.in_block : slide.out_block);
  return place;
}

template <class I>
struct Span {
  I begin, end;
  PO_DEVICE I size() const { return greater<I>(end - begin, 0); }
};

template <class I>
PO_DEVICE I start_of(const Axis<I>& axis, I o) {
  return o * axis.stride.value - axis.before;
}

// The taps of output o that fall on the inputs [low, high).
template <class I>
PO_DEVICE Span<I> taps_within(const Axis<I>& axis, I o, I low, I high) {
  const I start = start_of(axis, o);
  return {ceil_div(greater<I>(low - start, 0), axis.dilation),
          lesser(ceil_div(greater<I>(high - start, 0), axis.dilation), axis.kernel)};
}

template <class I>
PO_DEVICE Span<I> real_taps(const Axis<I>& axis, I o) {
  return taps_within<I>(axis, o, 0, axis.in.value);
}

// Calls body(the input's offset in its plane, the tap's number) in row-major order. The number
// wraps in an enormous window, where nothing uses it.
template <class I, class Body>
PO_DEVICE void for_each_input(const Slide<I>& slide, const I (&o)[3], const Body& body) {
  using U = Unsigned<I>;
  const Axis<I>&z = slide.axes[0], &y = slide.axes[1], &x = slide.axes[2];
  const Span<I> tz = real_taps(z, o[0]), ty = real_taps(y, o[1]), tx = real_taps(x, o[2]);
#pragma unroll 1
  for (I a = tz.begin; a < tz.end; ++a) {
    const I slab = (start_of(z, o[0]) + a * z.dilation.value) * y.in.value;
#pragma unroll 1
    for (I b = ty.begin; b < ty.end; ++b) {
      const I row = (slab + start_of(y, o[1]) + b * y.dilation.value) * x.in.value;
      const U taps = (U(a) * y.kernel + b) * x.kernel;
#pragma unroll 1
      for (I c = tx.begin; c < tx.end; ++c) {
        body(row + (start_of(x, o[2]) + c * x.dilation.value), taps + c);
      }
    }
  }
}

// Calls body(o, tap) for the outputs that read input i of one axis.
template <class I, class Body>
PO_DEVICE void for_each_reader(const Axis<I>& axis, I i, const Body& body) {
  const I padded = i + axis.before, reach = (axis.kernel - 1) * axis.dilation.value;
  const I end = lesser<I>(padded / axis.stride + 1, axis.out.value);
#pragma unroll 1
  for (I o = ceil_div(greater<I>(padded - reach, 0), axis.stride); o < end; ++o) {
    I tap = padded - o * axis.stride.value;
    if (axis.dilation.value == 1 || peel(tap, axis.dilation) == 0) body(o, tap);
  }
}

// Calls body(the output's offset in its plane, the tap's number, the output's coordinates).
template <class I, class Body>
PO_DEVICE void for_each_output(const Slide<I>& slide, const I (&i)[3], const Body& body) {
  using U = Unsigned<I>;
  const Axis<I>&z = slide.axes[0], &y = slide.axes[1], &x = slide.axes[2];
  for_each_reader(z, i[0], [&](I oz, I a) {
    for_each_reader(y, i[1], [&](I oy, I b) {
      for_each_reader(x, i[2], [&](I ox, I c) {
        const I o[3] = {oz, oy, ox};
        body((oz * y.out.value + oy) * x.out.value + ox, (U(a) * y.kernel + b) * x.kernel + c, o);
      });
    });
  });
}

// The kRepeats samples or planes of a thread. Past the last one, reads repeat it.
template <class I>
struct Repeats {
  PO_DEVICE Repeats(I group, I total) : first(group * kRepeats), count(total - first) {}
  PO_DEVICE I operator[](int r) const { return first + lesser<I>(r, count - 1); }
  I first, count;
};

#define PO_EACH_REPEAT(r) _Pragma("unroll") for (int r = 0; r < kRepeats; ++r)

}  // namespace po::cuda
