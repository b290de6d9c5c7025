// What an operation's source file needs to plug into the library.
#pragma once

#include <utility>
#include <vector>

#include "common_src/arithmetic.h"
#include "common_src/shape.h"
#include "cpu_src/runtime/kernel.h"
#include "cpu_src/runtime/memory.h"
#include "cpu_src/runtime/threads.h"
#include "cpu_src/simd/vector.h"

namespace po {

// A static one of these makes a kernel known to the Op whose `kernel` is `name`.
// `run_cpu` is called only after `infer` has passed, and never for empty outputs.
struct Registration : Kernel {
  Registration(const char* name, void (*infer)(const po_call&), void (*run_cpu)(const po_call&));
};

// Calls body(T{}) for the float type T of a tensor.
template <class Body>
void with_float_type(const po_tensor& tensor, const Body& body) {
  if (tensor.dtype == kDtype<float>) return body(float{});
  if (tensor.dtype == kDtype<double>) return body(double{});
  fail(PO_TYPE_ERROR, "the data must be float32 or float64");
}

template <class T>
T* output_data(const po_call& call, int index) {
  return static_cast<T*>(call.outputs[index].data);
}

// An input in C order: the input itself, or a copy if it has other strides.
template <class T>
class Contiguous {
 public:
  Contiguous() = default;
  explicit Contiguous(const po_tensor& tensor) { adopt(tensor); }
  // For an optional input; null if the call has none at that index.
  Contiguous(const po_call& call, int index) {
    if (index < call.n_inputs) adopt(call.inputs[index]);
  }

  const T* get() const { return data_; }

 private:
  void adopt(const po_tensor& tensor) {
    data_ = static_cast<const T*>(tensor.data);
    CopyAxis axes[kMostAxes];
    i64 elements = 1;
    bool in_order = true;
    for (int d = tensor.ndim - 1; d >= 0; --d) {
      axes[d] = {tensor.shape[d], elements, tensor.strides[d] / i64{sizeof(T)}};
      in_order &= axes[d].size == 1 || axes[d].from_stride == elements;
      elements = checked_product(elements, tensor.shape[d]);
    }
    if (in_order || elements == 0) return;
    copy_ = Buffer<T>(elements);
    const int threads = threads_for(elements);
    const CopyAxis* first =
        std::find_if(axes, axes + tensor.ndim, [](auto a) { return a.size > 1; });
    const i64 step = ceil_div(first->size, threads);
    parallel_for(ceil_div(first->size, step), threads, [&](i64 task, int) {
      const Range part = piece(task, step, first->size);
      CopyAxis own[kMostAxes];
      const int count = std::copy(first, std::as_const(axes) + tensor.ndim, own) - own;
      own[0].size = part.size();
      copy_strided(copy_.get() + part.begin * first->to_stride,
                   data_ + part.begin * first->from_stride, own, count);
    });
    data_ = copy_.get();
  }

  const T* data_ = nullptr;
  Buffer<T> copy_;
};

// Calls body(offset, count) for each vector of a flat array, on as many threads as pay at
// `cycles` for each element. `body` should capture by value, which keeps it in registers.
template <class T, class Body>
void map_vectors(i64 size, double cycles, const Body& body) {
  constexpr i64 kStretch = 1 << 14;
  parallel_for(ceil_div(size, kStretch), threads_for(cycles * size), [&](i64 task, int) {
    const Range part = piece(task, kStretch, size);
    const Body own = body;
    for_each_vector<T>(part.size(), [&](i64 i, auto count) { own(part.begin + i, count); });
  });
}

// One State for each thread of a parallel_for, made by that thread when it first asks.
template <class State>
class PerThread {
 public:
  explicit PerThread(int threads) : states_(threads) {}

  template <class... Arguments>
  State& get(int thread, const Arguments&... arguments) {
    if (!states_[thread]) states_[thread] = std::make_unique<State>(arguments...);
    return *states_[thread];
  }

 private:
  std::vector<std::unique_ptr<State>> states_;
};

}  // namespace po
