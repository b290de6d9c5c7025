// A stand-in for libcuda.so.1: initialisation, the device and its primary context.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "state.h"

namespace sim {
namespace {

std::mutex mutex;
pid_t initialised_in = 0;
// A device's context is the address of its count here.
int retained[8] = {};
CUresult first_fault = CUDA_SUCCESS;
// This thread's stack of contexts, as devices.
thread_local int stack[256], depth = 0;

CUresult started() {
  return initialised_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

struct Name {
  CUresult result;
  const char *name, *text;
};

Name name_of(CUresult result) {
#define NAME(result, text) \
  {                        \
    result, #result, text  \
  }
  constexpr Name kNames[] = {
      NAME(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
      NAME(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
      NAME(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
      NAME(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
      NAME(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
      NAME(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
      NAME(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available"),
      NAME(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
      NAME(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
      NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
      NAME(CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
      NAME(CUDA_ERROR_ILLEGAL_STATE, "the stream is in the wrong state"),
      NAME(CUDA_ERROR_NOT_READY, "the work has not run yet"),
      NAME(CUDA_ERROR_CAPTURED_EVENT, "the event belongs to a capture"),
      NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capture forbids this call"),
      NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error has spoilt the capture"),
      NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
      NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capture would depend on work outside it"),
      NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a stream has not rejoined its capture"),
  };
  for (const Name& name : kNames) {
    if (name.result == result) return name;
  }
  return NAME(CUDA_ERROR_NOT_SUPPORTED, "the simulator lacks this call");
}

}  // namespace

long setting(const char* name, long otherwise) {
  const char* value = std::getenv((std::string("CUDA_SIM_") + name).c_str());
  return value && *value ? std::atol(value) : otherwise;
}

int current_device() { return depth > 0 ? stack[depth - 1] : -1; }

Call::Call() : lock(mutex), status(started()) {
  if (!status)
    status = depth > 0 && retained[current_device()] > 0 ? first_fault : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult refuse(CUresult result, const char* reason) {
  std::fprintf(stderr, "cuda_sim: %s\n", reason);
  return result;
}

void poison(CUresult result, const char* reason) { first_fault = refuse(result, reason); }

CUresult fault() { return first_fault; }

}  // namespace sim

using namespace sim;

extern "C" int sim_context_depth() { return depth; }

CUresult cuGetErrorName(CUresult result, const char** name) {
  return *name = name_of(result).name, CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  return *text = name_of(result).text, CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  return *version = setting("DRIVER", CUDA_VERSION), CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  if (setting("DEVICES", 1) == 0) return CUDA_ERROR_NO_DEVICE;
  if (!initialised_in) initialised_in = getpid();
  return started();
}

CUresult cuDeviceGetCount(int* count) { return *count = setting("DEVICES", 1), started(); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return *device = ordinal, ordinal >= setting("DEVICES", 1) ? CUDA_ERROR_INVALID_VALUE : started();
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  return std::snprintf(name, length, "Simulated GPU"), started();
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return *bytes = setting("MEMORY", 2L << 30), started();
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
  const int architecture = setting("ARCHITECTURE", 80);
  return *major = architecture / 10, *minor = architecture % 10, started();
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    // So few that small arrays already make a kernel loop over its grid.
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *value = 1, started();
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = setting("ARCHITECTURE", 80) / 10, started();
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = setting("ARCHITECTURE", 80) % 10, started();
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return *value = 32, started();
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return *value = 1024, started();
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return *value = 64 << 10, started();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return *value = 48 << 10, started();
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const Call call;
  return ++retained[device], *context = reinterpret_cast<CUcontext>(retained + device), started();
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const Call call;
  return retained[device]-- > 0 ? started() : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (started()) return started();
  const size_t device = reinterpret_cast<int*>(context) - retained;
  if (device >= std::size(retained) || depth == std::size(stack)) return CUDA_ERROR_INVALID_CONTEXT;
  return stack[depth++] = device, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = reinterpret_cast<CUcontext>(retained + current_device());
  return --depth, started();
}

CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device(), Call().status; }
