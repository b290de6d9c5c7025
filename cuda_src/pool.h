#pragma once

#include "device/window.h"

namespace po::cuda {

template <class T, class I>
struct Pool {
  const T* from;
  T* to;
  // Where each maximum is: its tap's number, or its offset in the plane. At most one is set.
  unsigned char* taps;
  i64* indices;
  Slide<I> slide;
  I outer;
  I threads;  // That the grid would have without its loop.
  bool count_padding;
};

enum class Pooling { kMax, kAverage };

template <class T, class I, Pooling Kind>
struct PoolForward {
  PO_KERNEL(pool, pool_forward);
  Pool<T, I> pool;
};

template <class T, class I, Pooling Kind>
struct PoolBackward {
  PO_KERNEL(pool, pool_backward);
  Pool<T, I> pool;
};

template <class T, Pooling Kind>
struct PoolByWarp {
  PO_KERNEL(pool, pool_by_warp);
  Pool<T, i64> pool;
};

template <class T>
struct PoolSelect {
  PO_KERNEL(pool, pool_select);
  Pool<T, i64> pool;
};

}  // namespace po::cuda
