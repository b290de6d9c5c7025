// Device memory. Each allocation ends just before a page that cannot be touched, starts out as
// NaN, and is out of the host's reach except during a copy. And pinned memory on the host.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "state.h"
#include "streams.h"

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
// The size of each pinned block.
auto& pinned = *new std::map<const char*, size_t>;

const Allocation* holding(CUdeviceptr pointer, size_t bytes) {
  auto found = allocations.upper_bound(pointer);
  if (found == allocations.begin()) return nullptr;
  --found;
  return pointer + bytes <= found->first + found->second.size ? &found->second : nullptr;
}

bool is_pinned(const void* pointer, size_t bytes) {
  auto found = pinned.upper_bound(static_cast<const char*>(pointer));
  if (found == pinned.begin()) return false;
  --found;
  return static_cast<const char*>(pointer) + bytes <= found->first + found->second;
}

// Only a copy of pinned memory can be queued. It then reads that memory when its turn comes.
CUresult copy(void* to, const void* from, size_t bytes, CUdeviceptr device, CUstream stream,
              bool may_queue) {
  const Call call;
  if (call.status) return call.status;
  const Allocation* found = holding(device, bytes);
  if (!found) return refuse(CUDA_ERROR_INVALID_VALUE, "a copy lies outside its allocation");
  const bool uploads = reinterpret_cast<CUdeviceptr>(to) == device;
  transfers.push_back(uploads ? bytes : -bytes);
  if (may_queue && is_pinned(uploads ? from : to, bytes))
    return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  if (const CUresult result = finish(stream)) return result;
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

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr pointer) {
  const Call call;
  const Allocation* found = holding(pointer, 1);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  return *start = reinterpret_cast<CUdeviceptr>(found->data), *size = found->size, call.status;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  cuDeviceTotalMem(total, 0);
  return *free = *total - std::min(used, *total), Call().status;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t size) {
  size_t free, total;
  if (const CUresult status = cuMemGetInfo(&free, &total)) return status;
  const Call call;
  if (const CUresult result = uncaptured_call()) return result;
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
  // When no kernel runs, zeros pass for a clear status word and for results that agree.
  if (setting("DRY", 0)) std::memset(made.data, 0, size);
  made.allow(PROT_NONE);
  allocations[*pointer = reinterpret_cast<CUdeviceptr>(made.data)] = made;
  return used += size, ++allocation_count, CUDA_SUCCESS;
}

// Freeing waits for the device, which no capture allows. A fault that it meets shows at the next
// call.
CUresult cuMemFree(CUdeviceptr pointer) {
  const Call call;
  if (call.status) return call.status;
  if (const CUresult result = finish_all(); result != fault()) return result;
  const auto found = allocations.find(pointer);
  if (found == allocations.end()) return refuse(CUDA_ERROR_INVALID_VALUE, "freeing a bad pointer");
  munmap(found->second.pages - kPage, found->second.mapped + 2 * kPage);
  used -= found->second.size;
  allocations.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return copy(reinterpret_cast<void*>(to), from, bytes, to, nullptr, false);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return copy(to, reinterpret_cast<const void*>(from), bytes, from, nullptr, false);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy(reinterpret_cast<void*>(to), from, bytes, to, stream, true);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, reinterpret_cast<const void*>(from), bytes, from, stream, true);
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  const Call call;
  if (const CUresult result = call.status ? call.status : uncaptured_call()) return result;
  char* memory = new char[size];
  // As zeros, which are what a status word that was read too early would most likely hold.
  std::memset(memory, 0, size);
  return pinned[memory] = size, *pointer = memory, CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
  const Call call;
  if (call.status) return call.status;
  if (const CUresult result = finish_all(); result != fault()) return result;
  if (!pinned.erase(static_cast<char*>(pointer)))
    return refuse(CUDA_ERROR_INVALID_VALUE, "freeing a bad pointer");
  return delete[] static_cast<char*>(pointer), CUDA_SUCCESS;
}
