// Shares a loop's tasks among the caller and some workers. Each thread walks its own stretch of
// the tasks, which keeps its memory streams long, and then helps the others with theirs.
//
// OpenMP only says how many threads we may use, so that OMP_NUM_THREADS and threadpoolctl govern
// that. Its own threads will not do, since its loops wait for every one of them.
#include "cpu_src/runtime/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <vector>

#include "cpu_src/runtime/memory.h"
#include "cpu_src/runtime/workers.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace po {
namespace {

using Clock = std::chrono::steady_clock;

// A few times the cost of offering a job and closing it.
constexpr double kCyclesPerThread = 20e3;

// A forked child has none of its parent's workers, and usually has siblings on the other cores.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });
// A loop inside a task stays on that task's thread.
thread_local bool in_task = false;

// A limit that the process had set for other libraries before it loaded us. It holds for as long as
// OpenMP's own count stays at what it was then, so a later limit takes its place.
struct {
  int threads = 0, openmp_then = 0;
} adopted [[maybe_unused]];

int available_threads() {
#ifdef _OPENMP
  if (forked || in_task) return 1;
  const int openmp = omp_get_max_threads(), allowed = std::min(openmp, omp_get_thread_limit());
  return openmp == adopted.openmp_then ? std::min(allowed, adopted.threads) : allowed;
#else
  return 1;
#endif
}

// Threads that have lately had parallel work, such as a sampler's chains, divide the cores.
int share_of_threads() {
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

class Loop final : Job {
 public:
  Loop(i64 tasks, int threads, TaskFunction function, const void* context)
      : stretches_(threads), function_(function), context_(context) {
    for (int t = 0; t < threads; ++t) {
      stretches_[t].next = tasks * t / threads;
      stretches_[t].end = tasks * (t + 1) / threads;
    }
    std::fegetenv(&callers_mode_);
  }

  void run(Team& team) {
    constexpr double kLeastPatience = 30e-6;
    team.offer(*this, stretches_.size() - 1);
    const Clock::time_point start = Clock::now();
    const i64 done = take_tasks(0);
    const std::chrono::duration<double> spent = Clock::now() - start;
    // A helper that is running needs about one task's time to finish.
    team.close(kLeastPatience + 2 * spent.count() / std::max<i64>(done, 1));
    if (overflowed_) std::feraiseexcept(FE_OVERFLOW);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(kCacheLine) Stretch {
    std::atomic<i64> next;
    i64 end;
  };

  void help(int thread) override {
    // If the caller flushes denormals, so must every thread, or bits would vary by run.
    std::fesetenv(&callers_mode_);
    take_tasks(thread);
    if (std::fetestexcept(FE_OVERFLOW)) overflowed_ = true;
  }

  // Returns how many it took.
  i64 take_tasks(int thread) {
    i64 done = 0;
    in_task = true;
    try {
      for (size_t t = 0; t < stretches_.size(); ++t) {
        Stretch& stretch = stretches_[(thread + t) % stretches_.size()];
        for (i64 task; !failed_ && (task = stretch.next++) < stretch.end; ++done) {
          function_(context_, task, thread);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    in_task = false;
    return done;
  }

  std::vector<Stretch> stretches_;
  const TaskFunction function_;
  const void* const context_;
  std::fenv_t callers_mode_;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false}, overflowed_{false};
};

}  // namespace

int threads_for(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, available_threads()));
}

void run_tasks(i64 tasks, int threads, TaskFunction function, const void* context) {
  if (tasks > 1 && threads > 1 && !in_task) {
    thread_local Team team;
    const int share = share_of_threads();
    team.shrink(share - 1);
    if (share > 1) {
      return Loop(tasks, std::min<i64>({threads, share, tasks}), function, context).run(team);
    }
  }
  for (i64 task = 0; task < tasks; ++task) function(context, task, 0);
}

extern "C" {

PO_EXPORT int po_thread_count() { return available_threads(); }

PO_EXPORT void po_adopt_thread_limit([[maybe_unused]] int threads) {
#ifdef _OPENMP
  adopted = {std::max(threads, 1), omp_get_max_threads()};
#endif
}

PO_EXPORT int po_has_openmp() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}
}

}  // namespace po
