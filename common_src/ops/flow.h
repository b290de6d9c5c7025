// Horn-Schunck optical flow.
//
// A step averages the flow (u, v), and then corrects it along the image's gradient (Ix, Iy):
//
//   t = (Ix * ubar + Iy * vbar + It) / denom,   u = ubar - Ix * t,   v = vbar - Iy * t.
//
// Both halves are symmetric, replicated edges included. So the flow's gradient (p, q) goes back
// through the same step with It = 0. With s for that step's t, each one adds
//
//   dIt -= s,   dIx -= t * p + s * u,   dIy -= t * q + s * v.
//
// The starting flow's gradient is the average of what is left after the first step.
#pragma once

#include "common_src/base.h"

namespace po::flow {

template <class V>
struct Brightness {
  V ix, iy, it, inverse;  // The last is 1 / denom.
};

template <class V>
struct Corrected {
  V u, v, t;
};

template <class V>
inline Corrected<V> correct(const Brightness<V>& b, V u, V v) {
  const V t = (b.ix * u + (b.iy * v + b.it)) * b.inverse;
  return {u - b.ix * t, v - b.iy * t, t};
}

// Of three rows: the sums of left + 2 * centre + right above and below, and left + right between.
template <class T, class V>
inline V average(V above, V sides, V below) {
  return (above + below + 2 * sides) * T(1.0 / 12);
}

inline i64 clamped(i64 i, i64 size) { return i < 0 ? 0 : i < size ? i : size - 1; }

// The derivative from the neighbours that `at(offset)` gives.
template <class T, class At>
inline auto slope(const At& at) {
  return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) * T(1.0 / 12);
}

// The adjoint of `slope` with replicated edges, at element i of a line.
template <class T>
inline T slope_adjoint(const T* line, i64 pitch, i64 i, i64 size) {
  if (i >= 2 && i + 2 < size) return -slope<T>([&](int o) { return line[(i + o) * pitch]; });
  T sum = 0;
  for (i64 j = clamped(i - 2, size); j <= clamped(i + 2, size); ++j) {
    sum += line[j * pitch] * slope<T>([&](int o) { return T(clamped(j + o, size) == i); });
  }
  return sum;
}

// Visits the states before each of `steps` steps, last first, while storing only about twice the
// root of that many: every `stride`th, and those between two of these.
struct Reversal {
  explicit Reversal(i64 steps) : steps(steps) {
    while (stride * stride < steps) ++stride;
    marks = (steps + stride - 1) / stride;
  }
  i64 slots() const { return marks + stride - 1; }

  // Slot 0 holds the first state. advance(from, to) takes one step between two slots, and
  // visit(step, slot) gets the state before that step.
  template <class Advance, class Visit>
  void run(const Advance& advance, const Visit& visit) const {
    const auto slot = [&](i64 i) { return i % stride ? marks + i % stride - 1 : i / stride; };
    for (i64 i = 1; i < steps; ++i) advance(slot(i - 1), slot(i));
    for (i64 i = steps - 1; i >= 0; --i) {
      if (i % stride == stride - 1 && i < steps - 1) {
        for (i64 j = i - stride + 2; j <= i; ++j) advance(slot(j - 1), slot(j));
      }
      visit(i, slot(i));
    }
  }

  i64 steps, stride = 1, marks;
};

}  // namespace po::flow

#ifndef __CUDACC_RTC__
#include <array>

#include "common_src/operation.h"

namespace po::flow {

struct Params {
  explicit Params(const Options& options)
      : alpha(options.real("alpha")),
        iterations(options.integer("iterations")),
        has_initial(options.flag("has_initial")) {}

  double alpha;
  i64 iterations;
  bool has_initial;
};

// The inputs that have a gradient.
enum Input { kFrame0, kFrame1, kInitialU, kInitialV, kInputs };

// Each input's gradient, from output(index) for those that the call wants, and otherwise null.
template <class T, class Output>
std::array<T*, kInputs> wanted_gradients(const po_call& call, const Output& output) {
  const OptionValues wanted = Options(call).values("wanted");
  std::array<T*, kInputs> gradients{};
  for (int i = 0; i < wanted.size(); ++i) gradients.at(wanted.integer(i)) = output(i);
  return gradients;
}

// Inputs: the frames, any starting u and v, and for the gradient those of the final u and v. Every
// output is like a frame.
inline void infer(const po_call& call) {
  const po_tensor& frame = call.inputs[0];
  require_type(frame, "frame0", frame.dtype, std::max<i64>(frame.ndim, 2));
  constexpr const char* kNames[] = {"frame0", "frame1", "initial u", "initial v"};
  const int named = Params(call).has_initial ? kInputs : kInitialU;
  Shape shape = frame;
  for (int i = 1; i < call.n_inputs; ++i) {
    shape = require_like(call.inputs[i], i < named ? kNames[i] : kUpstream, frame.dtype, shape);
  }
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, frame.dtype, shape);
}

PO_VALIDATION("horn_schunck", infer);
PO_VALIDATION("horn_schunck_grad", infer);

}  // namespace po::flow
#endif
