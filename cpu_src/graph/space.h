// The indices over which several strided arrays are walked together, on as few axes as they allow.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "common_src/shape.h"

namespace po::graph {

// Axis 0 is the innermost. There are always at least two, which may have size 1.
class Space {
 public:
  // array(k) gives each of `count` tensors. They have the rank of `domain`, and broadcast to it.
  // The axes follow the order in memory of array `leader`, or C's order if that is -1.
  template <class Arrays>
  Space(const po_tensor& domain, int count, const Arrays& array, int leader)
      : count_(count), strides_((domain.ndim + 2) * count) {
    const auto step = [&](int k, int d) {
      return array(k).shape[d] == 1 ? 0 : array(k).strides[d];
    };
    // A step of 0 wraps around, so an axis that the leader lacks becomes the outermost.
    const auto pitch = [&](int d) { return std::uint64_t(std::abs(step(leader, d))) - 1; };
    int order[kMostAxes], axes = 0;
    for (int d = domain.ndim - 1; d >= 0; --d) {
      if (domain.shape[d] == 1) continue;
      int place = axes++;
      for (; leader >= 0 && place > 0 && pitch(order[place - 1]) > pitch(d); --place) {
        order[place] = order[place - 1];
      }
      order[place] = d;
    }
    for (int i = 0; i < axes; ++i) {
      const int d = order[i];
      bool continues = rank_ > 0;
      for (int k = 0; continues && k < count; ++k) {
        continues = step(k, d) == sizes_[rank_ - 1] * strides(rank_ - 1)[k];
      }
      if (continues) {
        sizes_[rank_ - 1] *= domain.shape[d];
        continue;
      }
      for (int k = 0; k < count; ++k) strides_[rank_ * count + k] = step(k, d);
      sizes_[rank_++] = domain.shape[d];
    }
    while (rank_ < 2) sizes_[rank_++] = 1;
  }

  int rank() const { return rank_; }
  i64 size(int axis) const { return sizes_[axis]; }
  // Each array's, in bytes.
  const i64* strides(int axis) const { return strides_.data() + axis * count_; }

  bool is_constant(int array) const {
    for (int axis = 0; axis < rank_; ++axis) {
      if (strides(axis)[array] != 0) return false;
    }
    return true;
  }

  i64 elements() const {
    i64 product = 1;
    for (int axis = 0; axis < rank_; ++axis) product *= sizes_[axis];
    return product;
  }

 private:
  int count_, rank_ = 0;
  i64 sizes_[kMostAxes];
  std::vector<i64> strides_;
};

}  // namespace po::graph
