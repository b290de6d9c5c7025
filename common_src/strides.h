// Walks over arrays with any strides.
#pragma once

#include <algorithm>

#include "common_src/shape.h"

namespace po {

// One axis of a copy between two arrays. Strides are in elements.
struct CopyAxis {
  i64 size, to_stride, from_stride;
};

// Calls body(to, from) at each index of the `count` outer axes, none of which may be empty.
template <class To, class From, class Body>
inline __attribute__((always_inline)) void for_each_index(To* to, const From* from,
                                                          const CopyAxis* axes, int count,
                                                          const Body& body) {
  i64 index[kMostAxes];
  std::fill_n(index, count, 0);
  for (;;) {
    body(to, from);
    int d = count - 1;
    for (; d >= 0 && ++index[d] == axes[d].size; --d) {
      index[d] = 0;
      to -= (axes[d].size - 1) * axes[d].to_stride;
      from -= (axes[d].size - 1) * axes[d].from_stride;
    }
    if (d < 0) return;
    to += axes[d].to_stride;
    from += axes[d].from_stride;
  }
}

// The copy that would put a tensor in C order.
struct ToCOrder {
  explicit ToCOrder(const po_tensor& tensor) {
    for (int d = tensor.ndim - 1; d >= 0; --d) {
      axes[d] = {tensor.shape[d], elements, tensor.strides[d] / item_size(tensor)};
      is_needed |= axes[d].size != 1 && axes[d].from_stride != elements;
      elements = checked_product(elements, tensor.shape[d]);
    }
    is_needed &= elements > 0;
  }

  CopyAxis axes[kMostAxes];
  i64 elements = 1;
  bool is_needed = false;
};

// Calls body(first, count, stride) for rows of a tensor of T that cover it in C order.
template <class T, class Body>
void for_each_row(const po_tensor& tensor, const Body& body) {
  const ToCOrder copy(tensor);
  const T* const data = static_cast<const T*>(tensor.data);
  if (!copy.is_needed) return body(data, copy.elements, i64{1});
  const CopyAxis row = copy.axes[tensor.ndim - 1];
  CopyAxis outer[kMostAxes];
  for (int d = 0; d < tensor.ndim; ++d) outer[d] = {copy.axes[d].size, 0, copy.axes[d].from_stride};
  for_each_index(data, data, outer, tensor.ndim - 1,
                 [&](const T*, const T* first) { body(first, row.size, row.from_stride); });
}

}  // namespace po
