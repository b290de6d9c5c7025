// For kernels in which a thread takes a pack of neighbouring elements from each array.
#pragma once

#include "cuda_src/device/unroll.cuh"

namespace po::cuda {

// The pack that starts at element `first` of dense arrays of `size` elements. It moves element by
// element if the arrays are misaligned or end within it, and holds zeros past their end.
template <class T>
struct PackAt {
  using Values = Pack<T, kPack<T>>;

  PO_DEVICE PackAt(i64 first, i64 size, bool aligned)
      : first(first), size(size), whole(aligned && first + kPack<T> <= size) {}

  PO_DEVICE Values load(const T* array) const {
    if (whole) return load_pack<kPack<T>>(array + first);
    Values values;
    PO_EACH(k, kPack<T>) values.at[k] = first + k < size ? array[first + k] : 0;
    return values;
  }

  PO_DEVICE void store(T* array, const Values& values) const {
    if (whole) return store_pack(array + first, values);
    PO_EACH(k, kPack<T>) {
      if (first + k < size) array[first + k] = values.at[k];
    }
  }

  i64 first, size;
  bool whole;
};

// Calls body(a PackAt) for all the packs of `size` elements.
template <class T, class Body>
PO_DEVICE void for_each_pack(i64 size, bool aligned, const Body& body) {
  const unsigned step = gridDim.x * blockDim.x * kPack<T>;
#pragma unroll 1
  for (i64 i = (blockIdx.x * blockDim.x + threadIdx.x) * kPack<T>; i < size; i += step) {
    body(PackAt<T>(i, size, aligned));
  }
}

// The pack of f's results on the packs' elements.
template <class F, class T, class... Others>
PO_DEVICE Pack<T, kPack<T>> map_pack(const F& f, const Pack<T, kPack<T>>& x,
                                     const Others&... others) {
  Pack<T, kPack<T>> result;
  PO_EACH(k, kPack<T>) result.at[k] = f(x.at[k], others.at[k]...);
  return result;
}

}  // namespace po::cuda
