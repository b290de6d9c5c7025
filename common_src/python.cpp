#include "common_src/python.h"

#include <chrono>

namespace po {
namespace {

PythonFunctions python{};

}  // namespace

bool holds_gil() { return python.check(); }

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

void check_interrupt() {
  // Seldom, since taking the GIL may wait for another thread.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point last;
  const auto now = std::chrono::steady_clock::now();
  if (!python.ensure || now - last < kInterval) return;
  last = now;
  const int state = python.ensure();
  const bool interrupted = python.check_signals() != 0;
  if (interrupted) python.clear_error();
  python.release(state);
  if (interrupted) fail(PO_INTERRUPTED, "interrupted");
}

extern "C" PO_EXPORT void po_use_python(const PythonFunctions* functions) { python = *functions; }

}  // namespace po
