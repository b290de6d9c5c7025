#include "cpu_src/operation.h"

namespace po {
namespace {
const Entry<void(const po_call&)>* kernels = nullptr;
}

CpuKernel::CpuKernel(const char* operation, void (*run)(const po_call&))
    : Entry(kernels, operation, run) {}

extern "C" PO_EXPORT const Entry<void(const po_call&)>* po_kernels() { return kernels; }

static void copy_to_c_order(void* to, const po_tensor& tensor, const ToCOrder& copy) {
  const int threads = threads_for(copy.elements);
  const CopyAxis* const end = copy.axes + tensor.ndim;
  const CopyAxis* const first = std::find_if(copy.axes, end, [](auto a) { return a.size > 1; });
  const i64 step = ceil_div(first->size, threads);
  parallel_for(ceil_div(first->size, step), threads, [&](i64 task, int) {
    const Range part = piece(task, step, first->size);
    CopyAxis own[kMostAxes];
    const int count = std::copy(first, end, own) - own;
    own[0].size = part.size();
    with_item_of_size(item_size(tensor), [&](auto item) {
      using T = decltype(item);
      copy_strided(static_cast<T*>(to) + part.begin * first->to_stride,
                   static_cast<const T*>(tensor.data) + part.begin * first->from_stride, own,
                   count);
    });
  });
}

const void* in_c_order(const po_tensor& tensor, Buffer<char>& storage) {
  const ToCOrder copy(tensor);
  if (!copy.is_needed) return tensor.data;
  storage = Buffer<char>(checked_product(copy.elements, item_size(tensor)));
  copy_to_c_order(storage.get(), tensor, copy);
  return storage.get();
}

}  // namespace po
