#include "cuda_src/host/driver.h"

#include <dlfcn.h>

#include "common_src/error.h"

namespace po::cuda {
namespace {

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) fail(PO_RUNTIME_ERROR, "cannot load NVIDIA's driver: ", dlerror());
  Driver calls;
#define PO_LOAD(name, symbol, ...)                                                  \
  calls.symbol = reinterpret_cast<decltype(calls.symbol)>(dlsym(library, #symbol)); \
  if (!calls.symbol) fail(PO_RUNTIME_ERROR, "NVIDIA's driver lacks " #symbol "; update it");
  PO_DRIVER_CALLS(PO_LOAD)
  return calls;
}

}  // namespace

const Driver& driver() {
  static const Driver calls = load();
  return calls;
}

void fail_in_driver(int result, const std::string& action) {
  const char* name = nullptr;
  if (driver().cuGetErrorName(result, &name) != 0) name = "an unknown error";
  if (result == kOutOfMemory) {
    fail(PO_MEMORY_ERROR, "the GPU has too little free memory to ", action,
         ". Use a smaller batch, or free what other programs hold there.");
  }
  const bool fault = kFirstFault <= result && result <= kLastFault;
  fail(PO_RUNTIME_ERROR, "cannot ", action, ": ", name, " (", result, "). ",
       fault ? "After a kernel fails, CUDA is unusable until the process restarts. " : "",
       "Run on the CPU meanwhile, and report this with the output of `python -m pytensor_ops`.");
}

}  // namespace po::cuda
