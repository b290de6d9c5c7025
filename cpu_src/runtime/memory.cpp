// Faulting in a fresh page costs more than most kernels spend on its contents, and
// malloc hands large blocks back to the system at once. So freed blocks wait here
// for the next call, which in a training loop asks for the same sizes. Blocks are split and
// joined again, so that layers of different sizes can use the same pages in turn.
#include "cpu_src/runtime/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace po {
namespace {

#ifdef __SANITIZE_ADDRESS__
// The pool would hide overruns from ASan.
constexpr i64 kSmallestKept = INT64_MAX;
#else
// Below this, malloc reuses memory well enough by itself.
constexpr i64 kSmallestKept = 32 << 10;
#endif
constexpr i64 kHugePage = 2 << 20;
// Bounds the search for a fitting block.
constexpr int kMostSearched = 256;
// A block is split for no request that is this much smaller, which would pin it for little.
constexpr i64 kMostSplit = 8;

struct alignas(kCacheLine) Block {
  i64 capacity;  // The data follows this header.
  // Its neighbours in one allocation of the system's, and while it is idle, in the pool's list.
  Block *before = nullptr, *after = nullptr, *older = nullptr, *newer = nullptr;
  bool idle = false;
};

// Has no destructor, because arrays are still freed while the interpreter exits.
struct Pool {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  Block *oldest = nullptr, *newest = nullptr;
  i64 idle_bytes = 0, live_bytes = 0, peak_bytes = 0;
  i64 limit = sysconf(_SC_PHYS_PAGES) / 8 * sysconf(_SC_PAGESIZE);

  void lock() { pthread_mutex_lock(&mutex); }
  void unlock() { pthread_mutex_unlock(&mutex); }

  void insert(Block* block) {
    block->idle = true, block->older = newest, block->newer = nullptr;
    (newest ? newest->newer : oldest) = block;
    newest = block;
    idle_bytes += block->capacity;
  }

  Block* remove(Block* block) {
    (block->older ? block->older->newer : oldest) = block->newer;
    (block->newer ? block->newer->older : newest) = block->older;
    block->idle = false;
    idle_bytes -= block->capacity;
    return block;
  }

  // Only a whole allocation can go back. Returns the bytes freed.
  i64 trim(i64 bytes) {
    const i64 had = idle_bytes;
    for (Block *block = oldest, *next; block && idle_bytes > bytes; block = next) {
      next = block->newer;
      if (!block->before && !block->after) std::free(remove(block));
    }
    return had - idle_bytes;
  }

  // From the tightest block; of equals the newest, as it is warmest.
  Block* take(i64 bytes) {
    Block* best = nullptr;
    int left = kMostSearched;
    for (Block* block = newest; block && left-- > 0; block = block->older) {
      if (block->capacity < bytes || block->capacity / kMostSplit > bytes) continue;
      if (!best || block->capacity < best->capacity) best = block;
    }
    if (!best) return nullptr;
    remove(best);
    const i64 used = (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    if (const i64 spare = best->capacity - used - i64{sizeof(Block)}; spare >= kSmallestKept) {
      Block* rest = new (reinterpret_cast<char*>(best + 1) + used) Block{spare, best, best->after};
      if (rest->after) rest->after->before = rest;
      best->capacity = used, best->after = rest;
      insert(rest);
    }
    return best;
  }

  static Block* join(Block* first, Block* second) {
    first->capacity += sizeof(Block) + second->capacity;
    first->after = second->after;
    if (first->after) first->after->before = first;
    return first;
  }

  void keep(Block* block) {
    live_bytes -= block->capacity;
    if (block->before && block->before->idle) block = join(remove(block->before), block);
    if (block->after && block->after->idle) join(block, remove(block->after));
    if (block->capacity > limit && !block->before && !block->after) return std::free(block);
    insert(block);
    // A loop needs different sizes at different moments, so more than its peak.
    trim(std::min(limit, 2 * peak_bytes));
  }
} pool;

[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { pool.lock(); }, [] { pool.unlock(); }, [] { pool.unlock(); });

Block* fresh_block(i64 bytes) {
  const bool huge = bytes >= 2 * kHugePage;
  const size_t total = sizeof(Block) + static_cast<size_t>(bytes);
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : kCacheLine, total) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  if (huge) madvise(memory, total, MADV_HUGEPAGE);
#endif
  return new (memory) Block{bytes};
}

Block* large_block(i64 bytes) {
  std::lock_guard guard(pool);
  Block* block = pool.take(bytes);
  if (!block) block = fresh_block(bytes);
  if (!block) {
    pool.trim(0);
    block = fresh_block(bytes);
  }
  if (block) {
    pool.live_bytes += block->capacity;
    pool.peak_bytes = std::max(pool.peak_bytes, pool.live_bytes);
  }
  return block;
}

}  // namespace

void* allocate(i64 bytes) {
  Block* block = bytes < kSmallestKept ? fresh_block(bytes) : large_block(bytes);
  if (!block) fail(PO_MEMORY_ERROR, "cannot allocate ", bytes, " bytes");
  ASAN_POISON_MEMORY_REGION(block, sizeof *block);
  return block + 1;
}

extern "C" {

PO_EXPORT void po_free(void* data) {
  if (!data) return;
  Block* block = static_cast<Block*>(data) - 1;
  ASAN_UNPOISON_MEMORY_REGION(block, sizeof *block);
  if (block->capacity < kSmallestKept) return std::free(block);
  std::lock_guard guard(pool);
  pool.keep(block);
}

// Frees the idle blocks and returns their size.
PO_EXPORT i64 po_release_memory() {
  std::lock_guard guard(pool);
  const i64 released = pool.trim(0);
  pool.peak_bytes = pool.live_bytes;
  return released;
}

PO_EXPORT void po_set_pool_limit(i64 bytes) {
  std::lock_guard guard(pool);
  pool.limit = bytes;
  pool.trim(bytes);
}
}

}  // namespace po
