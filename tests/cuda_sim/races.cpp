// Kernels built with -fsanitize=thread call a hook before each load and store. These hooks take the
// place of ThreadSanitizer's, and remember who last wrote and read each byte. So a race shows
// whatever order the threads ran in, and even if it leaves the values right.
#include "races.h"

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "threads.h"

namespace sim::races {
namespace {

constexpr unsigned kNobody = -1, kSeveral = -2;
constexpr size_t kBytesInPage = 1024;

struct Access {
  unsigned block = kNobody, thread = 0, barriers = 0;
};

struct History {
  Access write, reads;
};

using Page = std::array<History, kBytesInPage>;

auto& pages = *new std::unordered_map<std::uintptr_t, Page>;
auto& first_race = *new std::string;
const std::vector<std::pair<char*, size_t>>* shared_arrays;

bool is_shared(const char* address) {
  for (const auto& [array, size] : *shared_arrays) {
    if (array <= address && address < array + size) return true;
  }
  return false;
}

// A barrier orders the threads of a block. Nothing orders blocks, and a shuffle orders no memory.
void check(const Access& before, const Access& now, bool shared, const char* what) {
  if (before.block == kNobody || !first_race.empty()) return;
  const bool same_block = before.block == now.block;
  if (same_block && (before.thread == now.thread || before.barriers != now.barriers)) return;
  first_race = std::string("a race between ") + (same_block ? "threads" : "blocks") + " in " +
               (shared ? "shared" : "global") + " memory: thread " + std::to_string(now.thread) +
               " of block " + std::to_string(now.block) + " " + what;
}

void note_read(Access& reads, const Access& now) {
  if (reads.block != now.block) {
    reads = reads.block == kNobody ? now : Access{kSeveral};
  } else if (reads.barriers != now.barriers) {
    reads = now;
  } else if (reads.thread != now.thread) {
    reads.thread = kSeveral;
  }
}

void touch(const void* start, size_t size, bool writes) {
  if (is_local(start)) return;
  const bool shared = is_shared(static_cast<const char*>(start));
  const Access now{position.block_number, position.thread_number, barriers_passed};
  const auto first = reinterpret_cast<std::uintptr_t>(start);
  Page* page = nullptr;
  for (std::uintptr_t byte = first; byte < first + size; ++byte) {
    if (!page || byte % kBytesInPage == 0) page = &pages[byte / kBytesInPage];
    History& history = (*page)[byte % kBytesInPage];
    // Blocks take turns in the same static arrays, which on a card would be different memory.
    if (shared && history.write.block != now.block) history.write = {};
    if (shared && history.reads.block != now.block) history.reads = {};
    check(history.write, now, shared,
          writes ? "writes what another has written" : "reads what another has written");
    if (writes) {
      check(history.reads, now, shared, "writes what another has read");
      history.write = now;
    } else {
      note_read(history.reads, now);
    }
  }
}

}  // namespace

void start_launch(const std::vector<std::pair<char*, size_t>>& shared) {
  shared_arrays = &shared;
  pages.clear(), first_race.clear();
}

const char* found() { return first_race.empty() ? nullptr : first_race.c_str(); }

extern "C" {

#define HOOKS(bytes)                                                       \
  void __tsan_read##bytes(void* at) { touch(at, bytes, false); }           \
  void __tsan_write##bytes(void* at) { touch(at, bytes, true); }           \
  void __tsan_unaligned_read##bytes(void* at) { touch(at, bytes, false); } \
  void __tsan_unaligned_write##bytes(void* at) { touch(at, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { touch(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { touch(at, bytes, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}

}  // namespace sim::races
