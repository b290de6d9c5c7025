#include "cpu_src/runtime/workers.h"

#include <sched.h>
#include <semaphore.h>

#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "cpu_src/runtime/memory.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace po {

// The caller makes an offer, and may take it back. The worker accepts it, and in the end is idle
// again. kAwaited is kWorking with a caller that has gone to sleep.
enum class State { kIdle, kOffered, kWorking, kAwaited, kDismissed };

struct alignas(kCacheLine) Worker {
  std::atomic<State> state{State::kIdle};
  std::atomic<bool> asleep{false};
  Job* job = nullptr;
  // Semaphores, because posting one never blocks, even if its waiter has lost its core.
  sem_t wake, finished;

  bool change(State from, State to) { return state.compare_exchange_strong(from, to); }

  void tell(State news) {
    state = news;
    if (asleep && asleep.exchange(false)) sem_post(&wake);
  }
};

namespace {

// Waking a thread takes as long as a small kernel. This bridges the gaps between a graph's Ops.
constexpr double kSecondsAwake = 2e-3;
// About a microsecond of spinning.
constexpr int kPausesPerYield = 32;

// Whether `ready` came true in time. If it `yields`, any other thread that wants this core gets it.
template <class Ready>
bool spin_until(const Ready& ready, double seconds, bool yields) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  do {
    for (int i = 0; i < kPausesPerYield; ++i) {
      if (ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    if (yields) sched_yield();
  } while (Clock::now() < end);
  return false;
}

void wait_for(sem_t& semaphore) {
  while (sem_wait(&semaphore) != 0) {
  }  // A signal has interrupted it.
}

// With OMP_PROC_BIND, OpenMP pins the main thread to one core, and a new thread inherits that.
void use_every_place() {
#if defined(_OPENMP) && defined(__linux__)
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  if (CPU_COUNT(&cores) > 0) sched_setaffinity(0, sizeof cores, &cores);
#endif
}

void serve(std::shared_ptr<Worker> self, int thread) {
  use_every_place();
  const auto has_news = [&] { return self->state != State::kIdle; };
  while (self->state != State::kDismissed) {
    if (!spin_until(has_news, kSecondsAwake, true)) {
      self->asleep = true;
      // A caller that has seen the flag has cleared it, and posts the semaphore.
      if (!has_news() || !self->asleep.exchange(false)) wait_for(self->wake);
    }
    if (!self->change(State::kOffered, State::kWorking)) continue;
    self->job->help(thread);
    if (self->state.exchange(State::kIdle) == State::kAwaited) sem_post(&self->finished);
  }
}

// Null if the system refuses.
std::shared_ptr<Worker> start_worker(int thread) {
  auto worker = std::make_shared<Worker>();
  if (sem_init(&worker->wake, 0, 0) || sem_init(&worker->finished, 0, 0)) return nullptr;
  try {
    std::thread(serve, worker, thread).detach();
  } catch (const std::system_error&) {
    return nullptr;
  }
  return worker;
}

}  // namespace

void Team::shrink(size_t size) {
  for (; workers_.size() > size; workers_.pop_back()) workers_.back()->tell(State::kDismissed);
}

void Team::offer(Job& job, size_t helpers) {
  workers_.reserve(helpers);
  while (workers_.size() < helpers) {
    std::shared_ptr<Worker> worker = start_worker(workers_.size() + 1);
    if (!worker) break;
    workers_.push_back(std::move(worker));
  }
  for (offered_ = 0; offered_ < std::min(helpers, workers_.size()); ++offered_) {
    workers_[offered_]->job = &job;
    workers_[offered_]->tell(State::kOffered);
  }
}

void Team::close(double patience) {
  for (size_t i = 0; i < offered_; ++i) workers_[i]->change(State::kOffered, State::kIdle);
  for (size_t i = 0; i < offered_; ++i) {
    Worker& worker = *workers_[i];
    // A worker that is this late has lost its core. Sleeping lets the system give it ours.
    if (!spin_until([&] { return worker.state == State::kIdle; }, patience, false) &&
        worker.change(State::kWorking, State::kAwaited)) {
      wait_for(worker.finished);
    }
  }
}

}  // namespace po
