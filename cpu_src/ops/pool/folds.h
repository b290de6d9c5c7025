// The innermost loops of pooling: the sum or the maximum of some taps, at a list of places.
#pragma once

#include <array>

#include "common_src/arithmetic.h"
#include "cpu_src/simd/vector.h"

namespace po::pool {

// A label says which tap won. A maximum of maxima adds its own label to that of its source.
enum class Fold { kSum, kMaximum, kLabelled, kRelabelled };

constexpr bool labelled(Fold fold) { return fold == Fold::kLabelled || fold == Fold::kRelabelled; }

struct Taps {
  static constexpr int kListed = 32;

  i64 count;
  // In row-major order. Offsets count from the first tap.
  i64 offsets[kListed], labels[kListed];
  // More taps than are listed lie in one line, this far apart.
  i64 step, label_step;
  double divisor;
};

// The offsets of a result, and of its first tap.
struct Place {
  i64 to, from;
};

// Places in flight at once, to hide the latency of each one's chain of taps.
inline constexpr int kAbreast = 4;

// A value's label has the same offset as the value.
template <class T, class Label>
struct Operands {
  T* to;
  Label* to_labels;
  const T* from;
  const Label* from_labels;
};

// Three ways to fill the lanes. A vector's labels are as wide as its floats, and move as such.
struct OneValue {
  template <class T, class U>
  U read(const U* from) const {
    return *from;
  }
  template <class T, class U>
  void write(U* to, U value) const {
    *to = value;
  }
};

struct WholeVector {
  template <class T, class U>
  PO_INLINE Vec<U> read(const U* from) const {
    return load(from);
  }
  template <class T, class U>
  PO_INLINE void write(U* to, Vec<U> value) const {
    store(to, value);
  }
};

// Fewer than all lanes need a to_stride of 1, and a from_stride of 0 or 1.
struct StridedVector {
  int lanes;
  i64 to_stride, from_stride;

  template <class T, class U>
  PO_INLINE Vec<U> read(const U* from) const {
    if (from_stride == 1) return bit_cast<Vec<U>>(load(reinterpret_cast<const T*>(from), lanes));
    if (from_stride == 0) return splat(*from);
    return collect(from, std::make_integer_sequence<int, kLanes<U>>{});
  }
  template <class T, class U>
  PO_INLINE void write(U* to, Vec<U> value) const {
    if (to_stride == 1) return store(reinterpret_cast<T*>(to), bit_cast<Vec<T>>(value), lanes);
    PO_UNROLL for (int i = 0; i < kLanes<U>; ++i) to[i * to_stride] = value[i];
  }
  template <class U, int... I>
  PO_INLINE Vec<U> collect(const U* from, std::integer_sequence<int, I...>) const {
    return Vec<U>{from[I * from_stride]...};
  }
};

// Each function takes a multiple of kAbreast places, which count from `start`.
template <Fold fold, class T, class Label, class Access>
class Folder {
  using V = decltype(Access{}.template read<T>(std::declval<const T*>()));
  using Labels = decltype(Access{}.template read<T>(std::declval<const Label*>()));

 public:
  Folder(const Operands<T, Label>& operands, const Taps& taps, Access access = {})
      : operands_(operands), taps_(taps), access_(access) {}

  // Each lane has a window of its own.
  void lanes_as_results(Place start, const Place* places, int count) const {
    const Folder own = *this;  // A copy stays in registers.
    const T divisor = taps_.divisor;
    const i64 taps = taps_.count;
    for (const Place* end = places + count; places < end; places += kAbreast) {
      const Partials found = taps <= Taps::kListed ? own.listed(places, start.from, 0, taps)
                                                   : halved(places, start.from, 0, taps);
      PO_UNROLL for (int n = 0; n < kAbreast; ++n) {
        V value = found[n].value;
        if (fold == Fold::kSum && divisor != 1) value /= divisor;
        const i64 to = start.to + places[n].to;
        own.access_.template write<T>(own.operands_.to + to, value);
        if constexpr (labelled(fold)) {
          own.access_.template write<T>(own.operands_.to_labels + to, found[n].label);
        }
      }
    }
  }

  // The lanes share a window of `length` neighbours, and the taps are its whole vectors.
  // A maximum needs at least one of those.
  void lanes_as_taps(Place start, const Place* places, int count, i64 length) const {
    constexpr int lanes = kLanes<T>;
    const i64 taps = taps_.count, rest = length % lanes, label_step = taps_.label_step / lanes;
    const Labels lane_labels = lane_numbers<Label>() * static_cast<Label>(label_step);
    for (const Place* end = places + count; places < end; places += kAbreast) {
      const Partials found = taps <= Taps::kListed ? listed(places, start.from, 0, taps)
                                                   : halved(places, start.from, 0, taps);
      PO_UNROLL for (int n = 0; n < kAbreast; ++n) {
        const i64 to = start.to + places[n].to, from = start.from + places[n].from;
        if constexpr (fold == Fold::kSum) {
          const V sums = found[n].value + load(operands_.from + from + length - rest, rest);
          const V sum = across_lanes<T>(sums, [](V a, V b) { return a + b; });
          operands_.to[to] = sum[0] / static_cast<T>(taps_.divisor);
        } else {
          // The last vector overlaps the others, which does a maximum no harm.
          const i64 last = length - lanes;
          Partial best = found[n];
          best.take(read(from + last, taps_.labels[0] + last * label_step));
          best.label += lane_labels;
          best = best.first_of_lanes();
          operands_.to[to] = best.value[0];
          if constexpr (labelled(fold)) operands_.to_labels[to] = best.label[0];
        }
      }
    }
  }

 private:
  struct Partial {
    V value;
    Labels label;

    // NaN is greatest of all, and the first of equals wins.
    PO_INLINE void take(const Partial& later) {
      if constexpr (fold == Fold::kSum) {
        value += later.value;
      } else {
        const auto stays = (later.value <= value) | (value != value);
        value = stays ? value : later.value;
        if constexpr (labelled(fold)) label = stays ? label : later.label;
      }
    }

    // Leaves the winner in every lane. Only the labels know which lane came first.
    template <int Size = kLanes<T> / 2>
    PO_INLINE Partial first_of_lanes() const {
      constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
      const Partial a{interleave<T, Size, 0>(value, value, lanes),
                      interleave<Label, Size, 0>(label, label, lanes)};
      const Partial b{interleave<T, Size, 1>(value, value, lanes),
                      interleave<Label, Size, 1>(label, label, lanes)};
      const auto in_order = a.label < b.label;
      Partial best{in_order ? a.value : b.value, in_order ? a.label : b.label};
      best.take({in_order ? b.value : a.value, in_order ? b.label : a.label});
      if constexpr (Size > 1) return best.template first_of_lanes<Size / 2>();
      return best;
    }
  };
  using Partials = std::array<Partial, kAbreast>;

  PO_INLINE Partial read(i64 offset, i64 label) const {
    Partial tap{access_.template read<T>(operands_.from + offset), {}};
    if constexpr (labelled(fold)) tap.label += static_cast<Label>(label);
    if constexpr (fold == Fold::kRelabelled) {
      tap.label += access_.template read<T>(operands_.from_labels + offset);
    }
    return tap;
  }

  // The first `count` taps of the list, moved by an offset and a label.
  PO_INLINE Partials listed(const Place* places, i64 offset, i64 label, int count) const {
    Partials found{};
    if (fold == Fold::kSum && count == 0) return found;
    i64 from[kAbreast];
    PO_UNROLL for (int n = 0; n < kAbreast; ++n) {
      from[n] = places[n].from + offset;
      found[n] = read(from[n], label + taps_.labels[0]);
    }
    for (int t = 1; t < count; ++t) {
      PO_UNROLL for (int n = 0; n < kAbreast; ++n) {
        found[n].take(read(from[n] + taps_.offsets[t], label + taps_.labels[t]));
      }
    }
    return found;
  }

  // Pairwise, so that a long sum keeps its precision.
  Partials halved(const Place* places, i64 offset, i64 label, i64 count) const {
    if (count <= Taps::kListed) return listed(places, offset, label, count);
    const i64 half = round_up(count / 2, Taps::kListed);
    Partials found = halved(places, offset, label, half);
    const Partials later =
        halved(places, offset + half * taps_.step, label + half * taps_.label_step, count - half);
    PO_UNROLL for (int n = 0; n < kAbreast; ++n) found[n].take(later[n]);
    return found;
  }

  const Operands<T, Label> operands_;
  const Taps& taps_;
  const Access access_;
};

}  // namespace po::pool
