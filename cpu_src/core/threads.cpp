// OpenMP supplies the threads, so that OMP_NUM_THREADS and threadpoolctl govern them.
// Each thread walks its own stretch of the tasks, which keeps its memory streams long,
// and then helps the others with theirs.
#include "core/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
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

// Each calling thread has a team of its own, and teams that outnumber the cores spin on each
// other's. So those that have lately had parallel work, such as a sampler's chains, share the
// cores.
int share_of_threads() {
  using Clock = std::chrono::steady_clock;
  constexpr auto kLately = std::chrono::milliseconds(100);
  constexpr unsigned kSlots = 64;
  static std::atomic<Clock::time_point> last_work[kSlots];
  static std::atomic<unsigned> slots_taken{0};
  thread_local const unsigned own = slots_taken++ % kSlots;
  const Clock::time_point now = Clock::now();
  last_work[own].store(now, std::memory_order_relaxed);
  int callers = 0;
  for (unsigned i = 0; i < std::min<unsigned>(slots_taken, kSlots); ++i) {
    callers += now - last_work[i].load(std::memory_order_relaxed) < kLately;
  }
  return std::max(available_threads() / std::max(callers, 1), 1);
}

void run_in_team(i64 tasks, int team, int threads, TaskFunction function, const void* context) {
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
#pragma omp parallel num_threads(team)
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
  if (const int team = tasks > 1 && threads > 1 ? share_of_threads() : 1; team > 1) {
    return run_in_team(tasks, team, std::min<i64>({threads, team, tasks}), function, context);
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
