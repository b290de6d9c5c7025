// Maxima by other libraries' rules. Theano's gradient goes to every element that equals its
// window's maximum. pytensor-ml's Numba loop lets a NaN win only from a window's first tap.
#include "cpu_src/operation.h"
#include "cpu_src/ops/pool/problem.h"

namespace po::pool {
namespace {

// Calls body(input, output), with offsets into the arrays, for each real tap of each window of
// planes that come first. Before a plane's taps comes `prepare`, with its offset and size in x and
// in y.
template <class Prepare, class Body>
void for_each_tap(const Problem& problem, const Prepare& prepare, const Body& body) {
  const Window& w = problem.window;
  // There is no dilation, so a window is a range of inputs on each axis.
  std::vector<Range> inputs[kSpatialAxes];
  for (int d = 0; d < kSpatialAxes; ++d) {
    for (i64 o = 0; o < w[d].out; ++o) {
      inputs[d].push_back(w[d].inputs_of({o, o + 1}) & Range{0, w[d].in});
    }
  }
  const i64 in = volume(w, &WindowAxis::in), out = volume(w, &WindowAxis::out);
  const i64 planes = problem.planes(), together = ceil_div(1 << 12, in);
  parallel_for(ceil_div(planes, together), threads_for(4.0 * planes * in), [&](i64 task, int) {
    const Range some = piece(task, together, planes);
    for (i64 plane = some.begin; plane < some.end; ++plane) {
      prepare(plane * in, in, plane * out, out);
      i64 first = plane * out;
      for (const Range& slabs : inputs[0]) {
        for (const Range& rows : inputs[1]) {
          for_each_in({slabs, rows, Range{0, 1}}, [&](const i64* at) {
            const i64 row = plane * in + (at[0] * w[1].in + at[1]) * w[2].in;
            i64 output = first;
            for (const Range& columns : inputs[2]) {
              for (i64 c = columns.begin; c < columns.end; ++c) body(row + c, output);
              ++output;
            }
          });
          first += w[2].out;
        }
      }
    }
  });
}

// Without a branch, which could not be predicted.
template <class T>
PO_INLINE T kept_if(bool keep, T value) {
  return bit_cast<T>(bit_cast<Int<T>>(value) & -Int<T>{keep});
}

}  // namespace

template <class T>
void scatter_to_ties(const Problem& problem, const T* x, const T* y, const T* dy, T* dx) {
  for_each_tap(
      problem, [=](i64 at, i64 size, i64, i64) { std::fill_n(dx + at, size, 0); },
      [=](i64 i, i64 o) { dx[i] += kept_if(x[i] == y[o], dy[o]); });
}

template <class T>
void gather_ties(const Problem& problem, const T* x, const T* y, const T* values, T* sums) {
  for_each_tap(
      problem, [=](i64, i64, i64 at, i64 size) { std::fill_n(sums + at, size, 0); },
      [=](i64 i, i64 o) { sums[o] += kept_if(x[i] == y[o], values[i]); });
}

template <class T>
void pass_over_nan(const Problem& problem, const T* x, T* y, Positions positions) {
  const Window& w = problem.window;
  const i64 channels = problem.channels, pixels = volume(w, &WindowAxis::out);
  const i64 size = problem.batch * pixels * channels;
  constexpr i64 kStretch = 1 << 14;
  parallel_for(ceil_div(size, kStretch), threads_for(0.3 * size), [&](i64 task, int) {
    const Range part = piece(task, kStretch, size);
    int any = 0;
    for (i64 i = part.begin; i < part.end; ++i) any |= y[i] != y[i];
    for (i64 i = part.begin; any && i < part.end; ++i) {
      if (y[i] == y[i]) continue;
      const i64 pixel = i / channels % pixels;
      const i64 o[] = {pixel / w[2].out / w[1].out, pixel / w[2].out % w[1].out, pixel % w[2].out};
      const T* plane = x + i / channels / pixels * volume(w, &WindowAxis::in) * channels;
      i64 tap = 0;
      for_each_in({{{0, w[0].kernel}, {0, w[1].kernel}, {0, w[2].kernel}}}, [&](const i64* at) {
        i64 offset = 0;
        for (int d = 0; d < kSpatialAxes; ++d) {
          offset = offset * w[d].in + w[d].start(o[d]) + at[d] * w[d].dilation;
        }
        if (const T value = plane[offset * channels + i % channels]; tap == 0 || value > y[i]) {
          y[i] = value;
          if (positions.taps) positions.taps[i] = tap;
          if (positions.indices) positions.indices[i] = offset;
        }
        ++tap;
      });
    }
  });
}

#define PO_INSTANTIATE(T)                                                          \
  template void scatter_to_ties(const Problem&, const T*, const T*, const T*, T*); \
  template void gather_ties(const Problem&, const T*, const T*, const T*, T*);     \
  template void pass_over_nan(const Problem&, const T*, T*, Positions);
PO_INSTANTIATE(float)
PO_INSTANTIATE(double)

}  // namespace po::pool
