// What an operation's header in ops/ needs. Such a header has:
//
// - a struct Params, which reads the options by name;
// - functions that check the inputs and call set_output, each named in a PO_VALIDATION;
// - any formulas that the CPU and the GPU share.
//
// Validation also runs while a graph is built, when sizes may be unknown and `data` null.
#pragma once

#include "common_src/arithmetic.h"
#include "common_src/registry.h"
#include "common_src/shape.h"

namespace po {

struct Validation : Entry<void(const po_call&)> {
  Validation(const char* operation, void (*infer)(const po_call&));
};

// Validates an operation whose outputs are all like input 0. A gradient has dy as input 1.
inline void infer_like_input(const po_call& call) {
  const po_tensor& x = call.inputs[0];
  const Shape shape = call.n_inputs > 1 ? require_like(call.inputs[1], kUpstream, x.dtype, x) : x;
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, x.dtype, shape);
}

// Calls body(T{}) for the float type T of a tensor.
template <class Body>
void with_float_type(const po_tensor& tensor, const Body& body) {
  if (tensor.dtype == kDtype<float>) return body(float{});
  if (tensor.dtype == kDtype<double>) return body(double{});
  fail(PO_TYPE_ERROR, "the data must be float32 or float64");
}

}  // namespace po

// The build includes every header of ops/ in one file, with PO_COMPILING_VALIDATION defined.
// Kernels include the same headers, and so must not compile the validation again.
#ifdef PO_COMPILING_VALIDATION
#define PO_JOINED(a, b) a##b
#define PO_NUMBERED(name, number) PO_JOINED(name, number)
#define PO_VALIDATION(...) const ::po::Validation PO_NUMBERED(validation, __COUNTER__)(__VA_ARGS__)
#else
#define PO_VALIDATION(...) static_assert(true)
#endif
