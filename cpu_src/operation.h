// What an operation's CPU kernels need.
#pragma once

#include <utility>
#include <vector>

#include "common_src/operation.h"
#include "cpu_src/runtime/memory.h"
#include "cpu_src/runtime/threads.h"
#include "cpu_src/simd/copy.h"
#include "cpu_src/simd/vector.h"

namespace po {

// A static one of these runs an operation on the CPU. `run` is called only for a validated call,
// and never if all the outputs are empty.
struct CpuKernel : Entry<void(const po_call&)> {
  CpuKernel(const char* operation, void (*run)(const po_call&));
};

template <class T>
T* output_data(const po_call& call, int index) {
  return static_cast<T*>(call.outputs[index].data);
}

// The tensor's own data if that is in C order, and otherwise a copy, which `storage` then holds.
const void* in_c_order(const po_tensor& tensor, Buffer<char>& storage);

// An input in C order, for as long as this lives.
template <class T>
class Contiguous {
 public:
  Contiguous() = default;
  explicit Contiguous(const po_tensor& tensor) : data_(in_c_order(tensor, copy_)) {}
  // For an optional input; null if the call has none at that index.
  Contiguous(const po_call& call, int index)
      : data_(index < call.n_inputs ? in_c_order(call.inputs[index], copy_) : nullptr) {}

  const T* get() const { return static_cast<const T*>(data_); }

 private:
  Buffer<char> copy_;
  const void* data_ = nullptr;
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
