// The one way in which kernels use threads.
#pragma once

#include "common_src/error.h"

namespace po {

// How many threads are worth waking for about `cycles` of work.
PO_EXPORT int threads_for(double cycles);

using TaskFunction = void (*)(const void* context, i64 task, int thread);
PO_EXPORT void run_tasks(i64 tasks, int threads, TaskFunction function, const void* context);

// Calls body(task, thread) for each task, with thread < threads. Any thread may get any
// task, so a task's result must not depend on it. Exceptions reach the caller, and so
// does the floating-point flag FE_OVERFLOW.
template <class Body>
void parallel_for(i64 tasks, int threads, const Body& body) {
  const TaskFunction call = [](const void* context, i64 task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_tasks(tasks, threads, call, &body);
}

}  // namespace po
