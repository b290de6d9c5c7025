// One axis's weights as a sparse matrix, and its product with rows of data.
#pragma once

#include <numeric>

#include "common_src/ops/resample.h"
#include "cpu_src/operation.h"

namespace po::resample {

template <class T>
struct Tap {
  i64 source;
  T weight;
};

// Each output's taps, in the order of their sources. None has a weight of zero, which would turn an
// infinity into NaN.
template <class T>
class Taps {
 public:
  Taps(const Axis& axis, bool transposed) {
    std::vector<T> weights(axis.most_taps());
    starts_.reserve(axis.out + 1), taps_.reserve(checked_product(axis.out, axis.most_taps()));
    for (i64 o = 0; o < axis.out; ++o) {
      const Span span = axis.taps(o, weights.data());
      for (i64 i = span.begin; i < span.end; ++i) {
        if (weights[i - span.begin] != 0) taps_.push_back({i, weights[i - span.begin]});
      }
      starts_.push_back(taps_.size());
    }
    if (transposed) transpose(axis.in);
  }

  i64 outputs() const { return starts_.size() - 1; }
  i64 size() const { return taps_.size(); }
  const Tap<T>* begin(i64 o) const { return taps_.data() + starts_[o]; }
  const Tap<T>* end(i64 o) const { return begin(o + 1); }

  // The weighted sum of an output's sources, which are rows of `width` elements.
  PO_INLINE void mix(i64 o, T* to, const T* from, i64 width) const {
    // Memory delivers only so many streams at full speed. Summing in groups also rounds less.
    constexpr i64 kGroup = 8;
    const Tap<T>*const first = begin(o), *const last = end(o), *group = first;
    do {
      const Tap<T>* const stop = group + std::min<i64>(kGroup, last - group);
      for_each_strip<T>(width, [&](i64 column, auto vectors, auto count) {
        constexpr int N = vectors;
        Vec<T> sums[N] = {};
        for (const Tap<T>* tap = group; tap < stop; ++tap) {
          const T* const row = from + tap->source * width + column;
          PO_EACH(v) sums[v] += tap->weight * load_strip<N>(row, v, count);
        }
        if (group != first) PO_EACH(v) sums[v] += load_strip<N>(to + column, v, count);
        PO_EACH(v) store_strip<N>(to + column, v, sums[v], count);
      });
      group = stop;
    } while (group < last);
  }

 private:
  void transpose(i64 sources) {
    std::vector<i64> starts(sources + 1);
    for (const Tap<T>& tap : taps_) ++starts[tap.source];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Tap<T>> taps(taps_.size());
    for (i64 o = outputs() - 1; o >= 0; --o) {
      for (auto* tap = begin(o); tap < end(o); ++tap)
        taps[--starts[tap->source]] = {o, tap->weight};
    }
    starts_ = std::move(starts), taps_ = std::move(taps);
  }

  std::vector<i64> starts_{0};
  std::vector<Tap<T>> taps_;
};

}  // namespace po::resample
