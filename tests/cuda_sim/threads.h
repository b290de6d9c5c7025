// Runs a block's threads as fibers, each until it has to wait for the others.
#pragma once

#include <cstddef>

namespace sim {

struct Index {
  unsigned x, y, z;

  unsigned count() const { return x * y * z; }
  // The coordinates of a place in a grid or a block of this size.
  Index at(unsigned number) const { return {number % x, number / x % y, number / x / y}; }
};

struct Position {
  Index thread, block, block_size, grid;
  unsigned thread_number, block_number;
  char* dynamic_shared;
};
extern Position position;
// A count that changes each time the running block passes a barrier.
extern unsigned barriers_passed;

// Whether an address is on a thread's stack, or in what a kernel can only read.
bool is_local(const void* address);

// A kernel that the host's compiler has built. Each library of them has a list, `sim_entries`.
struct Entry {
  void (*kernel)();
  void (*call)(void (*kernel)(), const void* argument);
  size_t argument_size;
};

void barrier(int line);
// Gives the bits that lane `source` sent, or a lane's own if there is no such lane.
unsigned long shuffle(unsigned mask, unsigned long bits, unsigned source);
unsigned long long compare_and_swap(unsigned long long* word, unsigned long long expected,
                                    unsigned long long value);

// Returns what went wrong, or null.
const char* run_block(const Entry& entry, const void* argument, bool reversed);

}  // namespace sim
