// The driver calls that native code makes, declared here so that building needs no CUDA.
// tests/cuda/test_declarations.py checks them against cuda.h.
#pragma once

#include <cstddef>
#include <string>

struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

// Each one's name in cuda.h, the symbol that it stands for there, and its parameters.
#define PO_DRIVER_CALLS(F)                                                                        \
  F(cuFuncSetAttribute, cuFuncSetAttribute, CUfunc_st*, int, int)                                 \
  F(cuGetErrorName, cuGetErrorName, int, const char**)                                            \
  F(cuLaunchKernel, cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, CUstream_st*, void**, void**)                                             \
  F(cuMemcpyDtoH, cuMemcpyDtoH_v2, void*, unsigned long long, size_t)                             \
  F(cuMemcpyHtoD, cuMemcpyHtoD_v2, unsigned long long, const void*, size_t)                       \
  F(cuModuleGetFunction, cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                \
  F(cuModuleLoadData, cuModuleLoadData, CUmod_st**, const void*)

namespace po::cuda {

inline constexpr int kOutOfMemory = 2;  // CUDA_ERROR_OUT_OF_MEMORY
// CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
inline constexpr int kMostDynamicSharedBytes = 8;
// From CUDA_ERROR_ILLEGAL_ADDRESS to CUDA_ERROR_LAUNCH_FAILED are the faults of a running kernel.
inline constexpr int kFirstFault = 700, kLastFault = 719;

struct Driver {
#define PO_DECLARE(name, symbol, ...) int (*symbol)(__VA_ARGS__);
  PO_DRIVER_CALLS(PO_DECLARE)
#undef PO_DECLARE
};

// Loaded on first use.
const Driver& driver();

[[noreturn]] void fail_in_driver(int result, const std::string& action);

}  // namespace po::cuda
