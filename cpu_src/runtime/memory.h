// Aligned memory for outputs and workspace, with large blocks kept for reuse.
#pragma once

#include <memory>

#include "common_src/error.h"

namespace po {

inline constexpr i64 kCacheLine = 64;

// Uninitialised and aligned to a cache line. Throws MemoryError; free with po_free.
PO_EXPORT void* allocate(i64 bytes);

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(i64 count)
      : data_(static_cast<T*>(allocate(checked_product(count, sizeof(T))))) {}
  T* get() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { po_free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace po
