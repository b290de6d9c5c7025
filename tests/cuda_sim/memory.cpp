// Device memory. Each allocation ends just before a page that cannot be touched, starts out as
// NaN, and is out of the host's reach except during a copy.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "state.h"

// Present when ASan is.
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace sim {
namespace {

// A card gives 256. Less leaves less room for an overrun to hide in.
constexpr size_t kAlignment = 16;
constexpr unsigned char kUnwritten = 0xff;
const size_t kPage = sysconf(_SC_PAGESIZE);

struct Allocation {
  unsigned char *pages, *data;  // There is a guard page on either side of `pages`.
  size_t mapped, size;
  int device;

  void allow(int access) const { mprotect(pages, mapped, access); }
  template <class Body>
  void for_each_margin(const Body& body) const {
    body(pages, data - pages), body(data + size, pages + mapped - data - size);
  }
};

// Never destroyed, as memory is still freed while the process exits.
auto& allocations = *new std::map<CUdeviceptr, Allocation>;
size_t used = 0;
long allocation_count = 0;

auto& transfers = *new std::vector<long>;

const Allocation* holding(CUdeviceptr pointer, size_t bytes) {
  auto found = allocations.upper_bound(pointer);
  if (found == allocations.begin()) return nullptr;
  --found;
  return pointer + bytes <= found->first + found->second.size ? &found->second : nullptr;
}

CUresult copy(void* to, const void* from, size_t bytes, CUdeviceptr device) {
  const Call call;
  if (call.status) return call.status;
  const Allocation* found = holding(device, bytes);
  if (!found) return refuse(CUDA_ERROR_INVALID_VALUE, "a copy lies outside its allocation");
  transfers.push_back(reinterpret_cast<CUdeviceptr>(to) == device ? bytes : -bytes);
  found->allow(PROT_READ | PROT_WRITE);
  std::memcpy(to, from, bytes);
  found->allow(PROT_NONE);
  return CUDA_SUCCESS;
}

}  // namespace

void open_memory() {
  for (const auto& [_, allocation] : allocations) {
    if (allocation.device != current_device()) continue;
    allocation.allow(PROT_READ | PROT_WRITE);
    if (__asan_poison_memory_region) allocation.for_each_margin(__asan_poison_memory_region);
  }
}

bool close_memory() {
  bool intact = true;
  for (const auto& [_, allocation] : allocations) {
    if (allocation.device != current_device()) continue;
    allocation.for_each_margin([&](const unsigned char* margin, size_t size) {
      if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(margin, size);
      intact &= std::count(margin, margin + size, kUnwritten) == static_cast<long>(size);
    });
    allocation.allow(PROT_NONE);
  }
  return intact;
}

}  // namespace sim

using namespace sim;

extern "C" long sim_bytes_in_use() { return used; }
extern "C" long sim_allocation_count() { return allocation_count; }
// Each copy's bytes, negative for a download.
extern "C" long sim_transfer_count() { return transfers.size(); }
extern "C" long sim_transfer(long index) { return transfers[index]; }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  const Call call;
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_NOT_SUPPORTED;
  const Allocation* found = holding(pointer, 1);
  return found ? (*static_cast<int*>(value) = found->device, call.status)
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  cuDeviceTotalMem(total, 0);
  return *free = *total - std::min(used, *total), Call().status;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t size) {
  size_t free, total;
  if (const CUresult status = cuMemGetInfo(&free, &total)) return status;
  const Call call;
  if (size == 0) return refuse(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  if (size > free) return CUDA_ERROR_OUT_OF_MEMORY;
  const size_t mapped = (size + kPage - 1) / kPage * kPage;
  void* memory = mmap(nullptr, mapped + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  unsigned char* pages = static_cast<unsigned char*>(memory) + kPage;
  const Allocation made{pages, pages + (mapped - size) / kAlignment * kAlignment, mapped, size,
                        current_device()};
  made.allow(PROT_READ | PROT_WRITE);
  std::memset(pages, kUnwritten, mapped);
  made.allow(PROT_NONE);
  allocations[*pointer = reinterpret_cast<CUdeviceptr>(made.data)] = made;
  return used += size, ++allocation_count, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  const Call call;
  if (call.status) return call.status;
  const auto found = allocations.find(pointer);
  if (found == allocations.end()) return refuse(CUDA_ERROR_INVALID_VALUE, "freeing a bad pointer");
  munmap(found->second.pages - kPage, found->second.mapped + 2 * kPage);
  used -= found->second.size;
  allocations.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return copy(reinterpret_cast<void*>(to), from, bytes, to);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return copy(to, reinterpret_cast<const void*>(from), bytes, from);
}
