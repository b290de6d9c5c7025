// Makes an array with any strides contiguous: a thread for each element of the result.
#include "cuda_src/operation.h"

namespace po::cuda {

struct Gather {
  PO_KERNEL("copy.cu", gather_elements);
  void* to;
  const void* from;
  i64 size;
  int item_size, rank;
  // From the innermost axis outwards, for as many as NumPy allows.
  Divisor<i64> sizes[64];
  i64 strides[64];
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

__global__ void __launch_bounds__(kThreads) gather_elements(const __grid_constant__ Gather a) {
  for_each_index(a.size, [&](i64 i) {
    i64 rest = i, offset = 0;
    for (int d = 0; d < a.rank; ++d) offset += peel(rest, a.sizes[d]) * a.strides[d];
    const auto move = [&](auto item) {
      using T = decltype(item);
      static_cast<T*>(a.to)[i] = static_cast<const T*>(a.from)[offset];
    };
    a.item_size == 4   ? move(0)
    : a.item_size == 8 ? move(i64{})
    : a.item_size == 2 ? move(short{})
                       : move(char{});
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {

void gather(Session& session, void* to, const void* from, int item_size, const CopyAxis* axes,
            int count) {
  Gather a{to, from, 1, item_size, 0, {}, {}};
  for (int d = count - 1; d >= 0; --d) {
    if (axes[d].size == 1) continue;
    a.size *= axes[d].size;
    a.sizes[a.rank] = divisor<i64>(axes[d].size), a.strides[a.rank++] = axes[d].from_stride;
  }
  launch(session, blocks_for(a.size), a);
}

}  // namespace po::cuda
#endif
