// Large filters by FFT: on overlapping tiles, or on whole planes where that costs less.
//
// The filter is real, so two tiles go through one transform, as its real and imaginary parts.
// Such a pair is always of one sample, so that a NaN stays in its sample. A task takes one pair
// for each of the transform's slots.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/fourier.h"
#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/ops/conv/whole_planes.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/shares.h"

namespace po::conv {
namespace {

// Of all the weights' spectra, and of one task's spectra.
constexpr double kMostBytes = 32 << 20, kMostTaskBytes = 16 << 20;
// A tile must hold the filter, so a huge one may have this many times its own size instead.
constexpr double kMostFilters = 128;
// The points of a transform that repays waking threads for each of its passes.
constexpr double kLeastToShare = 1 << 16;

template <class T>
class Tiles : Correlation {
 public:
  Tiles(const Problem& problem, Direction direction)
      : Correlation(problem, direction), direction_(direction) {
    if (is_dense(problem.window) && taps() >= (forced().transform_size ? 1 : 16))
      search({1, 1, 1, 1}, 1);
  }

  double cycles() const { return best_.cycles; }

  void correlate(const T* from, const T* w, const T* bias, T* to) const {
    const Fourier<T> fourier(best_.lengths);
    const i64 size = fourier.size(), pairs = source_channels * target_channels;
    const int threads = threads_for(cycles());
    const Buffer<T> filters(groups * pairs * size);
    PerThread<Buffer<T>> buffers(threads);
    const auto workspace = [&](int thread) {
      return buffers.get(thread, (2 + source_channels) * size).get();
    };
    parallel_for(groups * pairs, threads, [&](i64 index, int thread) {
      T* const signal = workspace(thread);
      std::fill_n(signal, size, 0);
      const auto [offset, axes] = filter(fourier, index);
      copy_strided(signal, w + offset, axes.data(), 4);
      for (i64 i = 0; i < fourier.half(); ++i) signal[i] *= scale();
      fourier.forward(signal, filters.get() + index * size, spare(threads, groups * pairs));
    });
    parallel_for(groups * best_.units, threads, [&](i64 task, int thread) {
      T *const signal = workspace(thread), *const sum = signal + size, *const spectra = sum + size;
      const i64 group = task / best_.units, unit = task % best_.units;
      const int helpers = spare(threads, groups * best_.units);
      for (i64 c = 0; c < source_channels; ++c) {
        read(fourier, signal, from + group * source.group + c * source.channel, unit, true);
        fourier.forward(signal, spectra + c * size, helpers);
      }
      for (i64 k = 0; k < target_channels; ++k) {
        const T* const own = filters.get() + (group * pairs + k * source_channels) * size;
        for (i64 c = 0; c < source_channels; ++c)
          fourier.add_product(sum, spectra + c * size, own + c * size, c > 0);
        fourier.inverse(sum, signal, helpers);
        const Vec<T> offset = bias ? splat(bias[group * target_channels + k]) : Vec<T>{};
        for (i64 i = 0; (bias || activation != Activation::kNone) && i < size; i += kLanes<T>) {
          store(signal + i, activate<T>(load(signal + i) + offset, activation));
        }
        for_each_tile(fourier, unit, false, [&](i64 place, i64 at, const CopyAxis* axes) {
          copy_back(signal + place, to + group * target.group + k * target.channel + at, axes, 3);
        });
      }
    });
  }

  // The real part of a pair's correlation is the sum of its two tiles' own.
  void differentiate(const T* x, const T* dy, T* dw) const {
    const Fourier<T> fourier(best_.lengths);
    const i64 size = fourier.size(), pairs = source_channels * target_channels;
    const int threads = threads_for(cycles());
    const Partials<T> partials(dw, groups * pairs * taps(), best_.shares);
    PerThread<Buffer<T>> buffers(threads);
    parallel_for(groups * best_.shares, threads, [&](i64 task, int thread) {
      T* const signal = buffers.get(thread, (2 + source_channels + pairs) * size).get();
      T *const upstream = signal + size, *const spectra = upstream + size,
               *const sums = spectra + source_channels * size;
      const i64 group = task / best_.shares, share = task % best_.shares;
      const int helpers = spare(threads, groups * best_.shares);
      const Range units = share_of(share, best_.shares, best_.units);
      for (i64 unit = units.begin; unit < units.end; ++unit) {
        for (i64 c = 0; c < source_channels; ++c) {
          read(fourier, signal, x + group * source.group + c * source.channel, unit, true);
          fourier.forward(signal, spectra + c * size, helpers);
        }
        for (i64 k = 0; k < target_channels; ++k) {
          read(fourier, signal, dy + group * target.group + k * target.channel, unit, false);
          fourier.forward(signal, upstream, helpers);
          for (i64 c = 0; c < source_channels; ++c) {
            fourier.add_product(sums + (k * source_channels + c) * size, spectra + c * size,
                                upstream, unit > units.begin);
          }
        }
      }
      for (i64 i = 0; i < pairs; ++i) {
        fourier.inverse(sums + i * size, signal, helpers);
        const auto [offset, axes] = filter(fourier, group * pairs + i);
        const i64 slot = axes[0].to_stride;
        for (i64 s = 1; s < axes[0].size; ++s) {
          for (i64 j = 0; j < slot; ++j) signal[j] += signal[s * slot + j];
        }
        for (i64 j = 0; j < slot; ++j) signal[j] *= scale();
        copy_back(signal, partials[share] + offset, axes.data() + 1, 3);
      }
    });
    partials.sum();
  }

 private:
  struct Tiling {
    Extent lengths, each;          // A tile's points, with the slots first, and its targets.
    i64 in_sample, units, shares;  // A sample's tiles, and the tasks that a group's make.
    double cycles = kUnsuitable;
  };

  // The threads for one task's transforms.
  int spare(int threads, i64 tasks) const {
    return tasks == 1 && elements(best_.lengths) >= kLeastToShare ? threads : 1;
  }

  // Around a long filter, the next power of two may be mostly waste.
  static i64 next_length(i64 length, i64 taps) {
    constexpr i64 kLongFilter = 256;
    if (taps <= kLongFilter || length < kLongFilter) return 2 * length;
    return length % 5 == 0 ? length / 5 * 6 : length % 3 == 0 ? length / 3 * 4 : length / 4 * 5;
  }

  // Tries each length on the axes from d on.
  void search(Extent lengths, int d) {
    if (d == 4) return consider(lengths);
    const i64 least = std::max(
        {kernel[d], d == 3 ? i64{kLanes<T>} : 1, kernel[d] > 1 ? forced().transform_size : 1});
    for (lengths[d] = 1; elements(lengths) <= std::max(kMostTaskBytes, 16.0 * taps());
         lengths[d] = next_length(lengths[d], kernel[d])) {
      if (lengths[d] < least) continue;
      search(lengths, d + 1);
      if (kernel[d] == 1 || forced().transform_size || lengths[d] >= target.size[d] + kernel[d] - 1)
        break;
    }
  }

  void consider(Extent lengths) {
    const i64 slots = std::max<i64>(kLanes<T> / (lengths[1] * lengths[2]), 1);
    Tiling t{{slots, lengths[1], lengths[2], lengths[3]}, {1}, 1, 0, 1};
    for (int d = 1; d < 4; ++d) {
      t.each[d] = lengths[d] - kernel[d] + 1;
      t.in_sample *= ceil_div(target.size[d], t.each[d]);
    }
    t.units = ceil_div(target.size[0] * ceil_div(t.in_sample, 2), slots);
    const bool for_weights = direction_ == Direction::kWeight;
    if (for_weights) t.shares = std::min(ceil_div(t.units, 3), ceil_div(kWeightTasks, groups));
    const double pairs = 1.0 * source_channels * target_channels,
                 bytes = 2 * elements(t.lengths) * sizeof(T);
    const double held = (2 + source_channels + pairs) * bytes;
    const double needed = for_weights ? held : std::max(held, groups * pairs * bytes);
    if (needed > (for_weights ? kMostTaskBytes : kMostBytes) &&
        needed > kMostFilters * groups * pairs * taps() * sizeof(T))
      return;
    // For each vector of complex numbers. Memory is far slower than the butterflies.
    const auto beyond_cache = [](double size) {
      return size > cache_bytes() ? 2 * kMemoryCycles : 0;
    };
    const double transform = 2.5 * std::log2(elements(lengths)) +
                             2 * (kTransposeCycles + 2 * kCopyCycles) +
                             (source.strides[3] > 1) * 2 * kLanes<T> + 3 * beyond_cache(2 * bytes);
    const double per_unit =
        (source_channels + target_channels) * transform + pairs * (8 + beyond_cache(held));
    t.cycles = groups * elements(t.lengths) / kLanes<T> *
                   (t.units * per_unit + t.shares * pairs * transform) +
               100.0 * std::max({lengths[1], lengths[2], lengths[3]}) + 5e3;
    if (t.cycles < best_.cycles) best_ = t;
  }

  T scale() const { return best_.lengths[0] / elements(best_.lengths); }

  // The copy of filter `index`, by (group, target, source), into every slot.
  std::pair<i64, std::array<CopyAxis, 4>> filter(const Fourier<T>& fourier, i64 index) const {
    const i64 c = index % source_channels, k = index / source_channels % target_channels;
    const i64 offset = index / source_channels / target_channels * weights.group +
                       k * weights.target + c * weights.source;
    const Extent to = fourier.strides(),
                 from = dense_strides(kernel, flip ? -weights.tap : weights.tap);
    std::array<CopyAxis, 4> axes{{{best_.lengths[0], to[0], 0}}};
    for (int d = 1; d < 4; ++d) axes[d] = {kernel[d], to[d], from[d]};
    return {offset + flip * (taps() - 1) * weights.tap, axes};
  }

  // Calls body(its place in the signal, its offset in a channel, the copy's three axes).
  template <class Body>
  void for_each_tile(const Fourier<T>& fourier, i64 unit, bool is_source, const Body& body) const {
    const DataLayout& layout = is_source ? source : target;
    const Extent strides = fourier.strides();
    const TileGrid grid(target.size, best_.each);
    const i64 slots = best_.lengths[0], in_sample = ceil_div(best_.in_sample, 2);
    for (i64 i = 0; i < 2 * slots; ++i) {
      const i64 pair = unit * slots + i / 2, n = pair / in_sample,
                tile = pair % in_sample * 2 + i % 2;
      if (n >= target.size[0] || tile >= best_.in_sample) continue;
      const auto box = grid[tile];
      i64 place = i / 2 * strides[0] + i % 2 * fourier.half(), at = n * layout.strides[0];
      CopyAxis axes[3];
      for (int d = 1; d < 4; ++d) {
        const i64 first = box[d].begin - is_source * before[d];
        const Range real =
            is_source ? Range{first, first + box[d].size() + kernel[d] - 1} & used(d) : box[d];
        axes[d - 1] = {real.size(), strides[d], layout.strides[d]};
        place += (real.begin - first) * strides[d], at += real.begin * layout.strides[d];
      }
      if (axes[0].size && axes[1].size && axes[2].size) body(place, at, axes);
    }
  }

  void read(const Fourier<T>& fourier, T* signal, const T* channel, i64 unit,
            bool is_source) const {
    std::fill_n(signal, fourier.size(), 0);
    for_each_tile(fourier, unit, is_source, [&](i64 place, i64 at, const CopyAxis* axes) {
      copy_strided(signal + place, channel + at, axes, 3);
    });
  }

  const Direction direction_;
  Tiling best_{};
};

// Tiles or whole planes, whichever costs less.
template <class T>
class Cheaper {
 public:
  Cheaper(const Problem& problem, Direction direction)
      : tiles_(problem, direction),
        planes_(problem, direction),
        whole_(planes_.cycles() < (forced().shared ? kUnsuitable : tiles_.cycles())) {}

  double cycles() const { return whole_ ? planes_.cycles() : tiles_.cycles(); }

  void correlate(const T* from, const T* w, const T* bias, T* to) const {
    whole_ ? planes_.correlate(from, w, bias, to) : tiles_.correlate(from, w, bias, to);
  }

  void differentiate(const T* x, const T* dy, T* dw) const {
    whole_ ? planes_.differentiate(x, dy, dw) : tiles_.differentiate(x, dy, dw);
  }

 private:
  const Tiles<T> tiles_;
  const WholePlanes<T> planes_;
  const bool whole_;
};

}  // namespace

template <class T>
Algorithm<T> fft() {
  return algorithm_of<T, Cheaper<T>>();
}

template Algorithm<float> fft();
template Algorithm<double> fft();

}  // namespace po::conv
