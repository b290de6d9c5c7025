#include "cpu_src/runtime/prepared.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "cpu_src/runtime/memory.h"

namespace po {
namespace {

// Other shapes of the data may need other recipes. Beyond this many, the oldest goes.
constexpr size_t kMostKept = 4;

struct Kept {
  Recipe recipe;
  std::shared_ptr<const void> data;
};

struct Constant {
  int holders = 0;
  std::vector<Kept> kept;
};

// Freeing prepared data takes this lock, so none may be freed while it is held.
std::mutex mutex;
// Never destroyed, because arrays are still freed while the interpreter exits.
auto& constants = *new std::unordered_map<const void*, Constant>;

[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

extern "C" {

// The array that starts here must not change until it has been dropped as often as held.
PO_EXPORT void po_hold_constant(const void* data) {
  const std::lock_guard guard(mutex);
  ++constants[data].holders;
}

PO_EXPORT void po_drop_constant(const void* data) {
  std::vector<Kept> freed;
  const std::lock_guard guard(mutex);
  if (Constant& constant = constants[data]; --constant.holders == 0) {
    freed.swap(constant.kept);
    constants.erase(data);
  }
}
}

bool is_constant(const void* data) {
  const std::lock_guard guard(mutex);
  return constants.count(data);
}

std::shared_ptr<const void> prepare(const void* source, const Recipe& recipe, i64 bytes,
                                    const std::function<void(void*)>& fill) {
  std::unique_lock guard(mutex);
  const auto found = constants.find(source);
  // The running call holds the constant, so this stays valid without the lock.
  std::vector<Kept>* const kept = found == constants.end() ? nullptr : &found->second.kept;
  for (size_t i = 0; kept && i < kept->size(); ++i) {
    if ((*kept)[i].recipe == recipe) return (*kept)[i].data;
  }
  guard.unlock();
  std::shared_ptr<void> made(allocate(bytes), [is_kept = kept != nullptr](void* data) {
    if (is_kept) po_drop_constant(data);
    po_free(data);
  });
  if (kept) po_hold_constant(made.get());
  fill(made.get());
  if (!kept) return made;
  Kept oldest;
  const std::lock_guard again(mutex);
  kept->insert(kept->begin(), {recipe, made});
  if (kept->size() > kMostKept) oldest = std::move(kept->back()), kept->pop_back();
  return made;
}

}  // namespace po
