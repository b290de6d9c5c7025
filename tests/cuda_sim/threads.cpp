// One warp at a time runs as far as it can, so a missing barrier shows in one order or the other.
#include "threads.h"

#include <sys/mman.h>

#include <cstdlib>
#include <utility>

#ifdef __x86_64__
// Ten times faster than ucontext, which saves the signal mask.
extern "C" void sim_switch(void** save, void* resume);
asm(R"(
  .text
  sim_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");
#else
#include <ucontext.h>
#endif

namespace sim {

Position position;
unsigned barriers_passed = 0;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
// Not a multiple of a page, so that the stacks' tops do not all share a few cache sets.
constexpr size_t kStackBytes = (64 << 10) + 320;

#ifdef __x86_64__
struct Context {
  void* top;

  void start(char* stack, void (*function)()) {
    // Six registers, the function, and a return address that is never used.
    void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;
    frame[6] = reinterpret_cast<void*>(function), frame[7] = nullptr;
    top = frame;
  }
  void switch_to(Context& other) { sim_switch(&top, other.top); }
};
#else
struct Context {
  ucontext_t state;

  void start(char* stack, void (*function)()) {
    getcontext(&state);
    state.uc_stack = {stack, 0, kStackBytes};
    makecontext(&state, function, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};
#endif

enum class State { kReady, kAtBarrier, kAtShuffle, kDone };

struct Fiber {
  Context context;
  State state;
  int line;
  unsigned mask, source;
  unsigned long sent, received;
};

Fiber fibers[kMostThreads];
Index thread_indices[kMostThreads];
Context scheduler;
const Entry* running;
const void* running_argument;
char* const stacks =
    static_cast<char*>(mmap(nullptr, kMostThreads* kStackBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));

Fiber& current() { return fibers[position.thread_number]; }

void wait_as(State state) {
  current().state = state;
  current().context.switch_to(scheduler);
}

void thread_main() {
  running->call(running->kernel, running_argument);
  wait_as(State::kDone);
}

const char* run_warp(unsigned first, unsigned lanes, bool reversed) {
  Fiber* warp = fibers + first;
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned number = position.thread_number = first + (reversed ? lanes - 1 - i : i);
      position.thread = thread_indices[number];
      if (current().state == State::kReady) scheduler.switch_to(current().context);
      if (current().state == State::kAtShuffle) shuffling |= 1u << number % kWarp;
    }
    if (!shuffling) return nullptr;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      if (!(shuffling >> lane & 1)) continue;
      if (warp[lane].mask != shuffling) return "a shuffle names lanes that are absent";
      const unsigned source = warp[lane].source;
      warp[lane].received = warp[source < kWarp ? source : lane].sent;
      warp[lane].state = State::kReady;
    }
  }
}

}  // namespace

bool is_local(const void* address) {
  const auto within = [&](const void* start, size_t size) {
    return reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(start) < size;
  };
  if (!running) return true;  // A library of kernels is being loaded.
  return within(stacks, kMostThreads * kStackBytes) || within(&position, sizeof position) ||
         within(running_argument, running->argument_size);
}

// Fibers take turns, so this is atomic. It is here to be out of the race detector's sight.
unsigned long long compare_and_swap(unsigned long long* word, unsigned long long expected,
                                    unsigned long long value) {
  return std::exchange(*word, *word == expected ? value : *word);
}

void barrier(int line) {
  current().line = line;
  wait_as(State::kAtBarrier);
}

unsigned long shuffle(unsigned mask, unsigned long bits, unsigned source) {
  current().mask = mask, current().sent = bits, current().source = source;
  wait_as(State::kAtShuffle);
  return current().received;
}

const char* run_block(const Entry& entry, const void* argument, bool reversed) {
  const unsigned threads = position.block_size.count();
  if (stacks == MAP_FAILED) std::abort();
  running = &entry, running_argument = argument;
  for (unsigned t = 0; t < threads; ++t) {
    thread_indices[t] = position.block_size.count() == position.block_size.x
                            ? Index{t, 0, 0}
                            : position.block_size.at(t);
    fibers[t].context.start(stacks + t * kStackBytes, thread_main);
    fibers[t].state = State::kReady;
  }
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  for (;; ++barriers_passed) {
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = (reversed ? warps - 1 - i : i) * kWarp;
      const unsigned lanes = threads - first < kWarp ? threads - first : kWarp;
      if (const char* error = run_warp(first, lanes, reversed)) return error;
    }
    const bool done = fibers[0].state == State::kDone;
    for (unsigned t = 0; t < threads; ++t) {
      if ((fibers[t].state == State::kDone) != done ||
          (!done && fibers[t].line != fibers[0].line)) {
        return "the threads of a block do not all reach the same barrier";
      }
      fibers[t].state = State::kReady;
    }
    if (done) return running = nullptr, nullptr;
  }
}

}  // namespace sim
