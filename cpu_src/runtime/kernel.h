// What a set of kernels offers the core: a list of these.
#pragma once

#include "common_src/error.h"

namespace po {

struct Kernel {
  const char* name;
  void (*infer)(const po_call&);
  void (*run_cpu)(const po_call&);
  const Kernel* next;
};

}  // namespace po
