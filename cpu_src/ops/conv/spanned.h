// An axis that the filter spans has one output, and is summed over just as the channels are.
// Treated as channels, it costs the input gradient no products with padding.
#pragma once

#include "common_src/ops/conv.h"
#include "cpu_src/simd/copy.h"

namespace po::conv {

// The same problem on the same arrays, with such leading axes joined to the input's channels.
// If that changes it, it does not flip: the caller has to reverse each filter.
inline Problem with_spanned_axes_as_channels(Problem problem) {
  if (problem.channels_last) return problem;
  for (WindowAxis& axis : problem.window) {
    if (axis.out != 1 || axis.kernel != axis.in || axis.span() != axis.in || axis.before) break;
    if (axis.in == 1) continue;
    problem.in_channels *= axis.in, problem.flip = false;
    axis = {};
  }
  return problem;
}

// Turns the filters of a channels-first problem end to end.
template <class T>
void reverse_filters(const Problem& problem, T* w) {
  const i64 taps = volume(problem.window, &WindowAxis::kernel);
  const i64 filters = problem.groups * problem.out_channels * problem.in_channels;
  for (i64 i = 0; i < filters; ++i) std::reverse(w + i * taps, w + (i + 1) * taps);
}

}  // namespace po::conv
