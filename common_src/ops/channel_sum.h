// The sum over all but the channel axis, which is a bias's gradient.
#pragma once

#include "common_src/operation.h"

namespace po::channel_sum {

struct Params {
  explicit Params(const Options& options) : channels_last(options.flag("channels_last")) {}

  bool channels_last;
};

inline void infer(const po_call& call) {
  const po_tensor& data = call.inputs[0];
  require_type(data, kUpstream, data.dtype, std::max<i64>(data.ndim, 2));
  set_output(call, 0, data.dtype, {data.shape[Params(call).channels_last ? data.ndim - 1 : 1]});
}

PO_VALIDATION("channel_sum", infer);

}  // namespace po::channel_sum
