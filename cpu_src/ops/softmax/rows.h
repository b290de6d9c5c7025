// The two kinds of row that the formulas of shared/softmax.h compute on, in vectors.
#pragma once

#include "common_src/ops/softmax.h"
#include "cpu_src/simd/math.h"

namespace po::softmax {

// Vectors summed before their total joins the row's, which keeps rounding errors small.
inline constexpr i64 kStretch = 128;

template <class T>
struct Arrays {
  const T *first, *second;
  T* result;
};

template <class T>
struct Math {
  using Real = T;
  using Value = Vec<T>;
  static PO_INLINE Value exp(Value x) { return exp_of_negative<T>(x); }
  static PO_INLINE Value log(Value x) { return log_of_normal<T>(x); }
};

// One contiguous row. Every lane of a reduction holds the same value.
template <class T>
struct Along : Math<T> {
  using V = Vec<T>;
  template <class Count>
  struct At {
    i64 offset;
    Count count;
  };

  Arrays<T> arrays;
  i64 size, label;
  Labelling<T> labelling;
  const T* gradient;
  T* loss;

  template <class P>
  PO_INLINE V first(P at) const {
    return load(arrays.first + at.offset, at.count);
  }
  template <class P>
  PO_INLINE V second(P at) const {
    return load(arrays.second + at.offset, at.count);
  }
  template <class P>
  PO_INLINE V written(P at) const {
    return load(arrays.result + at.offset, at.count);
  }
  template <class P>
  PO_INLINE void write(P at, V value) const {
    store(arrays.result + at.offset, value, at.count);
  }
  template <class P>
  PO_INLINE V if_label(P at, V value) const {
    const Int<T> lane = std::clamp<i64>(label - at.offset, -1, kLanes<T>);
    return lane_numbers<Int<T>>() == lane ? value : V{};
  }
  V at_label() const { return splat(arrays.first[label]); }
  // Such a row is never computed if it is ignored.
  PO_INLINE V unless_ignored(V value) const { return value; }
  V upstream() const { return splat(*gradient); }
  void write_loss(V value) const { *loss = value[0]; }

  template <class F>
  PO_INLINE void each(const F& f) const {
    for_each_vector<T>(size, [&](i64 i, auto count) { f(At<decltype(count)>{i, count}); });
  }

  template <class F>
  PO_INLINE V sum(const F& f) const {
    const i64 whole = size / kLanes<T> * kLanes<T>;
    V total = last(f, V{});
    for (i64 begin = 0; begin < whole; begin += kStretch * kLanes<T>) {
      V part{};
      for (i64 i = begin; i < std::min(begin + kStretch * kLanes<T>, whole); i += kLanes<T>) {
        fetch_next(arrays.first, i), fetch_next(arrays.second ? arrays.second : arrays.first, i);
        part += f(At<Whole>{i, {}});
      }
      total += part;
    }
    return across_lanes<T>(total, [](V a, V b) { return a + b; });
  }

  template <class F>
  PO_INLINE V max(const F& f) const {
    V even = last(f, splat(-std::numeric_limits<T>::infinity())), odd = even;
    i64 i = 0;
    for (; i + 2 * kLanes<T> <= size; i += 2 * kLanes<T>) {
      even = greater_of(f(At<Whole>{i, {}}), even);
      odd = greater_of(f(At<Whole>{i + kLanes<T>, {}}), odd);
    }
    if (i + kLanes<T> <= size) even = greater_of(f(At<Whole>{i, {}}), even);
    return across_lanes<T>(greater_of(even, odd), [](V a, V b) { return greater_of(a, b); });
  }

  // The next row, which the memory would otherwise deliver only once this one is done.
  PO_INLINE void fetch_next(const T* row, i64 i) const { __builtin_prefetch(row + size + i, 0, 2); }

  // f of the partial vector at the end, with `neutral` in the lanes beyond.
  template <class F>
  PO_INLINE V last(const F& f, V neutral) const {
    const int count = size % kLanes<T>;
    if (count == 0) return neutral;
    return lane_numbers<Int<T>>() < count ? f(At<int>{size - count, count}) : neutral;
  }
};

// A vector of rows, `count` of them. A place is a class.
template <class T, class Count>
struct Across : Math<T> {
  using V = Vec<T>;

  Arrays<T> arrays;
  i64 size, pitch;
  Count count;
  V labels;  // Negative in a row that is ignored.
  Labelling<T> labelling;
  const T* gradient;
  T* loss;

  PO_INLINE V first(i64 c) const { return load(arrays.first + c * pitch, count); }
  PO_INLINE V second(i64 c) const { return load(arrays.second + c * pitch, count); }
  PO_INLINE V written(i64 c) const { return load(arrays.result + c * pitch, count); }
  PO_INLINE void write(i64 c, V value) const { store(arrays.result + c * pitch, value, count); }
  PO_INLINE V if_label(i64 c, V value) const { return labels == T(c) ? value : V{}; }
  V at_label() const {
    return sum([&](i64 c) { return if_label(c, first(c)); });
  }
  PO_INLINE V unless_ignored(V value) const { return labels < 0 ? V{} : value; }
  V upstream() const { return load(gradient, count); }
  void write_loss(V value) const { store(loss, value, count); }

  template <class F>
  PO_INLINE void each(const F& f) const {
    for (i64 c = 0; c < size; ++c) f(c);
  }

  template <class F>
  PO_INLINE V sum(const F& f) const {
    V total{};
    for (i64 begin = 0; begin < size; begin += kStretch) {
      V part{};
      for (i64 c = begin; c < std::min(begin + kStretch, size); ++c) part += f(c);
      total += part;
    }
    return total;
  }

  template <class F>
  PO_INLINE V max(const F& f) const {
    V most = splat(-std::numeric_limits<T>::infinity());
    for (i64 c = 0; c < size; ++c) most = greater_of(f(c), most);
    return most;
  }
};

// One copy of the formulas for each kind of row, with the row in registers.
template <class Row>
__attribute__((flatten, noinline)) void compute_row(Formula formula, const Row row) {
  compute(formula, row);
}

// Neighbouring rows, whose classes are `pitch` apart. A pointer that the formula does not use
// is null.
template <class T>
struct Rows {
  Arrays<T> arrays;
  i64 count, classes, pitch;
  const i64* labels;
  Labelling<T> labelling;
  const T* gradient;
  T* loss;
};

// Calls before(row) ahead of each vector.
template <class T, class Before>
__attribute__((flatten, noinline)) void compute_rows(Formula formula, const Rows<T> rows,
                                                     const Before& before) {
  for_each_vector<T>(rows.count, [&](i64 r, auto count) {
    const auto at = [r](auto* pointer) { return pointer ? pointer + r : nullptr; };
    Vec<T> labels{};
    const int lanes = std::min<i64>(kLanes<T>, rows.count - r);
    for (int i = 0; rows.labels && i < lanes; ++i) {
      labels[i] = rows.labelling.ignores(rows.labels[r + i]) ? -1 : rows.labels[r + i];
    }
    before(r);
    const Arrays<T> arrays{rows.arrays.first + r, at(rows.arrays.second), at(rows.arrays.result)};
    compute(formula, Across<T, decltype(count)>{{},
                                                arrays,
                                                rows.classes,
                                                rows.pitch,
                                                count,
                                                labels,
                                                rows.labelling,
                                                at(rows.gradient),
                                                at(rows.loss)});
  });
}

}  // namespace po::softmax
