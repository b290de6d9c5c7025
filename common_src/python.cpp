#include "common_src/python.h"

#include <chrono>

namespace po {
namespace {

PythonFunctions python{};

}  // namespace

bool holds_gil() { return python.check(); }

i64 tuple_size(void* tuple) { return python.tuple_size(tuple); }

char* data_of_array(void* tuple, i64 position) {
  // It is an array's first field. NumPy's C API compiles that into every extension, so it is fixed.
  char* const array = static_cast<char*>(python.tuple_item(tuple, position));
  return *reinterpret_cast<char**>(array + python.object_bytes);
}

GilRelease::GilRelease(bool worth_it) {
  if (!worth_it) return;
  // `check` always says yes once a subinterpreter has existed; `ensure` makes it true.
  state_ = python.ensure();
  thread_ = python.save_thread();
}

GilRelease::~GilRelease() noexcept(false) {
  if (!thread_) return;
  python.restore_thread(thread_);
  python.release(state_);
}

bool was_interrupted() {
  // Seldom, since taking the GIL may wait for another thread.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point last;
  const auto now = std::chrono::steady_clock::now();
  if (!python.ensure || now - last < kInterval) return false;
  last = now;
  const int state = python.ensure();
  const bool interrupted = python.check_signals() != 0;
  if (interrupted) python.clear_error();
  python.release(state);
  return interrupted;
}

void check_interrupt() {
  if (was_interrupted()) fail(PO_INTERRUPTED, "interrupted");
}

extern "C" PO_EXPORT void po_use_python(const PythonFunctions* functions) { python = *functions; }

}  // namespace po
