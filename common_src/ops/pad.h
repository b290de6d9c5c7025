// Padding of the spatial axes, and its gradient.
#pragma once

#include "common_src/base.h"

namespace po::pad {

enum class Mode { kZeros, kReflect, kReplicate, kCircular };

// `in` elements, which start at `before` among the `out` padded ones.
template <class I>
struct Axis {
  // The input that an output copies, or -1 for a zero.
  I source(I o) const {
    const I i = o - before;
    if (i >= 0 && i < in) return i;
    if (mode == Mode::kZeros) return -1;
    if (mode == Mode::kReplicate) return i < 0 ? 0 : in - 1;
    const I phase = wrapped(i);
    return phase < in ? phase : period() - phase;
  }

  // Calls visit(o) for each output that copies an input.
  template <class Visit>
  void for_each_copy(I i, const Visit& visit) const {
    I first = i + before, last = first, step = 1, mirror = out;
    if (mode == Mode::kReplicate) {
      if (i == 0) first = 0;
      if (i == in - 1) last = out - 1;
    } else if (mode != Mode::kZeros) {
      first = wrapped(first), last = out - 1, step = period();
      if (mode == Mode::kReflect && i > 0 && i < in - 1) mirror = wrapped(before - i);
    }
    for (I o = first; o <= last; o += step) visit(o);
    for (I o = mirror; o < out; o += step) visit(o);
  }

  I period() const { return mode == Mode::kReflect && in > 1 ? 2 * (in - 1) : in; }
  // Modulo the period. Only padding that is longer than the data needs the slow division.
  I wrapped(I i) const {
    if (i < -period() || i >= period()) i %= period();
    return i < 0 ? i + period() : i;
  }

  Mode mode;
  I in, out, before;
};

}  // namespace po::pad

#ifndef __CUDACC_RTC__
#include "common_src/ops/spatial_map.h"

namespace po::pad {

inline constexpr const char* kModeNames[] = {"zeros", "reflect", "replicate", "circular"};

struct Params {
  explicit Params(const Options& options)
      : mode(options.choice<Mode>("mode", kModeNames)), before_(options.values("before")) {}

  // "half" or "all" of the padding may come before, where its amount is only known at the call.
  i64 before(int axis, i64 in, i64 out) const {
    if (!before_.is_text(0)) return before_.integer(axis);
    return same_text(before_.text(0), "half") ? (out - in) / 2 : out - in;
  }

  template <class I = i64>
  Axis<I> axis(const SpatialMap& map, int d) const {
    const int own = d - (kSpatialAxes - map.rank);
    return {mode, I(map.in[d]), I(map.out[d]), I(own < 0 ? 0 : before(own, map.in[d], map.out[d]))};
  }

  Mode mode;

 private:
  OptionValues before_;
};

inline void infer(const po_call& call) {
  const Params params(call);
  infer_spatial_map(call, [&](int axis, i64 in, i64 out) {
    if (params.mode != Mode::kZeros) require_nonempty_axis(axis, in);
    if (!known(in) || !known(out)) return;
    if (const OptionValues amounts = Options(call).values("amounts"); amounts.size()) {
      require(in + amounts.integer(axis) == out, "x must have size ", out - amounts.integer(axis),
              " on spatial axis ", axis, ", got ", in);
    }
    const i64 before = params.before(axis, in, out);
    require(before >= 0 && in + before <= out, "the padded array must hold x, but on spatial axis ",
            axis, " it has size ", out, " and x has size ", in);
  });
}

PO_VALIDATION("pad", infer);

}  // namespace po::pad
#endif
