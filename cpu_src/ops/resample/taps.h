// One axis's weights as a sparse matrix, and its product with rows of data.
#pragma once

#include <numeric>

#include "common_src/ops/resample.h"
#include "cpu_src/operation.h"

namespace po::resample {

inline constexpr i64 kTaskElements = 1 << 14;
// How far ahead memory is asked for. The hardware's own prefetcher stops at each page's end.
template <class T>
inline constexpr i64 kAhead = 2048 / sizeof(T);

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
  // describe(o, add) calls add(source, weight) for each tap of an output.
  template <class Describe>
  Taps(i64 in, i64 out, bool transposed, const Describe& describe) : sources_(in) {
    starts_.reserve(out + 1);
    for (i64 o = 0; o < out; ++o) {
      describe(o, [&](i64 source, T weight) {
        if (weight != 0) taps_.push_back({source, weight});
      });
      starts_.push_back(taps_.size());
    }
    if (transposed) transpose();
    for (i64 o = 0; o < outputs(); ++o) longest_ = std::max<i64>(longest_, end(o) - begin(o));
  }

  static Taps along(const Axis& axis, bool transposed) {
    std::vector<T> weights(axis.most_taps());
    return Taps(axis.in, axis.out, transposed, [&](i64 o, const auto& add) {
      const Span span = axis.taps(o, weights.data());
      for (i64 i = span.begin; i < span.end; ++i) add(i, weights[i - span.begin]);
    });
  }

  // Both at once, on a plane that is taken as one row.
  static Taps joined(const Taps& y, const Taps& x) {
    const i64 width = x.outputs();
    return Taps(y.sources_ * x.sources_, y.outputs() * width, false, [&](i64 o, const auto& add) {
      for (auto* row = y.begin(o / width); row < y.end(o / width); ++row) {
        for (auto* tap = x.begin(o % width); tap < x.end(o % width); ++tap) {
          add(row->source * x.sources_ + tap->source, row->weight * tap->weight);
        }
      }
    });
  }

  i64 sources() const { return sources_; }
  i64 outputs() const { return starts_.size() - 1; }
  i64 size() const { return taps_.size(); }
  i64 bytes() const { return taps_.capacity() * sizeof(Tap<T>) + starts_.size() * sizeof(i64); }
  const Tap<T>* begin(i64 o) const { return taps_.data() + starts_[o]; }
  const Tap<T>* end(i64 o) const { return begin(o + 1); }

  // Some outputs, `pitch` apart. Each is the weighted sum of its sources, which are rows of `width`
  // elements.
  void mix(Range outputs, T* to, i64 pitch, const T* from, i64 width) const {
    // A narrow row takes so few cycles that choosing its number of vectors anew would show.
    const bool is_narrow = width <= kStrip * kLanes<T>;
    for (i64 o = outputs.begin, step = is_narrow ? outputs.size() : 1; o < outputs.end; o += step) {
      // Memory delivers only so many streams at full speed. Summing in groups also rounds less.
      const i64 most = is_narrow ? longest_ : starts_[o + 1] - starts_[o];
      for (i64 skipped = 0; skipped == 0 || skipped < most; skipped += kGroup) {
        T* const first = to + (o - outputs.begin) * pitch;
        for_each_strip<T>(width, [&](i64 column, auto vectors, auto count) {
          mix_strip<vectors>({o, o + step}, skipped, first + column, pitch, from + column, width,
                             count);
        });
      }
    }
  }

 private:
  static constexpr i64 kGroup = 8;

  // Takes a group of each output's taps, and adds to what the `skipped` ones have left.
  template <int N, class Count>
  PO_INLINE void mix_strip(Range outputs, i64 skipped, T* to, i64 pitch, const T* from, i64 width,
                           Count count) const {
    const i64* const starts = starts_.data();
    const Tap<T>* const taps = taps_.data();
    for (i64 o = outputs.begin; o < outputs.end; ++o, to += pitch) {
      Vec<T> sums[N] = {};
      const i64 first = starts[o] + skipped, last = std::min(first + kGroup, starts[o + 1]);
      prefetch_strip<N>(to + kAhead<T>);
      for (i64 t = first; t < last; ++t) {
        const T* const row = from + taps[t].source * width;
        prefetch_strip<N>(row + kAhead<T>);
        PO_EACH(v) sums[v] += taps[t].weight * load_strip<N>(row, v, count);
      }
      if (skipped) PO_EACH(v) sums[v] += load_strip<N>(to, v, count);
      PO_EACH(v) store_strip<N>(to, v, sums[v], count);
    }
  }

  void transpose() {
    std::vector<i64> starts(sources_ + 1);
    for (const Tap<T>& tap : taps_) ++starts[tap.source];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Tap<T>> taps(taps_.size());
    for (i64 o = outputs() - 1; o >= 0; --o) {
      for (auto* tap = begin(o); tap < end(o); ++tap) {
        taps[--starts[tap->source]] = {o, tap->weight};
      }
    }
    sources_ = outputs();
    starts_ = std::move(starts), taps_ = std::move(taps);
  }

  i64 sources_, longest_ = 0;
  std::vector<i64> starts_{0};
  std::vector<Tap<T>> taps_;
};

}  // namespace po::resample
