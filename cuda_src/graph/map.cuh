// The "CUDA" mode's elementwise kernel. A thread takes Body::kWidth neighbouring elements of some
// strided arrays. Python writes the Body (pytensor_ops/cuda/_generated.py).
#pragma once

#include "cuda_src/graph/walk.cuh"

namespace po::cuda {

template <class Body>
struct MapArguments {
  char* arrays[Body::kArrays];
  i64 values[Body::kValues];  // Scalars from the host, each in the low bytes.
  i64 size;
  typename Body::Axes walk;
};

// Where one array has a thread's elements.
enum class Layout {
  kDense,     // In a pack at their flat index. The array may end within the last pack.
  kRows,      // In a pack, in a row of whole packs.
  kScalar,    // The array has one element.
  kRepeated,  // They are all the same element.
  kStrided,   // A stride of the first axis apart.
  kApart,     // Anywhere.
};

// One thread's elements.
template <class Body>
struct Elements {
  using I = typename Body::Index;
  static constexpr int kWidth = Body::kWidth;

  const MapArguments<Body>& a;
  I first;
  typename Body::Axes::Offsets offsets;

  // Past the end of the arrays, the last element is repeated.
  PO_DEVICE I index(int j) const { return lesser<I>(first + j, I(a.size) - 1); }
  PO_DEVICE bool is_whole() const { return first + kWidth <= I(a.size); }

  template <class T>
  PO_DEVICE T* address(int k) const {
    return reinterpret_cast<T*>(a.arrays[k] + offsets.of[k]);
  }

  template <Layout layout, class T>
  PO_DEVICE Pack<T, kWidth> load(int k) const {
    const T* const start = reinterpret_cast<const T*>(a.arrays[k]);
    if (layout == Layout::kRows) return load_pack<kWidth>(address<T>(k));
    if (layout == Layout::kDense && is_whole()) return load_pack<kWidth>(start + first);
    Pack<T, kWidth> pack;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      if constexpr (layout == Layout::kDense) {
        pack.at[j] = start[index(j)];
      } else if constexpr (layout == Layout::kStrided) {
        const I offset = offsets.of[k] + j * I(a.walk.axes[0].strides[k]);
        pack.at[j] = *reinterpret_cast<const T*>(a.arrays[k] + offset);
      } else if constexpr (layout == Layout::kApart) {
        pack.at[j] = *reinterpret_cast<const T*>(a.arrays[k] + a.walk.offsets(index(j)).of[k]);
      } else {
        pack.at[j] = j ? pack.at[0] : layout == Layout::kScalar ? *start : *address<T>(k);
      }
    }
    return pack;
  }

  template <Layout layout, class T>
  PO_DEVICE void store(int k, const Pack<T, kWidth>& pack) const {
    static_assert(layout == Layout::kDense || layout == Layout::kRows);
    T* const to =
        layout == Layout::kRows ? address<T>(k) : reinterpret_cast<T*>(a.arrays[k]) + first;
    if (layout == Layout::kRows || is_whole()) return store_pack(to, pack);
#pragma unroll
    for (int j = 0; j < kWidth - 1; ++j) {
      if (first + j < I(a.size)) to[j] = pack.at[j];
    }
  }
};

template <class Body>
__global__ void __launch_bounds__(kThreads) map(const __grid_constant__ MapArguments<Body> a) {
  using I = typename Body::Index;
  for_each_index(I((Unsigned<I>(a.size) + Body::kWidth - 1) / Body::kWidth), [&](I pack) {
    const I first = pack * Body::kWidth;
    Body::apply(Elements<Body>{a, first, a.walk.offsets(first)}, a.values);
  });
}

// Leaves a check's number in the function's status word, unless an earlier check has failed.
PO_DEVICE void report(i64 status, i64 number) {
  atomicCAS(reinterpret_cast<unsigned long long*>(status), 0, number);
}

}  // namespace po::cuda
