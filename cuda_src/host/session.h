// One call's use of the GPU: the context, the arrays and the kernels.
//
// PyCUDA owns the context and the memory, and Python compiles the kernels. A session asks for
// those through one callback, which pytensor_ops/cuda/_service.py serves.
#pragma once

#include <atomic>
#include <vector>

#include "cpu_src/operation.h"
#include "cuda_src/host/driver.h"

namespace po::cuda {

inline constexpr int kMostDevices = 64;  // As in pytensor_ops/cuda/_discovery.py.

// A kernel that some launcher can start. Every one is listed, so that tests can compile them all.
struct Compiled {
  Compiled(const char* file, const char* function, const char* mangled_struct, i64 size);

  const char* file;
  // As C++: the kernel with its template arguments, and the struct that it takes.
  std::string expression, argument;
  i64 argument_size;
  std::atomic<CUfunc_st*> handles[kMostDevices] = {};
  std::atomic<i64> launches{0};
};

template <class T>
struct Strided {
  const T* data;
  Shape strides;  // In elements.
};

class Session {
 public:
  // `on_host` is where the call's arrays are. From there, an input is uploaded when asked for.
  Session(const po_call& call, bool on_host) : call_(call), on_host_(on_host) {}
  // Makes the context current around `launcher`, downloads, and frees everything.
  void run(void (*launcher)(Session&, const po_call&), i64 callers_card);

  bool on_host() const { return on_host_; }

  // Contiguous; null if the call has no input at that index.
  template <class T>
  const T* input(int index) {
    return index < call_.n_inputs ? dense<T>(call_.inputs[index]) : nullptr;
  }

  // The same for a view of an input.
  template <class T>
  const T* dense(const po_tensor& tensor) {
    if (!on_host_) return static_cast<const T*>(contiguous(tensor));
    const i64 bytes = checked_product(Shape(tensor).elements(), sizeof(T));
    void* memory = allocate(bytes);
    upload(memory, Contiguous<T>(tensor).get(), bytes);
    return static_cast<const T*>(memory);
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

  void launch(Compiled& kernel, i64 blocks, const void* argument);

 private:
  struct Download {
    void *to, *from;
    i64 bytes;
  };

  void* allocate(i64 bytes);
  void upload(void* to, const void* from, i64 bytes);
  void* output_memory(const po_tensor& tensor);
  const void* contiguous(const po_tensor& tensor);
  // Null if a contiguous copy would be smaller; `strides` are then that copy's.
  const void* view(const po_tensor& tensor, Shape& strides);

  const po_call& call_;
  const bool on_host_;
  bool allocated_ = false;
  i64 device_ = 0, multiprocessors_ = 0;
  std::vector<Download> downloads_;
};

// copy.cu. `to` is contiguous, so the axes' `to_stride` is not read.
void gather(Session& session, void* to, const void* from, int item_size, const CopyAxis* axes,
            int count);

// A static one of these gives a GPU to the Op whose `kernel` is `name`. `launch` is called only
// for a validated call, and never for empty outputs.
struct Launcher {
  Launcher(const char* name, void (*launch)(Session&, const po_call&));
  const char* name;
  void (*launch)(Session&, const po_call&);
  const Launcher* next;
};

// Lets tests reach every variant of a kernel with small arrays.
struct Overrides {
  bool wide = false;  // 64-bit indices.
  int conv_tile = -1;
};
extern Overrides overrides;

// A card is its multiprocessors times kMostDevices, plus its index. A caller that gives one has
// made it current, and has the arrays there.
void run(const po_call& call, i64 callers_card);

}  // namespace po::cuda
