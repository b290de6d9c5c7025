#include "cpu_src/operation.h"

namespace po {
namespace {
const Kernel* registered = nullptr;
}

Registration::Registration(const char* name, void (*infer)(const po_call&),
                           void (*run_cpu)(const po_call&))
    : Kernel{name, infer, run_cpu, registered} {
  registered = this;
}

extern "C" PO_EXPORT const Kernel* po_kernels() { return registered; }

}  // namespace po
