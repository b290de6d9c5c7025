// Gathers and scatters by integer arrays. An index becomes an offset in bytes, called a key.
//
// A scatter sorts its positions by key, so that one thread makes the change to each element.
// Atomics would change the rounding from run to run. Where a key is much repeated, its values are
// first added in a tree: level 1 has the sum of each aligned run of 16 sorted places that share a
// key, level 2 of each such run of 256, and so on.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

template <class T>
PO_DEVICE T& shifted(T& element, i64 bytes) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(&element) + bytes);
}

// Neighbouring elements that share a key, and are moved and added as one.
template <class T>
struct __align__(16) Several {
  PO_DEVICE Several operator+(const Several& other) const {
    const Pack<T, kPack<T>> terms = load_pack<kPack<T>>(other.at);
    Several sum;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) sum.at[j] = at[j] + terms.at[j];
    return sum;
  }

  T at[kPack<T>];
};

template <class T>
PO_DEVICE Several<T>& several(T& first) {
  PO_REQUIRE_ALIGNED(&first, 16);
  return reinterpret_cast<Several<T>&>(first);
}

inline constexpr int kLevelBits = 4, kFanIn = 1 << kLevelBits;

// As sort.cuh leaves them.
struct Sorted {
  const i64* keys;
  i64 count;

  PO_DEVICE i64 key(i64 place) const { return keys[place]; }
  PO_DEVICE i64 position(i64 place) const { return keys[count + place]; }

  // The first place after `begin` with another key. Most keys are rare, so the search starts near.
  PO_DEVICE i64 end_of_key(i64 begin) const {
    const i64 own = key(begin);
    i64 last = begin, step = 1;
    for (; last + step < count && key(last + step) == own; step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2) {
      if (last + step < count && key(last + step) == own) last += step;
    }
    return last + 1;
  }
};

// One sum of the tree, for the run that starts at `place`. For level 1, `below` is the
// first of all the values, and otherwise the first of the sums that make up this one.
template <class T, class Y>
PO_DEVICE void sum_run(T& sum, Y& below, i64 stride, i64 level, const Sorted& sorted, i64 place) {
  if (sorted.key(place) != sorted.key(place + (i64(1) << kLevelBits * level) - 1)) return;
  const auto term = [&](int j) {
    return shifted(below, (level == 1 ? sorted.position(place + j) : j) * stride);
  };
  T total = T(term(0));
#pragma unroll
  for (int j = 1; j < kFanIn; ++j) total = T(total + term(j));
  sum = total;
}

// If `place` is the first with its key, adds that key's values to the target. `first_sum` starts
// the tree, which has its `levels` one after another.
template <class T, class Y>
PO_DEVICE void scatter_sum(T& base, Y& first_value, i64 value_stride, T& first_sum, i64 sum_stride,
                           i64 levels, const Sorted& sorted, i64 place) {
  constexpr int kInFlight = sizeof(T) < 16 ? 4 : 2;  // More packs would spill.
  const i64 key = sorted.key(place);
  if (place > 0 && sorted.key(place - 1) == key) return;
  T total = shifted(base, key);
  if (place + 1 == sorted.count || sorted.key(place + 1) != key) {  // As most are, it is alone.
    shifted(base, key) = T(total + shifted(first_value, sorted.position(place) * value_stride));
    return;
  }
  const i64 end = sorted.end_of_key(place);
  while (place < end) {
    // The highest level that has a run from here, and as many runs as no higher level covers.
    int bits = 0;
    i64 level_start = 0;
    for (; bits < kLevelBits * levels; bits += kLevelBits) {
      const i64 run = i64(kFanIn) << bits;
      if ((place & (run - 1)) != 0 || place + run > end) break;
      if (bits > 0) level_start += sorted.count >> bits;
    }
    const i64 first = place >> bits, stop = lesser((first | (kFanIn - 1)) + 1, end >> bits);
    if (bits == 0) {
#pragma unroll kInFlight
      for (i64 j = first; j < stop; ++j) {
        total = T(total + shifted(first_value, sorted.position(j) * value_stride));
      }
    } else {
#pragma unroll kInFlight
      for (i64 j = first; j < stop; ++j) {
        total = T(total + shifted(first_sum, (level_start + j) * sum_stride));
      }
    }
    place = stop << bits;
  }
  shifted(base, key) = total;
}

// If `place` is the last with its key, its value alone changes the target, as in NumPy.
template <bool kAdds, class T, class Y>
PO_DEVICE void scatter_last(T& base, Y& first_value, i64 value_stride, const Sorted& sorted,
                            i64 place) {
  const i64 key = sorted.key(place);
  if (place + 1 < sorted.count && sorted.key(place + 1) == key) return;
  const Y value = shifted(first_value, sorted.position(place) * value_stride);
  T& target = shifted(base, key);
  target = kAdds ? T(target + value) : T(value);
}

}  // namespace po::cuda
