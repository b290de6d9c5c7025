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

inline Shape product_shape(const po_call& call) {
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
  return result;
}

inline void infer(const po_call& call) {
  set_output(call, 0, call.inputs[0].dtype, product_shape(call));
}

// Which input each further operand of a fused product is, or 0. See FusedMatMul in ops/matmul.py.
struct Fusion {
  explicit Fusion(const Options& options)
      : bias(options.integer("bias")),
        added(options.integer("added")),
        slope_at(options.integer("slope_at")) {}

  int bias, added, slope_at;
};

inline void infer_fused(const po_call& call) {
  const Fusion fusion(call);
  const i64 dtype = call.inputs[0].dtype;
  Shape result = product_shape(call);
  for (int i = 2; i < call.n_inputs; ++i) {
    const po_tensor& x = call.inputs[i];
    if (i != fusion.bias) {
      result = require_like(x, i == fusion.added ? "what is added to it" : "x", dtype, result);
      continue;
    }
    Shape row = result;
    for (int d = 0; d + 1 < row.rank(); ++d) row[d] = 1;
    require_like(x, "the bias", dtype, row);
  }
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, dtype, result);
}

PO_VALIDATION("matmul", infer);
PO_VALIDATION("fused_matmul", infer_fused);

}  // namespace po::matmul
