// im2col and its adjoint.
#pragma once

#include "common_src/operation.h"
#include "common_src/window.h"

namespace po::columns {

struct Params : WindowParams {
  explicit Params(const Options& options) : WindowParams(options), kernel(kernel_size(options)) {}

  Window window(const Shape& x) const { return slide(x, kernel, false); }

  Shape kernel;
};

inline Shape columns_of(const Shape& x, const Window& window) {
  const auto has_size = [](const WindowAxis& axis) { return known(axis.out); };
  const bool sized = std::all_of(window.begin(), window.end(), has_size);
  return {x[0], known(x[1]) ? checked_product(x[1], volume(window, &WindowAxis::kernel)) : kUnknown,
          sized ? volume(window, &WindowAxis::out) : kUnknown};
}

inline void infer_im2col(const po_call& call) {
  const Params params(call);
  const po_tensor& x = call.inputs[0];
  require_type(x, "x", x.dtype, params.rank + 2);
  set_output(call, 0, x.dtype, columns_of(x, params.window(x)));
}

// Inputs: the columns, and the image's shape, in which the channels may be unknown.
inline void infer_col2im(const po_call& call) {
  const Params params(call);
  const po_tensor& columns = call.inputs[0];
  const char* name = std::strcmp(call.function, "col2im") == 0 ? "cols" : kUpstream;
  require_type(columns, name, columns.dtype, 3);
  Shape x = read_shape(call.inputs[1], params.rank + 2);
  x[0] = columns.shape[0];
  const Window window = params.window(x);
  const i64 rows = columns.shape[1], taps = volume(window, &WindowAxis::kernel);
  if (known(rows) && !known(x[1])) {
    require(rows % taps == 0, name, " must have a multiple of the kernel's ", taps,
            " taps on axis 1, got shape ", Shape(columns));
    x[1] = rows / taps;
  }
  require_shape(columns, name, columns_of(x, window));
  set_output(call, 0, columns.dtype, x);
}

PO_VALIDATION("im2col", infer_im2col);
PO_VALIDATION("col2im", infer_col2im);

}  // namespace po::columns
