// One direction of a convolution, as the implicit matrix product sees it.
//
// A pass reads a source and fills a target: x and y, or dy and dx for the input gradient. The
// weight gradient has the forward pass's geometry, and reads the target too.
#pragma once

#include <numeric>

#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/simd/vector.h"

namespace po::conv {

// Along a spatial axis, moving `target` targets on moves `source` sources on.
struct AxisSteps {
  i64 target, source;
  i64 pitch;  // Only every pitch-th source is ever read, so only those are staged.
};

// Neighbouring axes that the window does not move along become one long axis.
inline Window merge_pointwise_axes(Window window) {
  const auto pointwise = [](const WindowAxis& a) {
    return a.kernel == 1 && a.stride == 1 && a.before == 0 && a.in == a.out;
  };
  for (int d = 0; d + 1 < kSpatialAxes; ++d) {
    if (!pointwise(window[d]) || !pointwise(window[d + 1])) continue;
    window[d + 1].in = window[d + 1].out = window[d].in * window[d + 1].in;
    window[d] = WindowAxis{};
  }
  return window;
}

// Spatial axes count from 0 here. In an Extent, which starts with the batch, axis d is d + 1.
struct Geometry {
  Geometry(const Problem& problem, Direction direction, int item_size)
      : transposed(direction == Direction::kInput),
        of_weights(direction == Direction::kWeight),
        channels_last(problem.channels_last),
        window(merge_pointwise_axes(problem.window)),
        groups(problem.groups),
        source_channels(transposed ? problem.out_channels : problem.in_channels),
        target_channels(transposed ? problem.in_channels : problem.out_channels),
        taps(volume(window, &WindowAxis::kernel)),
        source(problem, window, transposed ? &WindowAxis::out : &WindowAxis::in, source_channels),
        target(problem, window, transposed ? &WindowAxis::in : &WindowAxis::out, target_channels),
        item_size(item_size),
        width(kVectorBytes / item_size),
        steps{steps_along(window[0]), steps_along(window[1]), steps_along(window[2])} {}

  // How many targets' worth of sources two neighbouring tiles both read.
  i64 halo(int d) const { return (window[d].span() - 1) / steps[d].source; }

  // Whether dilation spreads the taps so far that staging the padding would waste memory.
  bool is_mostly_padding(int d) const {
    const i64 reach = (window[d].span() - 1) / (transposed ? window[d].stride : steps[d].pitch);
    return reach > 2 * (source.size[d + 1] + window[d].kernel);
  }

  // Under a stride, the input gradient's targets fall into this many sets with different taps.
  i64 phases(int d) const { return std::min(steps[d].target, window[d].kernel); }

  const bool transposed, of_weights, channels_last;
  const Window window;
  const i64 groups, source_channels, target_channels, taps;  // The channels of one group.
  const DataLayout source, target;
  const int item_size, width;  // The bytes in an element, and the elements in a vector.
  const AxisSteps steps[kSpatialAxes];

 private:
  AxisSteps steps_along(const WindowAxis& axis) const {
    const i64 source = transposed ? 1 : axis.stride;
    return {transposed ? axis.stride : 1, source,
            std::gcd(source, axis.kernel == 1 ? 0 : axis.dilation)};
  }
};

}  // namespace po::conv
