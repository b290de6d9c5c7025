// The C entry points: they find the kernel, and turn its exceptions into statuses.
#include <chrono>
#include <cstring>
#include <new>

#include "common_src/python.h"
#include "cpu_src/runtime/kernel.h"
#include "cpu_src/runtime/memory.h"
#include "cuda_src/host/session.h"

namespace po {

namespace {

// Taking the GIL back can cost a whole switch interval, so short calls keep it.
constexpr double kElementsToReleaseGil = 1 << 16;

const Kernel* kernels = nullptr;
PythonFunctions gil{};
thread_local std::string last_error;

class GilRelease {
 public:
  explicit GilRelease(bool worth_it) {
    if (!worth_it) return;
    // `check` always says yes once a subinterpreter has existed; `ensure` makes it true.
    state_ = gil.ensure();
    thread_ = gil.save_thread();
  }
  GilRelease(const GilRelease&) = delete;
  // CPython ends a daemon thread here at exit, by unwinding it.
  ~GilRelease() noexcept(false) {
    if (!thread_) return;
    gil.restore_thread(thread_);
    gil.release(state_);
  }

 private:
  int state_ = 0;
  void* thread_ = nullptr;
};

const Kernel& find_kernel(const po_call& call) {
  for (const Kernel* kernel = kernels; kernel; kernel = kernel->next) {
    if (std::strcmp(kernel->name, call.kernel) == 0) return *kernel;
  }
  fail(PO_RUNTIME_ERROR, "the native library has no kernel '", call.kernel,
       "'; reinstall pytensor_ops");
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

// Like NumPy, refuses an empty array whose other sizes overflow.
i64 output_bytes(const po_tensor& tensor) {
  i64 bytes = tensor.dtype % 256;
  bool empty = false;
  for (i64 d = 0; d < tensor.ndim; ++d) {
    if (tensor.shape[d] > 0) bytes = checked_product(bytes, tensor.shape[d]);
    empty |= tensor.shape[d] == 0;
  }
  return empty ? 0 : bytes;
}

template <class Body>
int guarded(const po_call& call, const Body& body) {
  const auto report = [&](po_status status, const char* message) {
    last_error = std::string(call.function) + ": " + message;
    return status;
  };
  try {
    body();
    return PO_OK;
  } catch (const Error& error) {
    return report(error.status, error.message.c_str());
  } catch (const std::bad_alloc&) {
    return report(PO_MEMORY_ERROR, "cannot allocate the workspace");
  } catch (const std::exception& error) {
    return report(PO_RUNTIME_ERROR, error.what());
  }
}

// The input whose memory an output points to, if any.
const po_tensor* offered_input(const po_call& call, const po_tensor& output) {
  for (i64 i = 0; output.data && i < call.n_inputs; ++i) {
    if (call.inputs[i].data == output.data) return call.inputs + i;
  }
  return nullptr;
}

bool can_hold(const po_tensor& input, const po_tensor& output) {
  bool fits = input.dtype == output.dtype && input.ndim == output.ndim;
  for (i64 d = input.ndim - 1, stride = input.dtype % 256; fits && d >= 0; --d) {
    fits = input.shape[d] == output.shape[d] && (input.shape[d] == 1 || input.strides[d] == stride);
    stride *= input.shape[d];
  }
  return fits;
}

int allocate_and_run(const po_call* call, int (*run)(const po_call*)) {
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

int run_on_gpu(const po_call* call, i64 card) {
  if (count_elements(call->outputs, call->n_outputs) == 0) return PO_OK;
  // Even without the GIL: this keeps a foreign thread's Python state alive between callbacks.
  const GilRelease release(!card);
  return guarded(*call, [&] { cuda::run(*call, card); });
}

}  // namespace

void check_interrupt() {
  // Seldom, since taking the GIL may wait for another thread.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point last;
  const auto now = std::chrono::steady_clock::now();
  if (!gil.ensure || now - last < kInterval) return;
  last = now;
  const int state = gil.ensure();
  const bool interrupted = gil.check_signals() != 0;
  if (interrupted) gil.clear_error();
  gil.release(state);
  if (interrupted) fail(PO_INTERRUPTED, "interrupted");
}

extern "C" {

PO_EXPORT int po_infer(const po_call* call) {
  return guarded(*call, [&] {
    find_kernel(*call).infer(*call);
    for (i64 i = 0; i < call->n_outputs; ++i) output_bytes(call->outputs[i]);
  });
}

PO_EXPORT int po_run_cpu(const po_call* call) {
  const double written = count_elements(call->outputs, call->n_outputs);
  if (written == 0) return PO_OK;
  const double read = count_elements(call->inputs, call->n_inputs);
  const GilRelease release(read + written >= kElementsToReleaseGil && gil.check());
  return guarded(*call, [&] { find_kernel(*call).run_cpu(*call); });
}

PO_EXPORT int po_run_cuda(const po_call* call) { return run_on_gpu(call, 0); }

PO_EXPORT int po_launch_cuda(const po_call* call, int card) { return run_on_gpu(call, card); }

PO_EXPORT int po_allocate_and_run_cpu(const po_call* call) {
  return allocate_and_run(call, po_run_cpu);
}

PO_EXPORT int po_allocate_and_run_cuda(const po_call* call) {
  return allocate_and_run(call, po_run_cuda);
}

PO_EXPORT const char* po_error_message() { return last_error.c_str(); }

PO_EXPORT void po_use_kernels(const Kernel* list) { kernels = list; }

PO_EXPORT void po_use_python(const PythonFunctions* functions) { gil = *functions; }

// Must cover every flag that setup.py builds the named kernels with.
PO_EXPORT int po_cpu_supports(const char* isa) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (std::strcmp(isa, "avx2") == 0) return avx2;
  if (std::strcmp(isa, "avx512") == 0) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return std::strcmp(isa, "baseline") == 0;
}
}

}  // namespace po
