// What an operation's .cu file needs. Such a file has three parts: the structs that its kernels
// take; under `#ifdef __CUDACC_RTC__` the kernels, which NVRTC compiles at run time; and under
// `#else` the launchers, which are built into the native library.
#pragma once

#ifdef __CUDACC_RTC__
#include "cuda_src/device/window.cuh"
#else
#include "cuda_src/host/window.h"
#endif
