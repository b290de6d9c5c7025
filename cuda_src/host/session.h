// One call's use of the GPU: the context, the arrays and the kernels.
//
// PyCUDA owns the context and the memory, and Python compiles the kernels. A session asks for
// those through one callback, which pytensor_ops/cuda/_service.py serves.
#pragma once

#include <atomic>
#include <vector>

#include "common_src/operation.h"
#include "common_src/strides.h"
#include "cuda_src/device/kernel.h"
#include "cuda_src/host/driver.h"

namespace po::cuda {

inline constexpr int kMostDevices = 64;  // As in pytensor_ops/cuda/_discovery.py.

// A kernel that some launcher can start. Every one is listed, so that tests can compile them all.
struct DeviceKernel {
  DeviceKernel(const char* file, const char* function, const char* mangled_struct, i64 size);
  // That of a user's KernelOp, which has no file and is not listed.
  explicit DeviceKernel(const char* key) : expression("its kernel"), user_key(key) {}

  const char* file = nullptr;
  // As C++: the kernel with its template arguments, and the struct that it takes.
  std::string expression, argument;
  std::string user_key;
  i64 argument_size = 0;
  std::atomic<CUfunc_st*> handles[kMostDevices] = {};
  std::atomic<unsigned> shared_bytes_allowed[kMostDevices] = {};
  std::atomic<i64> launches{0};
};

struct Dim3 {
  unsigned x = 1, y = 1, z = 1;
};

// How a kernel is started. Session::looping gives the usual values, which a launcher may change.
struct Launch {
  Dim3 grid, block;
  unsigned shared_bytes;  // For `dynamic_shared`, beyond the kernel's own __shared__ arrays.
  // Memory goes back to the pool when the call returns, which is safe on the session's stream. A
  // launcher that uses another must make the session's wait for it.
  CUstream_st* stream;
};

template <class T>
struct Strided {
  const T* data;
  Shape strides;  // In elements.
};

class Session {
 public:
  // A caller that gives a device has made it current, and has the arrays there. Otherwise they are
  // on the host, and an input is uploaded when it is asked for.
  Session(const po_call& call, const po_device* device)
      : call_(call), on_host_(!device), device_(device ? *device : po_device{}) {}
  // Makes the context current around `launcher`, downloads, and frees everything.
  void run(void (*launcher)(Session&, const po_call&));

  bool on_host() const { return on_host_; }

  // Contiguous; null if the call has no input at that index.
  template <class T>
  const T* input(int index) {
    return index < call_.n_inputs ? dense<T>(call_.inputs[index]) : nullptr;
  }

  // The same for a view of an input.
  template <class T>
  const T* dense(const po_tensor& tensor) {
    return static_cast<const T*>(in_c_order(tensor));
  }

  // For a kernel that takes any strides: a broadcast array is then not expanded.
  template <class T>
  Strided<T> strided_input(int index) {
    Shape strides;
    const void* data = view(call_.inputs[index], strides);
    return {data ? static_cast<const T*>(data) : input<T>(index), strides};
  }

  // Uninitialised, like workspace. Ask for each output once.
  template <class T>
  T* output(int index) {
    return static_cast<T*>(output_memory(call_.outputs[index]));
  }

  template <class T>
  T* workspace(i64 count) {
    return static_cast<T*>(allocate(checked_product(count, sizeof(T))));
  }

  // Both are done when they return. A download first waits for the kernels, and reports any fault.
  void upload(void* to, const void* from, i64 bytes);
  void download(void* to, const void* from, i64 bytes);

  // For a kernel that loops over its grid: one dimension, with at most `blocks` blocks.
  Launch looping(i64 blocks, unsigned threads = kThreads) const;
  void launch(DeviceKernel& kernel, const Launch& how, const void* argument);

 private:
  struct Download {
    void *to, *from;
    i64 bytes;
  };

  void* allocate(i64 bytes);
  void* output_memory(const po_tensor& tensor);
  const void* in_c_order(const po_tensor& tensor);
  void upload_by_rows(void* to, const po_tensor& tensor);
  // Null if a contiguous copy would be smaller; `strides` are then that copy's.
  const void* view(const po_tensor& tensor, Shape& strides);

  const po_call& call_;
  const bool on_host_;
  po_device device_;
  bool allocated_ = false;
  std::vector<Download> downloads_;
};

// copy.cu. `to` is contiguous, so the axes' `to_stride` is not read.
void gather(Session& session, void* to, const void* from, int item_size, const CopyAxis* axes,
            int count);

// A static one of these runs an operation on the GPU. `launch` is called only for a validated
// call, and never if all the outputs are empty.
struct Launcher : Entry<void(Session&, const po_call&)> {
  Launcher(const char* operation, void (*launch)(Session&, const po_call&));
};

// Lets tests reach every variant of a kernel with small arrays.
struct Overrides {
  bool wide = false;  // 64-bit indices.
  int conv_tile = -1;
};
extern Overrides overrides;

}  // namespace po::cuda
