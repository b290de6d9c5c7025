// For images with few channels in a group, depthwise layers above all: a vector's lanes run along
// a row, so nothing is transposed, and the memory is read and written in order.
//
// A task copies a tile of each source plane, with its padding. Several rows of targets then share
// each load, over a chunk of the filter's rows.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/shares.h"

namespace po::conv {
namespace {

// Target rows in registers, and the filter's rows and columns in a chunk.
constexpr int kRows = 8, kGradientRows = 4, kChunk = 3;
// The weight gradient keeps a vector of sums for each weight of a group.
constexpr i64 kMostWeights = 2048;
constexpr i64 kTileBytes = 24 << 10;

// Calls body(std::integral_constant<int, count>), for 1 <= count <= Most.
template <int Most, class Body>
PO_INLINE void with_constant(i64 count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

template <class T>
class Planes : Correlation {
 public:
  Planes(const Problem& problem, Direction direction)
      : Correlation(problem, direction), direction_(direction) {}

  double cycles() const {
    const double pairs = 1.0 * source_channels * target_channels;
    if (pairs * taps() > kMostWeights) return kUnsuitable;
    const double across = 1.0 * target.size[0] * groups * ceil_div(target.size[3], lanes);
    const double rows =
        direction_ == Direction::kWeight ? target.size[2] : round_up(target.size[2], kRows);
    // A load that straddles two cache lines, as most do, costs two.
    const double per_tap = (0.55 + 0.75 / std::min<i64>(kernel[2], kChunk)) *
                           (direction_ == Direction::kWeight ? 1.2 : 1);
    const double copies = source_channels * (target.size[2] + kernel[2]) *
                          (kCopyCycles + 8.0 / ceil_div(target.size[3], lanes));
    return across *
               (rows * (pairs * (taps() * per_tap + 1) + target_channels * kCopyCycles) + copies) +
           200.0 * target.size[0] * groups;
  }

  void correlate(const T* from, const T* w, const T* bias, T* to) {
    const TileGrid grid = divide();
    PerThread<Stage> stages(threads_);
    parallel_for(grid.count(), threads_, [&](i64 task, int thread) {
      Stage& stage = stages.get(thread, *this);
      const Box box = grid[task], next = grid[std::min(task + 1, grid.count() - 1)];
      const i64 group = box[1].begin, row = target.strides[2];
      stage.load(from, box);
      for (i64 k = 0; k < target_channels; ++k) {
        const T* const filter = w + group * weights.group + k * weights.target;
        const Vec<T> start = bias ? splat(bias[group * target_channels + k]) : Vec<T>{};
        T* const plane = to + origin(target, box) + k * target.channel;
        // While one channel is computed, one of the next tile's is fetched.
        const T* const coming = from + origin(source, next) + k % source_channels * source.channel;
        for (i64 y = 0; y < box[2].size(); y += kRows) {
          const i64 rows = box[2].size() - y;
          for_each_vector<T>(box[3].size(), [&](i64 x, auto count) {
            Vec<T> sums[kRows];
            PO_UNROLL for (int r = 0; r < kRows; ++r) {
              sums[r] = start;
              __builtin_prefetch(coming + (y + r) * source.strides[2] + x, 0, 2);
              __builtin_prefetch(plane + (y + r + 2 * kRows) * row + x, 1, 2);
            }
            add_products(sums, stage.data() + y * pitch_ + x, filter);
            PO_UNROLL for (int r = 0; r < kRows; ++r) {
              if (r < rows)
                store(plane + (y + r) * row + x, activate<T>(sums[r], activation), count);
            }
          });
        }
      }
    });
  }

  void differentiate(const T* x, const T* dy, T* dw) {
    const TileGrid grid = divide();
    const i64 size = target_channels * source_channels * taps(), pieces = grid.count() / groups;
    const i64 in_plane = pieces / target.size[0];
    const i64 shares = count_shares(pieces, groups, cycles(), 30.0 * groups * size);
    const Partials<T> partials(dw, groups * size, shares);
    PerThread<Stage> stages(threads_);
    PerThread<Buffer<T>> buffers(threads_);
    parallel_for(shares * groups, threads_, [&](i64 task, int thread) {
      Stage& stage = stages.get(thread, *this);
      T* const sums = buffers.get(thread, size * lanes).get();
      std::fill_n(sums, size * lanes, 0);
      const i64 group = task % groups;
      const auto box_of = [&](i64 i) {
        return grid[(i / in_plane * groups + group) * in_plane + i % in_plane];
      };
      const Range some = share_of(task / groups, shares, pieces);
      for (i64 i = some.begin; i < some.end; ++i) {
        const Box box = box_of(i), next = box_of(std::min(i + 1, some.end - 1));
        stage.load(x, box);
        for (i64 k = 0; k < target_channels; ++k) {
          for (i64 c = 0; c < source_channels; ++c) {
            const T* const coming[] = {x + origin(source, next) + c * source.channel,
                                       dy + origin(target, next) + k * target.channel};
            add_gradient(sums + (k * source_channels + c) * taps() * lanes,
                         stage.data() + c * plane_, dy + origin(target, box) + k * target.channel,
                         box, coming);
          }
        }
      }
      T* const result = partials[task / groups] + group * size;
      for (i64 i = 0; i < size; ++i) {
        result[flip ? i + taps() - 1 - 2 * (i % taps()) : i] = sum_lanes<T>(load(sums + i * lanes));
      }
    });
    partials.sum();
  }

 private:
  static constexpr i64 lanes = kLanes<T>;
  using Box = std::array<Range, 4>;  // A sample, a group, and the targets' rows and columns.

  class Stage {
   public:
    explicit Stage(const Planes& p) : p_(p), data_(p.source_channels * p.plane_) {}
    const T* data() const { return data_.get(); }

    void load(const T* array, const Box& box) {
      const DataLayout& layout = p_.source;
      array += box[0].begin * layout.strides[0] + box[1].begin * layout.group;
      std::array<Range, 2> places;
      for (int d = 2; d < 4; ++d) {
        const i64 first = box[d].begin - p_.before[d];
        const Range real = Range{first, box[d].end + p_.kernel[d] - 1 - p_.before[d]} & p_.used(d);
        places[d - 2] = {real.begin - first, real.end - first};
        array += real.begin * layout.strides[d];
      }
      // The last tile's zeros are still there if it was copied to the same places.
      if (!(places == places_)) std::fill_n(data_.get(), p_.source_channels * p_.plane_, 0);
      places_ = places;
      copy_strided(data_.get() + places[0].begin * p_.pitch_ + places[1].begin, array,
                   {{p_.source_channels, p_.plane_, layout.channel},
                    {places[0].size(), p_.pitch_, layout.strides[2]},
                    {places[1].size(), 1, 1}});
    }

   private:
    const Planes& p_;
    Buffer<T> data_;
    std::array<Range, 2> places_{{{-1, -1}, {-1, -1}}};
  };

  TileGrid divide() {
    threads_ = threads_for(cycles());
    const double room = 1.0 * std::min(kTileBytes, cache_bytes()) / sizeof(T) / source_channels;
    const i64 width = even_piece(ceil_div(target.size[3], lanes),
                                 std::max(room / (kRows + kernel[2]), 128.0) / lanes) *
                      lanes;
    pitch_ = round_up(width + kernel[3] - 1, lanes) | lanes;
    const i64 height = even_piece(ceil_div(target.size[2], kRows),
                                  std::max<double>(room / pitch_, kernel[2]) / kRows) *
                       kRows;
    plane_ = (height + kernel[2] - 1) * pitch_;
    return TileGrid({target.size[0], groups, target.size[2], target.size[3]},
                    {1, 1, height, width});
  }

  static i64 origin(const DataLayout& layout, const Box& box) {
    return box[0].begin * layout.strides[0] + box[1].begin * layout.group +
           box[2].begin * layout.strides[2] + box[3].begin;
  }

  PO_INLINE void add_products(Vec<T>* sums, const T* staged, const T* filter) const {
    const i64 height = kernel[2], width = kernel[3], pitch = pitch_, step = flip ? -1 : 1;
    if (flip) filter += taps() - 1;
    for (i64 c = 0; c < source_channels; ++c, staged += plane_, filter += weights.source) {
      for (i64 top = 0; top < height; top += kChunk) {
        with_constant<kChunk>(height - top, [&](auto rows) __attribute__((always_inline)) {
          constexpr int kHeight = decltype(rows)::value;
          for (i64 j = 0; j < width; ++j) {
            Vec<T> taps[kHeight];
            PO_UNROLL for (int i = 0; i < kHeight; ++i) taps[i] =
                splat(filter[((top + i) * width + j) * step]);
            const T* row = staged + top * pitch + j;
            PO_UNROLL for (int r = 0; r < kRows + kHeight - 1; ++r, row += pitch) {
              Vec<T> value = load(row);
              keep_in_register(value);
              PO_UNROLL for (int i = 0; i < kHeight; ++i) {
                if (r - i >= 0 && r - i < kRows) sums[r - i] += value * taps[i];
              }
            }
          }
        });
      }
    }
  }

  // Both factors are masked at a row's end, or a NaN that no window holds would reach the sum.
  template <int H, int W, int R, class Count>
  PO_INLINE void add_rows(Vec<T> (&sums)[H][W], const T* x, const T* dy, Count count) const {
    Vec<T> upstream[R];
    PO_UNROLL for (int r = 0; r < R; ++r) upstream[r] = load(dy + r * target.strides[2], count);
    PO_UNROLL for (int r = 0; r < R + H - 1; ++r, x += pitch_) {
      PO_UNROLL for (int j = 0; j < W; ++j) {
        Vec<T> value = load(x + j, count);
        keep_in_register(value);
        PO_UNROLL for (int i = 0; i < H; ++i) {
          if (r - i >= 0 && r - i < R) sums[i][j] += value * upstream[r - i];
        }
      }
    }
  }

  template <int H, int W>
  void add_chunk(T* totals, const T* x, const T* dy, const Box& box, const T* const* coming) const {
    Vec<T> sums[H][W] = {};
    const i64 rows = box[2].size(), row = target.strides[2];
    const auto band = [&](i64 y, auto some) __attribute__((always_inline)) {
      for_each_vector<T>(box[3].size(), [&](i64 j, auto count) __attribute__((always_inline)) {
        PO_UNROLL for (int r = 0; r < decltype(some)::value; ++r) {
          if (!coming) break;
          __builtin_prefetch(coming[0] + (y + r) * source.strides[2] + j, 0, 2);
          __builtin_prefetch(coming[1] + (y + r) * row + j, 0, 2);
        }
        add_rows<H, W, decltype(some)::value>(sums, x + y * pitch_ + j, dy + y * row + j, count);
      });
    };
    i64 y = 0;
    for (; y + kGradientRows <= rows; y += kGradientRows)
      band(y, std::integral_constant<int, kGradientRows>{});
    for (; y < rows; ++y) band(y, std::integral_constant<int, 1>{});
    PO_UNROLL for (int i = 0; i < H; ++i) {
      PO_UNROLL for (int j = 0; j < W; ++j) {
        T* const total = totals + (i * kernel[3] + j) * lanes;
        store(total, load(total) + sums[i][j]);
      }
    }
  }

  void add_gradient(T* totals, const T* x, const T* dy, const Box& box,
                    const T* const* coming) const {
    for (i64 i = 0; i < kernel[2]; i += kChunk) {
      for (i64 j = 0; j < kernel[3]; j += kChunk, coming = nullptr) {
        with_constant<kChunk>(kernel[2] - i, [&](auto height) {
          with_constant<kChunk>(kernel[3] - j, [&](auto width) {
            add_chunk<decltype(height)::value, decltype(width)::value>(
                totals + (i * kernel[3] + j) * lanes, x + i * pitch_ + j, dy, box, coming);
          });
        });
      }
    }
  }

  const Direction direction_;
  int threads_ = 1;
  i64 pitch_ = 0, plane_ = 0;  // Of the staged source.
};

template <class T>
double cycles(const Problem& problem, Direction direction) {
  const WindowAxis& z = problem.window[0];
  const bool flat = z.in == 1 && z.out == 1 && z.kernel == 1 && z.before == 0;
  if (problem.channels_last || !flat || !is_dense(problem.window)) return kUnsuitable;
  return Planes<T>(problem, direction).cycles();
}

}  // namespace

template <class T>
Algorithm<T> planar() {
  Algorithm<T> algorithm = algorithm_of<T, Planes<T>>();
  algorithm.cycles = cycles<T>;
  return algorithm;
}

template Algorithm<float> planar();
template Algorithm<double> planar();

}  // namespace po::conv
