// The entry points that run a call on the CPU, and that allocate outputs in the host's memory.
#include "common_src/dispatch.h"
#include "common_src/python.h"
#include "common_src/registry.h"
#include "common_src/shape.h"
#include "cpu_src/runtime/memory.h"

namespace po {
namespace {

// Taking the GIL back can cost a whole switch interval, so short calls keep it.
constexpr double kElementsToReleaseGil = 1 << 16;

// Those of the instruction set in use.
const Entry<void(const po_call&)>* kernels = nullptr;

// The input whose memory an output points to, if any.
const po_tensor* offered_input(const po_call& call, const po_tensor& output) {
  for (i64 i = 0; output.data && i < call.n_inputs; ++i) {
    if (call.inputs[i].data == output.data) return call.inputs + i;
  }
  return nullptr;
}

bool can_hold(const po_tensor& input, const po_tensor& output) {
  bool fits = input.dtype == output.dtype && input.ndim == output.ndim;
  for (i64 d = input.ndim - 1, stride = item_size(input); fits && d >= 0; --d) {
    fits = input.shape[d] == output.shape[d] && (input.shape[d] == 1 || input.strides[d] == stride);
    stride *= input.shape[d];
  }
  return fits;
}

}  // namespace

extern "C" {

PO_EXPORT void po_use_kernels(const Entry<void(const po_call&)>* list) { kernels = list; }

PO_EXPORT int po_run_cpu(const po_call* call) {
  const double written = count_elements(call->outputs, call->n_outputs);
  if (written == 0) return PO_OK;
  const double read = count_elements(call->inputs, call->n_inputs);
  const GilRelease release(read + written >= kElementsToReleaseGil && holds_gil());
  return guarded(*call, [&] {
    const auto run = find_function(kernels, call->operation);
    if (!run) fail(PO_RUNTIME_ERROR, "the operation '", call->operation, "' has no CPU kernel");
    run(*call);
  });
}

PO_EXPORT int po_allocate_and_run(const po_call* call, int (*run)(const po_call*)) {
  int status = po_infer(call);
  if (status != PO_OK) return status;
  i64 allocated = 0;
  status = guarded(*call, [&] {
    for (; allocated < call->n_outputs; ++allocated) {
      po_tensor& output = call->outputs[allocated];
      const po_tensor* offered = offered_input(*call, output);
      if (!offered || !can_hold(*offered, output)) output.data = allocate(output_bytes(output));
    }
  });
  if (status == PO_OK) status = run(call);
  while (status != PO_OK && allocated > 0) {
    const po_tensor& output = call->outputs[--allocated];
    if (!offered_input(*call, output)) po_free(output.data);
  }
  return status;
}
}

}  // namespace po
