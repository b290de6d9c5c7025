// What the library needs of CPython. It is handed over at load, so building needs no Python
// headers.
#pragma once

#include "common_src/error.h"

namespace po {

struct PythonFunctions {
  int (*check)();
  int (*ensure)();
  void* (*save_thread)();
  void (*restore_thread)(void*);
  void (*release)(int);
  int (*check_signals)();
  void (*clear_error)();
};

// Fails after a Ctrl-C. For a loop whose length no array bounds, outside any parallel_for.
PO_EXPORT void check_interrupt();

}  // namespace po
