#include "cpu_src/ops/conv/implicit_gemm/segments.h"

namespace po::conv {
namespace {

// Going by tap skips the padding but shortens the sums. It pays if at least this share of the
// products is with padding, and the sums keep at least this many steps.
constexpr double kPaddingWorthSkipping = 0.03;
constexpr i64 kLeastSteps = 48;
// An edge with fewer positions would read all the weights for very few products.
constexpr i64 kLeastPositions = 12;

// The outputs for which a tap is not padding.
Range real_outputs(const WindowAxis& axis, i64 tap) {
  return steps_within(tap * axis.dilation - axis.before, axis.stride, {0, axis.in}) &
         Range{0, axis.out};
}

// The share of the products that would be with padding.
double padding_share(const WindowAxis& axis, bool transposed) {
  double real = 0;
  for (i64 tap = 0; tap < axis.kernel; ++tap) real += real_outputs(axis, tap).size();
  return 1 - real / axis.kernel / (transposed ? 1.0 * axis.in / axis.stride : axis.out);
}

std::vector<Segment> segments_by_tap(const WindowAxis& axis, bool transposed) {
  std::vector<Segment> segments;
  for (i64 tap = 0; tap < axis.kernel; ++tap) {
    const i64 input = tap * axis.dilation - axis.before;
    const Range members = real_outputs(axis, tap);
    if (members.size() == 0) continue;
    segments.push_back({{{tap, 0}}, transposed ? input : 0, transposed ? 0 : input, members});
  }
  return segments;
}

// Under a stride, an input only meets the taps of its own phase.
std::vector<Segment> segments_by_phase(const WindowAxis& axis) {
  const i64 period = axis.stride / std::gcd(axis.stride, axis.dilation);
  std::vector<Segment> segments;
  for (i64 first = 0; first < std::min(period, axis.kernel); ++first) {
    const i64 last = first + (axis.kernel - 1 - first) / period * period;
    const i64 input = last * axis.dilation - axis.before;
    Segment segment{{}, input, 0, steps_within(input, axis.stride, {0, axis.in})};
    for (i64 tap = first; tap <= last; tap += period) {
      segment.taps.push_back({tap, (last - tap) * axis.dilation / axis.stride});
    }
    segments.push_back(std::move(segment));
  }
  return segments;
}

std::vector<Segment> one_segment(const WindowAxis& axis) {
  Segment segment{{}, 0, -axis.before, {0, axis.out}};
  for (i64 tap = 0; tap < axis.kernel; ++tap) segment.taps.push_back({tap, tap * axis.dilation});
  return {segment};
}

}  // namespace

Segments find_segments(const Geometry& g, const Lanes& lanes, i64 channels) {
  Segments axes;
  i64 steps = channels * g.taps;  // In a sum, as the axes so far have left it.
  for (int d = 0; d < kSpatialAxes; ++d) {
    const WindowAxis& axis = g.window[d];
    // Bands meet the padding in different places, so they cannot skip it together.
    const bool may_skip = axis.kernel > 1 && lanes.bands.axis != d + 1 &&
                          elements(g.target.size) / g.target.size[d + 1] >= kLeastPositions;
    const bool by_tap =
        g.is_mostly_padding(d) || (may_skip && steps / axis.kernel >= kLeastSteps &&
                                   padding_share(axis, g.transposed) >= kPaddingWorthSkipping);
    axes[d] = {by_tap         ? segments_by_tap(axis, g.transposed)
               : g.transposed ? segments_by_phase(axis)
                              : one_segment(axis),
               by_tap};
    steps /= by_tap ? axis.kernel : g.phases(d);
  }
  return axes;
}

bool is_partition(const Geometry& g, const Segments& axes) {
  for (int d = 0; d < kSpatialAxes; ++d) {
    const i64 count = axes[d].segments.size();
    if (axes[d].by_tap || count != g.steps[d].target) return false;
  }
  return true;
}

}  // namespace po::conv
