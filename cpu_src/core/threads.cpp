// OpenMP supplies the threads, so that OMP_NUM_THREADS and threadpoolctl govern them.
// Each thread walks its own stretch of the tasks, which keeps its memory streams long,
// and then helps the others with theirs.
#include "core/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <vector>

#include "core/memory.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace po {
namespace {

// A few times the cost of starting and joining a parallel region.
constexpr double kCyclesPerThread = 20e3;

#ifdef _OPENMP
// libgomp waits for ever in a forked child, for threads that only the parent has.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int available_threads() { return forked ? 1 : omp_get_max_threads(); }

void run_in_team(i64 tasks, int threads, TaskFunction function, const void* context) {
  struct alignas(kCacheLine) Stretch {
    std::atomic<i64> next;
    i64 end;
  };
  std::vector<Stretch> stretches(threads);
  for (int t = 0; t < threads; ++t) {
    stretches[t].next = tasks * t / threads;
    stretches[t].end = tasks * (t + 1) / threads;
  }
  std::exception_ptr error;
  std::atomic<bool> failed{false};
  // If the caller flushes denormals, so must every thread, or bits would vary by run.
  std::fenv_t callers;
  std::fegetenv(&callers);

  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel
  if (const int thread = omp_get_thread_num(); thread < threads) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    try {
      for (int t = 0; t < threads; ++t) {
        Stretch& stretch = stretches[(thread + t) % threads];
        for (i64 task; !failed && (task = stretch.next++) < stretch.end;) {
          function(context, task, thread);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    std::fesetenv(&own);
  }
  if (error) std::rethrow_exception(error);
}
#else
int available_threads() { return 1; }
#endif

}  // namespace

int threads_for(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, available_threads()));
}

void run_tasks(i64 tasks, [[maybe_unused]] int threads, TaskFunction function,
               const void* context) {
#ifdef _OPENMP
  if (tasks > 1 && threads > 1) {
    return run_in_team(tasks, static_cast<int>(std::min<i64>(threads, tasks)), function, context);
  }
#endif
  for (i64 task = 0; task < tasks; ++task) function(context, task, 0);
}

extern "C" {

PO_EXPORT int po_thread_count() { return available_threads(); }

PO_EXPORT int po_has_openmp() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}
}

}  // namespace po
