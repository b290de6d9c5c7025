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

bool holds_gil();

// Lets other Python threads run for as long as it lives.
class GilRelease {
 public:
  explicit GilRelease(bool worth_it);
  GilRelease(const GilRelease&) = delete;
  // CPython ends a daemon thread here at exit, by unwinding it.
  ~GilRelease() noexcept(false);

 private:
  int state_ = 0;
  void* thread_ = nullptr;
};

// Fails after a Ctrl-C. For a loop whose length no array bounds, outside any parallel_for.
PO_EXPORT void check_interrupt();

}  // namespace po
