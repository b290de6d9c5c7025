#include "cpu_src/ops/pool/sweep.h"

#include "common_src/arithmetic.h"

namespace po::pool {
namespace {

// Calls fold(start, places, count) until all are covered. The places of the inner axes are listed
// once, and the start moves along the outer ones. A place stands for `lanes` results along the
// axis `vector`. An axis's last step overlaps the one before it, and so needs no mask.
template <class Body>
void list_places(const Places& all, int vector, i64 lanes, const Body& fold) {
  constexpr int kMostListed = 64;
  Place places[kMostListed + kAbreast];
  places[0] = {};
  int listed = 1;
  i64 steps[Places::kMostAxes], index[Places::kMostAxes] = {};
  for (int d = all.count - 1; d >= 0; --d) {
    const CopyAxis& axis = all.axes[d];
    const i64 width = d == vector ? lanes : 1, inner = listed;
    const i64 taken = even_piece(ceil_div(axis.size, width), kMostListed / inner);
    steps[d] = std::min(taken * width, axis.size);
    for (i64 i = 1; i < taken; ++i) {
      const i64 at = std::min(i * width, steps[d] - width);
      for (i64 j = 0; j < inner; ++j) {
        places[listed++] = {places[j].to + at * axis.to_stride,
                            places[j].from + at * axis.from_stride};
      }
    }
  }
  for (; listed % kAbreast; ++listed) places[listed] = places[listed - 1];
  Place start = all.first;
  for (int d = 0; d >= 0;) {
    fold(start, places, listed);
    for (d = all.count - 1; d >= 0; --d) {
      const CopyAxis& axis = all.axes[d];
      const i64 last = axis.size - steps[d];
      const i64 move = index[d] == last ? -last : std::min(steps[d], last - index[d]);
      index[d] += move, start.to += move * axis.to_stride, start.from += move * axis.from_stride;
      if (move > 0) break;
    }
  }
}

// What fills the lanes: results along one axis, or else taps, or else one result.
struct Lanes {
  int axis = -1;
  StridedVector access{1, 1, 1};
  bool taps = false;
};

Lanes choose_lanes(const Places& places, const Taps& taps, bool sum, int lanes) {
  // Rough cycles for a result.
  constexpr double kTap = 1.5, kPlace = 4;
  Lanes best;
  double least = taps.count * kTap + kPlace;
  const auto consider = [&](double cycles, const Lanes& choice) {
    if (cycles < least) least = cycles, best = choice;
  };
  for (int d = places.count - 1; d >= 0; --d) {
    const auto [size, to_stride, from_stride] = places.axes[d];
    const bool gathers = from_stride > 1, scatters = to_stride != 1;
    if (size < lanes && (gathers || scatters)) continue;
    const double vector = taps.count * (kTap + gathers * 0.75 * lanes) + kPlace + scatters * lanes;
    // Inner axes win a near tie, as they walk through memory in order.
    consider(vector * ceil_div(size, lanes) / size * (1 + 0.1 * (places.count - 1 - d)),
             {d, {static_cast<int>(std::min<i64>(size, lanes)), to_stride, from_stride}});
  }
  if (taps.step == 1 && (sum || taps.count >= lanes)) {
    consider(ceil_div(taps.count, lanes) * kTap + kPlace + (sum ? 4 : 16), {-1, {}, true});
  }
  return best;
}

// The whole vectors of a line of neighbouring taps.
Taps in_vectors(Taps taps, int lanes) {
  taps.count /= lanes, taps.step = lanes, taps.label_step *= lanes;
  for (int t = 1; t < std::min<i64>(taps.count, Taps::kListed); ++t) {
    taps.offsets[t] = t * lanes, taps.labels[t] = taps.labels[0] + t * taps.label_step;
  }
  return taps;
}

template <Fold fold, class T, class Label>
void sweep_as(const Operands<T, Label>& operands, const Places& places, const Taps& taps) {
  const auto fold_results = [&](auto access, int axis, int lanes) {
    const Folder<fold, T, Label, decltype(access)> folder(operands, taps, access);
    list_places(places, axis, lanes, [&](auto... some) { folder.lanes_as_results(some...); });
  };
  if constexpr (kVectors<T, Label>) {
    const Lanes lanes = choose_lanes(places, taps, fold == Fold::kSum, kLanes<T>);
    const StridedVector& access = lanes.access;
    if (lanes.taps) {
      const Taps vectors = in_vectors(taps, kLanes<T>);
      const Folder<fold, T, Label, WholeVector> folder(operands, vectors);
      list_places(places, -1, 1, [&](auto... some) { folder.lanes_as_taps(some..., taps.count); });
    } else if (access.lanes == kLanes<T> && access.to_stride == 1 && access.from_stride == 1) {
      fold_results(WholeVector{}, lanes.axis, access.lanes);
    } else {
      fold_results(access, lanes.axis, access.lanes);
    }
  } else {
    fold_results(OneValue{}, -1, 1);
  }
}

}  // namespace

template <class T, class Label>
void sweep(Fold fold, const Operands<T, Label>& operands, const Places& places, const Taps& taps) {
  if (fold == Fold::kMaximum) return sweep_as<Fold::kMaximum>(operands, places, taps);
  if (fold == Fold::kLabelled) return sweep_as<Fold::kLabelled>(operands, places, taps);
  if (fold == Fold::kRelabelled) return sweep_as<Fold::kRelabelled>(operands, places, taps);
  if constexpr (kVectors<T, Label>) sweep_as<Fold::kSum>(operands, places, taps);
}

#define PO_SWEEP(T) template void sweep(Fold, const Operands<T, i64>&, const Places&, const Taps&);
PO_FOR_EACH_TYPE(PO_SWEEP)
template void sweep(Fold, const Operands<float, Int<float>>&, const Places&, const Taps&);

}  // namespace po::pool
