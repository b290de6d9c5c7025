// What the parts of the simulated driver share.
#pragma once

#include <cuda.h>

#include <mutex>

namespace sim {

// From the environment variable CUDA_SIM_<name>, read at each use so that tests can change it.
long setting(const char* name, long otherwise);

// That of this thread's current context, or -1.
int current_device();

// Holds the driver's one lock. `status` is what a call that needs a context must return first.
struct Call {
  Call();
  std::lock_guard<std::mutex> lock;
  CUresult status;
};

// Prints the reason, which CUresult cannot carry.
CUresult refuse(CUresult result, const char* reason);

// A kernel's fault: as on a card, the launch succeeds and every call after it has run fails.
void poison(CUresult result, const char* reason);
CUresult fault();

// The current device's memory can be touched only between these. The second finds writes just
// outside it.
void open_memory();
bool close_memory();

}  // namespace sim
