// What the rows of softmax.cu share: a team's sums, and what belongs to the row as a whole.
#pragma once

#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/softmax.h"

namespace po::cuda {

// Neighbouring threads are in one team if rows are contiguous, else in different ones.
template <int kBlock>
struct Team {
  PO_DEVICE Team(int bits, bool contiguous)
      : size(1 << bits),
        teams(kBlock >> bits),
        apart(contiguous ? 1 : teams),
        member(contiguous ? threadIdx.x & (size - 1) : (threadIdx.x << bits) / kBlock),
        own(contiguous ? threadIdx.x >> bits : threadIdx.x & (teams - 1)) {}

  // Every thread of the block must call this, and all of a team get the same bits.
  template <class T, class Combine>
  PO_DEVICE T reduce(T value, T* scratch, const Combine& combine) const {
    if (size == 1) return value;
    const auto across_lanes = [&](int first_bit, int end) {
#pragma unroll 1
      for (int bit = first_bit; bit < end; bit *= 2) {
        value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
      }
    };
    const int span = size * apart, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    across_lanes(apart, lesser(span, kWarp));
    if (span <= kWarp) return value;
    if (apart == 1) {
      // Each lane takes one warp's part.
      const int warps = size / kWarp;
      if (lane == 0) scratch[warp] = value;
      __syncthreads();
      value = scratch[warp ^ (lane & (warps - 1))];
      across_lanes(1, warps);
    } else {
      scratch[threadIdx.x] = value;
      __syncthreads();
      const int step = greater(apart, kWarp);
      value = scratch[own];
#pragma unroll 1
      for (int i = own + step; i < kBlock; i += step) value = combine(value, scratch[i]);
    }
    __syncthreads();
    return value;
  }

  int size, teams;
  int apart;        // The threads from one member to the next.
  int member, own;  // This thread's number in its team, and its team's in the block.
};

// The Row of common_src/ops/softmax.h, apart from its elements. `Elements` derives from this, and
// has each(f), first, second, write, written and is_label.
template <class T, int kBlock, class Elements>
struct TeamRow {
  using Real = T;
  using Value = T;

  // `origin` is the offset of the row's first element, and `stride` that from one to the next.
  PO_DEVICE TeamRow(const SoftmaxWork<T>& work, const Team<kBlock>& team, T* scratch, i64 row,
                    i64 origin, i64 stride)
      : work(work),
        labelling(work.labelling),
        team(team),
        scratch(scratch),
        row(row),
        origin(origin),
        stride(stride),
        real(row < work.rows),
        label(real && work.labels ? work.labels[row] : -1),
        valid(Unsigned<i64>(label) < Unsigned<i64>(work.classes)),
        ignored(labelling.ignores(label)) {}

  template <class At>
  PO_DEVICE T if_label(const At& at, T value) const {
    const T otherwise = valid ? 0 : not_a_number<T>(), there = value + otherwise;
    return elements().is_label(at) ? there : otherwise;
  }
  PO_DEVICE T at_label() const {
    return valid ? work.first[origin + label * stride] : not_a_number<T>();
  }
  PO_DEVICE T unless_ignored(T value) const { return ignored ? 0 : value; }
  PO_DEVICE T upstream() const { return real ? work.upstream[row] : 0; }
  PO_DEVICE void write_loss(T value) const {
    if (real && team.member == 0) work.loss[row] = value;
  }
  static PO_DEVICE T exp(T x) { return ::exp(x); }
  static PO_DEVICE T log(T x) { return ::log(x); }

  template <class F>
  PO_DEVICE T sum(const F& f) const {
    return reduce(f, T(0), [](T p, T q) { return p + q; });
  }
  template <class F>
  PO_DEVICE T max(const F& f) const {
    return reduce(f, -infinity<T>(), [](T p, T q) { return fmax(p, q); });
  }

  PO_DEVICE void compute() const {
    if (work.formula >= softmax::Formula::kSparseLossGrad) return labelled_gradient();
    softmax::compute(work.formula, elements());
  }

  const SoftmaxWork<T>& work;
  const softmax::Labelling<T>& labelling;
  const Team<kBlock> team;
  T* const scratch;  // A value for each thread.
  const i64 row, origin, stride;
  const bool real;  // A team past the last row only takes part in the barriers and shuffles.
  const i64 label;
  const bool valid;  // Labels that start on the device are unchecked. A bad one makes its row NaN.
  const bool ignored;

 private:
  PO_DEVICE const Elements& elements() const { return static_cast<const Elements&>(*this); }

  // What softmax::compute does for a sparse loss's gradient, with less work for each class. Only
  // the label's gradient needs care for its digits, so it is made once for the row.
  PO_DEVICE void labelled_gradient() const {
    const Elements& row = elements();
    const auto add = [](T p, T q) { return p + q; };
    const T logit = at_label(), weight = upstream();
    const T most = max([&](const auto& at) { return row.first(at); });
    const bool with_loss = work.formula == softmax::Formula::kSparseLossGradAndLoss;
    T picked = labelling.own == 0 ? 0 : labelling.own * (logit - most);
    if (with_loss && labelling.shared != 0) {
      picked += labelling.shared * sum([&](const auto& at) { return row.first(at) - most; });
    }
    T maxima = 0, others = 0;
    row.each([&](const auto& at) {
      const T shifted = row.first(at) - most, power = exp(shifted);
      row.write(at, power);
      if (shifted == 0) maxima += 1;
      if (shifted != 0) others += power;
    });
    maxima = team.reduce(maxima, scratch, add);
    const T rest = (maxima - 1) + team.reduce(others, scratch, add);
    const T total = 1 + rest, scale = 1 / total;
    if (with_loss) write_loss(unless_ignored(log(total) + (rest - (total - 1)) * scale - picked));
    if (ignored) return row.each([&](const auto& at) { row.write(at, 0); });

    const T target = labelling.own + labelling.shared;
    const T own = ((exp(logit - most) - target) - target * rest) * scale * weight;
    const T factor = valid ? scale * weight : not_a_number<T>();
    const T offset = labelling.shared == 0 ? 0 : labelling.shared * weight;
    row.each([&](const auto& at) {
      const T other = row.written(at) * factor - offset;
      row.write(at, row.is_label(at) ? own : other);
    });
  }

  template <class F, class Combine>
  PO_DEVICE T reduce(const F& f, T value, const Combine& combine) const {
    elements().each([&](const auto& at) { value = combine(value, f(at)); });
    return team.reduce(value, scratch, combine);
  }
};

}  // namespace po::cuda
