// Where a convolution's arrays keep their elements.
//
// A pass reads a source and fills a target: x and y, or dy and dx for the input gradient.
#pragma once

#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/runtime/tiling.h"

namespace po::conv {

// Strides of a source or target array, in elements. An Extent is (batch, z, y, x).
struct DataLayout {
  DataLayout(const Problem& problem, const Window& window, i64 WindowAxis::* side, i64 channels)
      : size{problem.batch, window[0].*side, window[1].*side, window[2].*side},
        strides(dense_strides(size, problem.channels_last ? problem.groups * channels : 1)),
        channel(problem.channels_last ? 1 : strides[0]),
        group(channels * channel) {
    if (!problem.channels_last) strides[0] *= problem.groups * channels;
  }

  Extent size, strides;
  i64 channel, group;
};

struct WeightLayout {
  WeightLayout(const Problem& problem, bool transposed) {
    const i64 in = problem.in_channels, out = problem.out_channels, all = problem.groups * out;
    if (problem.channels_last) {
      tap = in * all, source = all, target = 1, group = out;
    } else {
      tap = 1, source = volume(problem.window, &WindowAxis::kernel);
      target = in * source, group = out * target;
    }
    if (transposed) std::swap(source, target);
  }

  i64 group, source, tap, target;
};

inline bool is_dense(const Window& window) {
  return std::all_of(window.begin(), window.end(), [](const WindowAxis& axis) {
    return axis.stride == 1 && (axis.dilation == 1 || axis.kernel == 1);
  });
}

// Either direction of a convolution that `is_dense`:
//
//   target[t] = sum over taps j and source channels of w[j] * source[t + j - before],
//
// with the taps reversed if `flip`. The weight gradient has the forward pass's form.
struct Correlation {
  Correlation(const Problem& problem, Direction direction)
      : source(problem, problem.window, &WindowAxis::in, problem.in_channels),
        target(problem, problem.window, &WindowAxis::out, problem.out_channels),
        weights(problem, direction == Direction::kInput),
        groups(problem.groups),
        source_channels(problem.in_channels),
        target_channels(problem.out_channels),
        flip(problem.flip != (direction == Direction::kInput)),
        activation(direction == Direction::kForward ? problem.activation : Activation::kNone) {
    for (int d = 1; d < 4; ++d)
      kernel[d] = problem.window[d - 1].kernel, before[d] = problem.window[d - 1].before;
    if (direction != Direction::kInput) return;
    std::swap(source, target);
    std::swap(source_channels, target_channels);
    for (int d = 1; d < 4; ++d) before[d] = kernel[d] - 1 - before[d];
  }

  i64 taps() const { return kernel[1] * kernel[2] * kernel[3]; }
  // The sources on an axis that exist and that some target reads. A transform must see no
  // others, or their rounding errors would reach the targets.
  Range used(int d) const {
    return Range{0, source.size[d]} & Range{-before[d], target.size[d] + kernel[d] - 1 - before[d]};
  }

  DataLayout source, target;
  WeightLayout weights;
  i64 groups, source_channels, target_channels;
  Extent kernel{1, 1, 1, 1}, before{};
  bool flip;
  Activation activation;
};

}  // namespace po::conv
