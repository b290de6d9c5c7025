// Runs a list of kernel calls that Python has written out: see native/_encoding.py.
#include <chrono>
#include <cstring>
#include <vector>

#include "common_src/dispatch.h"
#include "common_src/python.h"
#include "common_src/shape.h"

namespace po {
namespace {

enum Action : i64 {
  kRun,
  kValidateAndRun,  // For an Op whose validation reads values, such as labels.
  kCompare,         // Fails unless its two dense inputs are equal.
};

// Its inputs and then its outputs follow it.
struct Step {
  Action action;
  const char *operation, *function;
  const po_option* options;
  i64 n_options, n_inputs, n_outputs;
};

// Its shape and then its strides follow it.
struct Array {
  i64 base, offset, dtype, ndim;
};

// Also declared in native/_encoding.py.
struct Replay {
  i64* words;
  i64 steps;
  i64 interruptible;  // The steps after these write to shared variables, and so must all run.
  i64 is_long;        // Whether to let other Python threads run meanwhile.
  double* seconds;    // Null, or where each step's time is added.
  i64 done;           // Afterwards, the steps that succeeded.
};

int compare(const po_call& call) {
  const po_tensor &a = call.inputs[0], &b = call.inputs[1];
  return std::memcmp(a.data, b.data, output_bytes(a)) == 0 ? PO_OK : PO_VALUE_ERROR;
}

// Moves `words` past the step. `tensors` is only for its memory.
int run_step(i64*& words, char* const* bases, std::vector<po_tensor>& tensors) {
  const Step& step = *reinterpret_cast<const Step*>(words);
  words += sizeof step / sizeof *words;
  tensors.resize(step.n_inputs + step.n_outputs);
  for (po_tensor& tensor : tensors) {
    const Array& array = *reinterpret_cast<const Array*>(words);
    i64* const shape = words + sizeof array / sizeof *words;
    void* const data =
        reinterpret_cast<void*>(reinterpret_cast<i64>(bases[array.base]) + array.offset);
    tensor = {data, array.dtype, array.ndim, shape, shape + array.ndim};
    words = shape + 2 * array.ndim;
  }
  const po_call call{
      step.operation, step.function,  step.options,   step.n_options,
      step.n_inputs,  step.n_outputs, tensors.data(), tensors.data() + step.n_inputs};
  if (step.action == kCompare) return compare(call);
  const int status = step.action == kValidateAndRun ? po_infer(&call) : PO_OK;
  return status == PO_OK ? po_run_cpu(&call) : status;
}

}  // namespace

extern "C" {

// Base 0 is the address 0, so its offsets are plain addresses. This step may use no other.
PO_EXPORT int po_run_step(i64* words) {
  char* const bases[] = {nullptr};
  std::vector<po_tensor> tensors;
  return run_step(words, bases, tensors);
}

// The other bases are the first elements of a tuple of NumPy's arrays. The caller holds the GIL.
PO_EXPORT int po_replay(Replay* replay, void* arrays) {
  using Clock = std::chrono::steady_clock;
  std::vector<char*> bases(1 + tuple_size(arrays));
  for (size_t i = 1; i < bases.size(); ++i) bases[i] = data_of_array(arrays, i - 1);
  std::vector<po_tensor> tensors;
  const GilRelease release(replay->is_long);
  i64* words = replay->words;
  for (i64& done = replay->done = 0; done < replay->steps; ++done) {
    if (replay->is_long && done > 0 && done <= replay->interruptible && was_interrupted()) {
      return PO_INTERRUPTED;
    }
    const Clock::time_point start = replay->seconds ? Clock::now() : Clock::time_point{};
    if (const int status = run_step(words, bases.data(), tensors)) return status;
    if (replay->seconds) {
      replay->seconds[done] += std::chrono::duration<double>(Clock::now() - start).count();
    }
  }
  return PO_OK;
}
}

}  // namespace po
