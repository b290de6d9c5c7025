// Repeats the calls that calls.py recorded, with no Python, and compares the results.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#include "common_src/python.h"

using po::i64;

extern "C" {
const void* po_kernels();
void po_use_kernels(const void*);
void po_use_python(const po::PythonFunctions*);
}

namespace {

char* cursor;

i64 word() { return cursor += 8, reinterpret_cast<i64*>(cursor)[-1]; }

template <class T>
T* counted(i64* bytes = nullptr) {
  const i64 size = word();
  if (bytes) *bytes = size;
  T* const start = reinterpret_cast<T*>(cursor);
  return cursor += (size + 7) / 8 * 8, start;
}

struct Tensors {
  Tensors() : tensors(word()), bytes(tensors.size()), strides(tensors.size()) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      po_tensor& t = tensors[i];
      t.dtype = word(), t.shape = counted<i64>(&t.ndim), t.data = counted<char>(&bytes[i]);
      strides[i].resize(t.ndim /= 8);
      for (i64 d = t.ndim - 1, step = t.dtype % 256; d >= 0; step *= t.shape[d--]) {
        strides[i][d] = step;
      }
      t.strides = strides[i].data();
    }
  }

  std::vector<po_tensor> tensors;
  std::vector<i64> bytes;
  std::vector<std::vector<i64>> strides;
};

template <class T>
bool close(const void* ours, const void* theirs, i64 bytes, double tolerance) {
  const T *a = static_cast<const T*>(ours), *b = static_cast<const T*>(theirs);
  double scale = 1;
  for (i64 i = 0; i < bytes / i64{sizeof(T)}; ++i) {
    if (std::isfinite(b[i])) scale = std::max<double>(scale, std::abs(b[i]));
  }
  for (i64 i = 0; i < bytes / i64{sizeof(T)}; ++i) {
    const bool same = a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]));
    if (!same && !(std::abs(a[i] - b[i]) <= tolerance * scale)) return false;
  }
  return true;
}

bool matches(const po_tensor& ours, const po_tensor& theirs, i64 bytes) {
  if (!std::equal(ours.shape, ours.shape + ours.ndim, theirs.shape)) return false;
  if (ours.dtype == 256 * 'f' + 4) return close<float>(ours.data, theirs.data, bytes, 1e-4);
  if (ours.dtype == 256 * 'f' + 8) return close<double>(ours.data, theirs.data, bytes, 5e-12);
  return std::memcmp(ours.data, theirs.data, bytes) == 0;
}

}  // namespace

int main(int, char** arguments) {
  std::ifstream file(arguments[1], std::ios::binary);
  std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const po::PythonFunctions no_python{[] { return 0; }};
  po_use_python(&no_python), po_use_kernels(po_kernels());
  std::map<std::string, int> passed;
  int failures = 0;
  for (cursor = bytes.data(); cursor < bytes.data() + bytes.size();) {
    po_call call{
        counted<char>(),
        counted<char>(),
    };
    call.options = counted<po_option>(&call.n_options), call.n_options /= sizeof(po_option);
    Tensors inputs, expected;
    std::vector<po_tensor> outputs = expected.tensors;
    std::vector<std::vector<i64>> shapes = expected.strides;
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i].data = nullptr, outputs[i].shape = shapes[i].data();
    }
    call.n_inputs = inputs.tensors.size(), call.inputs = inputs.tensors.data();
    call.n_outputs = outputs.size(), call.outputs = outputs.data();
    if (po_allocate_and_run(&call, po_run_cpu) != PO_OK) return std::puts(po_error_message()), 1;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool good = matches(outputs[i], expected.tensors[i], expected.bytes[i]);
      if (!good) std::printf("%s: output %zu of %s differs\n", call.function, i, call.operation);
      failures += !good, passed[call.operation] += good;
      po_free(outputs[i].data);
    }
  }
  for (const auto& [kernel, count] : passed) std::printf("%6d %s\n", count, kernel.c_str());
  std::printf("%d outputs differ\n", failures);
  return failures > 0 || passed.empty();
}
