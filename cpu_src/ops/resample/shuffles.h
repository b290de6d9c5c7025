// Taps along a row whose positions hold too few channels to fill a vector.
//
// A vector of outputs is a sum of terms. A term loads a stretch of the row, gives each lane one of
// its elements, and weighs it. So doubling a row linearly takes two terms.
#pragma once

#include "cpu_src/ops/resample/taps.h"

namespace po::resample {

// The vectors in a term's stretch. Only AVX-512 shuffles two in one instruction.
inline constexpr int kLoads = kVectorBytes == 64 ? 2 : 1;

// The elements of a stretch at `indices`.
template <class T>
PO_INLINE Vec<T> pick(const T* from, Vec<Int<T>> indices) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (kLoads == 1) return __builtin_shuffle(load(from), indices);
  return __builtin_shuffle(load(from), load(from + kLanes<T>), indices);
#else
  Vec<T> picked{};
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) picked[i] = from[indices[i]];
  return picked;
#endif
}

template <class T>
class Shuffles {
 public:
  // How many elements a term loads. So up to this many may be read beyond a row's end.
  static constexpr i64 kReach = kLoads * kLanes<T>;

  Shuffles(const Taps<T>& taps, i64 inner)
      : from_width_(taps.sources() * inner),
        width_(taps.outputs() * inner),
        share_(ceil_div(from_width_, width_)) {
    for (i64 column = 0, o = 0, channel = 0; column < width_; column += kLanes<T>) {
      Lane lanes[kLanes<T>] = {};
      for (i64 l = 0; l < std::min<i64>(kLanes<T>, width_ - column); ++l) {
        lanes[l] = {taps.begin(o), taps.end(o), channel};
        if (++channel == inner) channel = 0, ++o;
      }
      // Sums start from -0, and idle lanes add -0, so that a copy keeps the sign of a zero. One
      // weight of +0 makes an output without taps +0.
      Vec<T> idle{};
      for (int l = 0; l < kLanes<T>; ++l) idle[l] = lanes[l].next == lanes[l].end ? 0.0 : -0.0;
      while (add_term(lanes, inner, idle)) continue;
      starts_.push_back(terms_.size());
    }
  }

  i64 terms() const { return terms_.size(); }
  i64 bytes() const { return terms_.capacity() * (sizeof(Term) + 2 * sizeof(i64)); }

  // Up to kReach elements beyond the last row must be readable.
  void apply(T* to, const T* from, i64 from_pitch, i64 rows) const {
    i64 r = 0;
    for (; r + kStrip <= rows; r += kStrip) {
      apply_together<kStrip>(to + r * width_, from + r * from_pitch, from_pitch);
    }
    for (; r < rows; ++r) apply_together<1>(to + r * width_, from + r * from_pitch, from_pitch);
  }

  // The same for a whole array, on threads. Its last rows are copied, to give them that room.
  void run(T* to, const T* from, i64 rows) const {
    const i64 last = std::min(rows, ceil_div(kReach, from_width_)), safe = rows - last;
    const i64 cycles = 2 * terms() + (from_width_ + width_) / 4;
    const i64 each = round_up(ceil_div(kTaskElements, cycles), kStrip);
    parallel_for(ceil_div(safe, each), threads_for(1.0 * rows * cycles), [&](i64 task, int) {
      const Range some = piece(task, each, safe);
      apply(to + some.begin * width_, from + some.begin * from_width_, from_width_, some.size());
    });
    const Buffer<T> copy(last * from_width_ + kReach);
    std::copy_n(from + safe * from_width_, last * from_width_, copy.get());
    apply(to + safe * width_, copy.get(), from_width_, last);
  }

 private:
  struct Term {
    Vec<T> weights;  // Zero in a lane that takes no part.
    Vec<Int<T>> indices;
  };
  // The taps that a lane has yet to take.
  struct Lane {
    const Tap<T>*next, *end;
    i64 channel;
  };

  // N rows share the loads of each term's tables.
  template <int N>
  PO_INLINE void apply_together(T* to, const T* from, i64 from_pitch) const {
    const Term* const terms = terms_.data();
    const i64 *const offsets = offsets_.data(), *start = starts_.data(), width = width_;
    const i64 share = share_;
    i64 ahead = 0;
    for_each_vector<T>(width, [&](i64 column, auto count) {
      // The hardware does not foresee N short rows side by side.
      prefetch_strip<N>(to + N * (width + column));
      for (i64 i = 0; i < share; ++i, ahead += kLanes<T>) {
        prefetch_strip<N>(from + N * (from_pitch + ahead));
      }
      Vec<T> sums[N];
      PO_EACH(r) sums[r] = -Vec<T>{};
      for (i64 t = start[0], end = *++start; t < end; ++t) {
        const Vec<T> weights = terms[t].weights;
        PO_EACH(r) {
          const Vec<T> picked = pick(from + r * from_pitch + offsets[t], terms[t].indices);
          sums[r] += weights * (weights != 0 ? picked : Vec<T>{});
        }
      }
      PO_EACH(r) store(to + r * width + column, sums[r], count);
    });
  }

  // Starts at the leftmost tap that is left, and takes each lane's next one if it is in reach.
  // Returns whether any are left after that.
  bool add_term(Lane* lanes, i64 inner, Vec<T> idle) {
    const auto next_of = [&](const Lane& lane) { return lane.next->source * inner + lane.channel; };
    i64 offset = from_width_;
    for (int l = 0; l < kLanes<T>; ++l) {
      if (lanes[l].next != lanes[l].end) offset = std::min(offset, next_of(lanes[l]));
    }
    Term term{idle, {}};
    bool unfinished = false;
    for (int l = 0; l < kLanes<T>; ++l) {
      Lane& lane = lanes[l];
      if (lane.next != lane.end && next_of(lane) - offset < kReach) {
        term.indices[l] = next_of(lane) - offset, term.weights[l] = lane.next++->weight;
      }
      unfinished |= lane.next != lane.end;
    }
    terms_.push_back(term), offsets_.push_back(offset);
    return unfinished;
  }

  i64 from_width_, width_;
  i64 share_;                   // Vectors of input for each of output.
  std::vector<i64> starts_{0};  // Of each vector's terms.
  std::vector<Term> terms_;
  std::vector<i64> offsets_;  // Where each term loads from.
};

}  // namespace po::resample
