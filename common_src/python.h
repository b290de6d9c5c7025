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
  i64 (*tuple_size)(void*);
  void* (*tuple_item)(void*, i64);
  i64 object_bytes;  // The size of the header that every object starts with.
};

bool holds_gil();

i64 tuple_size(void* tuple);
// The first element of the NumPy array at this position in a tuple.
char* data_of_array(void* tuple, i64 position);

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

// Whether there has been a Ctrl-C, which the caller must then raise.
bool was_interrupted();
// Fails after a Ctrl-C. For a loop whose length no array bounds, outside any parallel_for.
PO_EXPORT void check_interrupt();

}  // namespace po
