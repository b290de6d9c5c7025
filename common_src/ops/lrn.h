// Local response normalisation: y = x * s**-beta, where s = k + gain * (window sum of x**2).
#pragma once

#include "common_src/operation.h"

namespace po::lrn {

struct Params {
  explicit Params(const Options& options)
      : gain(options.real("gain")), beta(options.real("beta")), k(options.real("k")) {}

  double gain, beta, k;
};

// Channel c sums the channels from c - below to c + above.
struct ChannelWindow : ChannelView {
  explicit ChannelWindow(const po_call& call)
      : ChannelView(call.inputs[0], Options(call).flag("channels_last")),
        below(std::min(Options(call).integer("below"), channels - 1)),
        above(std::min(Options(call).integer("above"), channels - 1)) {}
  Range summed_by(i64 c) const { return Range{c - below, c + above + 1} & Range{0, channels}; }
  Range summing(i64 c) const { return Range{c - above, c + below + 1} & Range{0, channels}; }

  i64 below, above;
};

// Inputs: x, and for the gradient dy.
PO_VALIDATION("lrn", infer_like_input);
PO_VALIDATION("lrn_grad", infer_like_input);
PO_VALIDATION("channel_window_sum", infer_like_input);

}  // namespace po::lrn
