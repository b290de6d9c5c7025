#include "common_src/dispatch.h"

#include "common_src/operation.h"

namespace po {
namespace {

const Entry<void(const po_call&)>* validations = nullptr;
thread_local std::string last_error;

}  // namespace

Validation::Validation(const char* operation, void (*infer)(const po_call&))
    : Entry(validations, operation, infer) {}

int report(const po_call& call, po_status status, const char* message) {
  last_error = std::string(call.function) + ": " + message;
  return status;
}

double count_elements(const po_tensor* tensors, i64 count) {
  double total = 0;
  for (i64 i = 0; i < count; ++i) {
    double elements = 1;
    for (i64 d = 0; d < tensors[i].ndim; ++d) elements *= tensors[i].shape[d];
    total += elements;
  }
  return total;
}

i64 output_bytes(const po_tensor& tensor) {
  i64 bytes = item_size(tensor);
  bool empty = false;
  for (i64 d = 0; d < tensor.ndim; ++d) {
    if (tensor.shape[d] > 0) bytes = checked_product(bytes, tensor.shape[d]);
    empty |= tensor.shape[d] == 0;
  }
  return empty ? 0 : bytes;
}

extern "C" {

PO_EXPORT int po_infer(const po_call* call) {
  return guarded(*call, [&] {
    const auto infer = find_function(validations, call->operation);
    if (!infer) {
      fail(PO_RUNTIME_ERROR, "the native library has no operation '", call->operation,
           "'; reinstall pytensor_ops");
    }
    infer(*call);
    for (i64 i = 0; i < call->n_outputs; ++i) output_bytes(call->outputs[i]);
  });
}

PO_EXPORT const char* po_error_message() { return last_error.c_str(); }
}

}  // namespace po
