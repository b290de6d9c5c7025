// Products of matrices, or of stacks of them. Only the CPU has a kernel.
#pragma once

#include "common_src/operation.h"

namespace po::matmul {

struct Params {
  explicit Params(const Options& options)
      : in_first(options.values("in_first")), in_second(options.values("in_second")) {}

  // For each leading axis, whether an operand has it. One that has not is broadcast.
  OptionValues in_first, in_second;
};

inline void infer(const po_call& call) {
  const Params params(call);
  const po_tensor &a = call.inputs[0], &b = call.inputs[1];
  const int leading = std::max<int>(a.ndim - 2, 0);
  require_type(a, "the first matrix", a.dtype, leading + 2);
  require_type(b, "the second matrix", a.dtype, leading + 2);
  bool aligned = may_equal(a.shape[leading + 1], b.shape[leading]);
  Shape result;
  for (int d = 0; d < leading; ++d) {
    const bool in_a = params.in_first.integer(d), in_b = params.in_second.integer(d);
    const i64 size = merged(in_a ? a.shape[d] : kUnknown, in_b ? b.shape[d] : kUnknown);
    aligned &= may_equal(a.shape[d], in_a ? size : 1) && may_equal(b.shape[d], in_b ? size : 1);
    result.append(size);
  }
  if (!aligned) fail(PO_VALUE_ERROR, "shapes ", Shape(a), " and ", Shape(b), " are not aligned");
  result.append(a.shape[leading]), result.append(b.shape[leading + 1]);
  set_output(call, 0, a.dtype, result);
}

PO_VALIDATION("matmul", infer);

}  // namespace po::matmul
