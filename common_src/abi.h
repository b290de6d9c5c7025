// The native library's C ABI. Every field is a multiple of 8 bytes wide, which the ctypes and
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
  PO_INTERRUPTED,
  PO_INDEX_ERROR
};

struct po_tensor {
  void* data;     // Null while a graph is built, unless the values are known.
  int64_t dtype;  // 256 * NumPy's kind character + the item size.
  int64_t ndim;
  int64_t* shape;          // -1 is a size that is not known yet.
  const int64_t* strides;  // In bytes. Outputs are C-contiguous and leave this null.
};

// One value of a named option. A sequence takes one of these for each value, or one if it is
// empty. There are no pointers, so a bridge can embed the options as plain bytes.
struct po_option {
  char name[32];
  int64_t kind;   // 'i', 'f' or 's', for the member below that is set.
  int64_t count;  // The values that the option has in all.
  union {
    int64_t integer;
    double real;
    char text[32];
  };
};

struct po_call {
  const char* operation;  // The name that its validation and its kernels are registered under.
  const char* function;   // The public function, for error messages.
  const po_option* options;
  int64_t n_options;
  int64_t n_inputs;
  int64_t n_outputs;
  po_tensor* inputs;
  po_tensor* outputs;
};

// A GPU whose context is current, and the stream to queue work on.
struct po_device {
  int64_t index;
  int64_t multiprocessors;
  void* stream;  // Null is the legacy default stream.
};

// These return a po_status, and leave the reason in po_error_message.

// Validates the inputs and fills in the outputs' shapes.
PO_EXPORT int po_infer(const po_call* call);
// Computes the outputs of a call that po_infer has accepted.
PO_EXPORT int po_run_cpu(const po_call* call);
// The same on the GPU: uploads the inputs, launches the kernels and downloads the outputs.
PO_EXPORT int po_run_cuda(const po_call* call);
// Only launches. The arrays are on the device, except those whose values validation needs.
PO_EXPORT int po_launch_cuda(const po_call* call, const po_device* device);
// Validates, allocates the outputs, and calls `run`, which is po_run_cpu or po_run_cuda. On success
// the caller must give the outputs to po_free. An output whose `data` is set to an input's keeps
// that memory, if the input is dense and of its shape.
PO_EXPORT int po_allocate_and_run(const po_call* call, int (*run)(const po_call*));

PO_EXPORT void po_free(void* data);
// The calling thread's last error.
PO_EXPORT const char* po_error_message(void);
}

#endif
