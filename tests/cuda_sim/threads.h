// Runs a block's threads as fibers, each until it has to wait for the others.
#pragma once

#include <cstddef>

namespace sim {

struct Index {
  unsigned x;
};

struct Position {
  Index thread, block, grid;
};
extern Position position;

// A kernel that the host's compiler has built. Each library of them has a list, `sim_entries`.
struct Entry {
  void (*kernel)();
  void (*call)(void (*kernel)(), const void* argument);
  size_t argument_size;
};

void barrier(int line);
unsigned long shuffle_down(unsigned mask, unsigned long bits, unsigned delta);

// Returns what went wrong, or null.
const char* run_block(const Entry& entry, const void* argument, unsigned threads, bool reversed);

}  // namespace sim
