// Faulting in a fresh page costs more than most kernels spend on its contents, and
// malloc hands large blocks back to the system at once. So freed blocks wait here
// for the next call, which in a training loop asks for the same sizes.
#include "core/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

namespace po {
namespace {

// Below this, malloc reuses memory well enough by itself.
constexpr i64 kSmallestKept = 32 << 10;
constexpr i64 kHugePage = 2 << 20;
// Bounds the search for a fitting block.
constexpr int kMostBlocks = 256;

struct alignas(kCacheLine) Block {
  i64 capacity;  // The data follows this header.
};

// Has no destructor, because arrays are still freed while the interpreter exits.
struct Pool {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  Block* idle[kMostBlocks];  // Oldest first.
  int count = 0;
  i64 idle_bytes = 0, live_bytes = 0, peak_bytes = 0;
  i64 limit = sysconf(_SC_PHYS_PAGES) / 8 * sysconf(_SC_PAGESIZE);

  void lock() { pthread_mutex_lock(&mutex); }
  void unlock() { pthread_mutex_unlock(&mutex); }

  Block* remove(int index) {
    Block* block = idle[index];
    std::copy(idle + index + 1, idle + count--, idle + index);
    idle_bytes -= block->capacity;
    return block;
  }

  void trim(i64 bytes) {
    while (idle_bytes > bytes) std::free(remove(0));
  }

  // The tightest block that wastes under a quarter; of equals the newest, as it is warmest.
  Block* take(i64 bytes) {
    int best = -1;
    for (int i = 0; i < count; ++i) {
      const i64 waste = idle[i]->capacity - bytes;
      if (waste < 0 || waste > bytes / 4) continue;
      if (best < 0 || idle[i]->capacity <= idle[best]->capacity) best = i;
    }
    return best < 0 ? nullptr : remove(best);
  }

  void keep(Block* block) {
    live_bytes -= block->capacity;
    if (block->capacity > limit) return std::free(block);
    if (count == kMostBlocks) std::free(remove(0));
    idle[count++] = block;
    idle_bytes += block->capacity;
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
  return block + 1;
}

extern "C" {

PO_EXPORT void po_free(void* data) {
  if (!data) return;
  Block* block = static_cast<Block*>(data) - 1;
  if (block->capacity < kSmallestKept) return std::free(block);
  std::lock_guard guard(pool);
  pool.keep(block);
}

// Frees the idle blocks and returns their size.
PO_EXPORT i64 po_release_memory() {
  std::lock_guard guard(pool);
  const i64 released = pool.idle_bytes;
  pool.trim(0);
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
