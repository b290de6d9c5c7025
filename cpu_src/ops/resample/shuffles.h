// Taps along a row whose positions hold too few channels to fill a vector.
//
// A vector of outputs is a sum of terms. A term loads two vectors of the row, gives each lane one
// of their elements, and weighs it. So doubling a row linearly takes two terms, and halving four.
#pragma once

#include "cpu_src/ops/resample/taps.h"

namespace po::resample {

// The elements at `indices`, which are below two vectors' worth.
template <class T>
PO_INLINE Vec<T> pick(const T* from, Vec<Int<T>> indices) {
#if defined(__AVX2__) && !defined(__clang__)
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
  static constexpr i64 kReach = 2 * kLanes<T>;

  Shuffles(const Taps<T>& taps, i64 inner) : width_(taps.outputs() * inner) {
    for (i64 column = 0, o = 0, channel = 0; column < width_; column += kLanes<T>) {
      Lane lanes[kLanes<T>] = {};
      for (i64 l = 0; l < std::min<i64>(kLanes<T>, width_ - column); ++l) {
        lanes[l] = {taps.begin(o), taps.end(o), channel};
        if (++channel == inner) channel = 0, ++o;
      }
      while (add_term(lanes, inner)) continue;
      starts_.push_back(terms_.size());
    }
  }

  // For N rows at once, which share each term's tables.
  template <int N>
  void apply(T* to, const T* from, i64 from_pitch) const {
    const Term* term = terms_.data();
    const i64 width = width_;
    for_each_vector<T>(width, [&](i64 column, auto count) {
      Vec<T> sums[N] = {};
      for (const Term* end = terms_.data() + starts_[column / kLanes<T> + 1]; term < end; ++term) {
        const Vec<T> weights = term->weights;
        PO_EACH(r) {
          const Vec<T> picked = pick(from + r * from_pitch + term->offset, term->indices);
          sums[r] += weights * (weights != 0 ? picked : Vec<T>{});
        }
      }
      PO_EACH(r) store(to + r * width + column, sums[r], count);
    });
  }

 private:
  struct Term {
    Vec<T> weights;  // Zero in a lane that takes no part.
    Vec<Int<T>> indices;
    i64 offset;
  };
  // The taps that a lane has yet to take.
  struct Lane {
    const Tap<T>*next, *end;
    i64 channel;
  };

  // Starts at the leftmost tap that is left, and takes each lane's next one if it is in reach.
  bool add_term(Lane* lanes, i64 inner) {
    constexpr i64 kDone = std::numeric_limits<i64>::max();
    i64 at[kLanes<T>];
    for (int l = 0; l < kLanes<T>; ++l) {
      const Lane& lane = lanes[l];
      at[l] = lane.next == lane.end ? kDone : lane.next->source * inner + lane.channel;
    }
    const i64 offset = *std::min_element(at, at + kLanes<T>);
    if (offset == kDone) return false;
    Term& term = terms_.emplace_back(Term{{}, {}, offset});
    for (int l = 0; l < kLanes<T>; ++l) {
      if (at[l] - offset >= kReach) continue;
      term.indices[l] = at[l] - offset, term.weights[l] = lanes[l].next++->weight;
    }
    return true;
  }

  i64 width_;
  std::vector<i64> starts_{0};  // Of each vector's terms.
  std::vector<Term> terms_;
};

}  // namespace po::resample
