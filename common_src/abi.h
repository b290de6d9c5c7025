// The native library's C ABI. Every field is 8 bytes wide, which the ctypes and
// Numba bridges rely on when they build these structs.
#ifndef PYTENSOR_OPS_ABI_H
#define PYTENSOR_OPS_ABI_H

#include <stdint.h>

#define PO_EXPORT __attribute__((visibility("default")))

extern "C" {

enum po_status {
  PO_OK,
  PO_VALUE_ERROR,
  PO_TYPE_ERROR,
  PO_MEMORY_ERROR,
  PO_RUNTIME_ERROR,
  PO_INTERRUPTED
};

struct po_tensor {
  void* data;     // Null while a graph is built, unless the values are known.
  int64_t dtype;  // 256 * NumPy's kind character + the item size.
  int64_t ndim;
  int64_t* shape;          // -1 is a size that is not known yet.
  const int64_t* strides;  // In bytes. Outputs are C-contiguous and leave this null.
};

struct po_call {
  const char* kernel;    // The name that the kernel registered under.
  const char* function;  // The public function, for error messages.
  const int64_t* integers;
  const double* reals;
  int64_t n_inputs;
  int64_t n_outputs;
  po_tensor* inputs;
  po_tensor* outputs;
};

// These return a po_status, and leave the reason in po_error_message.

// Validates the inputs and fills in the outputs' shapes.
PO_EXPORT int po_infer(const po_call* call);
// Computes the outputs of a call that po_infer has accepted.
PO_EXPORT int po_run_cpu(const po_call* call);
// The same on the GPU: uploads the inputs, launches the kernels and downloads the outputs.
PO_EXPORT int po_run_cuda(const po_call* call);
// Only launches, on the legacy default stream. The arrays are on the device, but for those
// that say what shape an output has. `card` is current: see cuda_src/host/session.h.
PO_EXPORT int po_launch_cuda(const po_call* call, int card);
// These two validate and run, into outputs that the caller must give to po_free on success. An
// output whose `data` is set to an input's keeps that, if the input is dense and of its shape.
PO_EXPORT int po_allocate_and_run_cpu(const po_call* call);
PO_EXPORT int po_allocate_and_run_cuda(const po_call* call);

PO_EXPORT void po_free(void* data);
// The calling thread's last error.
PO_EXPORT const char* po_error_message(void);
}

#endif
