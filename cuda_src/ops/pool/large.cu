// Pooling over large windows, as in global pooling. A team of lanes shares a window's taps.
//
// Where the windows are too few to fill the card, each is cut into parts with a team each, and a
// second launch joins the parts.
#include "cuda_src/ops/pool/layer.h"

namespace po::cuda {

// A part's sum, or its maximum and that one's offset in the plane.
struct PoolPart {
  double value;
  i64 winner;
};

template <class T, Pooling Kind>
struct PoolByWarp {
  PO_KERNEL("pool/large.cu", pool_by_warp);
  Pool<T, i64> pool;
  PoolPart* results;      // Of shape (outputs, parts). Without it, the results are final.
  const PoolPart* given;  // For the second launch, which takes `part_size` of these for taps.
  i64 outputs, part_size;
  Divisor<i64> parts;
  // A warp has this many teams, of 32 / width lanes. Neighbouring lanes take neighbouring outputs.
  Divisor<int> width;
  bool packed;  // Whether a window's rows are long and contiguous. `width` is then 1.
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/pool/beats.cuh"

namespace po::cuda {

// The real taps of one window, numbered in row-major order.
struct RealTaps {
  struct Found {
    i64 offset, left_in_row;
  };

  PO_DEVICE RealTaps(const Slide<i64>& slide, const i64 (&o)[3]) : slide(slide) {
    PO_EACH(d, 3) {
      const Span<i64> taps = real_taps(slide.axes[d], o[d]);
      first = first * slide.axes[d].in.value + start_of(slide.axes[d], o[d]) +
              taps.begin * slide.axes[d].dilation.value;
      counts[d] = taps.size();
    }
  }

  PO_DEVICE i64 count() const { return counts[0] * counts[1] * counts[2]; }

  PO_DEVICE Found find(i64 tap) const {
    const auto& [z, y, x] = slide.axes;
    // A division is slow, and a window is often one row.
    if (tap < counts[2]) return {first + tap * x.dilation.value, counts[2] - tap};
    const i64 column = peel(tap, counts[2]), row = peel(tap, counts[1]);
    const i64 rows = tap * z.dilation.value * y.in.value + row * y.dilation.value;
    return {first + rows * x.in.value + column * x.dilation.value, counts[2] - column};
  }

  const Slide<i64>& slide;
  i64 first = 0;  // The offset of tap 0.
  i64 counts[3];
};

// What a lane has found so far. It starts with the window's first tap for the winner, which stays
// so if no value is above -inf.
template <class T, Pooling Kind>
struct Pooled {
  // Takes the values of one row, from left to right. visit(take) calls take(value, i) for the one
  // at offset + i * apart.
  template <class Visit>
  PO_DEVICE void take_row(i64 offset, Unsigned<i64> apart, const Visit& visit) {
    int row_winner = -1;
    visit([&](T value, int i) {
      if (Kind == Pooling::kAverage) sum += value;
      if (Kind == Pooling::kMax && beats(value, best)) best = value, row_winner = i;
    });
    if (row_winner >= 0) winner = offset + row_winner * apart;
  }

  PO_DEVICE void join(const PoolPart& other) {
    const T value = other.value;
    const bool wins = other.winner < winner ? !beats(best, value) : beats(value, best);
    if (Kind == Pooling::kAverage) sum += other.value;
    if (Kind == Pooling::kMax && wins) best = value, winner = other.winner;
  }

  PO_DEVICE PoolPart part() const { return {Kind == Pooling::kMax ? best : sum, winner}; }

  i64 winner;
  T best = -infinity<T>();
  double sum = 0;
};

// So that a place within a row fits an int.
inline constexpr i64 kLongestStretch = 1 << 30;

// The warp goes through `count` contiguous values. Those outside whole packs go one to a lane.
template <class T, class Take>
PO_DEVICE void visit_in_packs(const T* array, i64 start, int count, const Take& take) {
  constexpr int N = kPack<T>;
  const int lane = threadIdx.x % kWarp, head = lesser<int>(-start & (N - 1), count);
  const int tail = head + ((count - head) & -N);
  const T* const row = array + start;
  if (lane < head) take(row[lane], lane);
#pragma unroll 4
  for (int i = head + N * lane; i < tail; i += N * kWarp) {
    const Pack<T, N> values = load_pack<N>(row + i);
    PO_EACH(k, N) take(values.at[k], i + k);
  }
  if (tail + lane < count) take(row[tail + lane], tail + lane);
}

template <class T, Pooling Kind>
__global__ void __launch_bounds__(kThreads, 2)
    pool_by_warp(const __grid_constant__ PoolByWarp<T, Kind> a) {
  const Pool<T, i64>& p = a.pool;
  for_each_index(p.threads, [&](i64 thread) {
    i64 group = thread / kWarp;
    int member = threadIdx.x % kWarp;
    const i64 part = peel(group, a.parts), wanted = group * a.width.value + peel(member, a.width);
    const i64 index = lesser(wanted, a.outputs - 1), team = kWarp / a.width;
    const Place<i64> place = locate<Side::kOut>(p.slide, index);
    const RealTaps taps(p.slide, place.at);
    const i64 plane = place.outer * p.slide.in_block + place.inner;
    const i64 begin = part * a.part_size, end = lesser(begin + a.part_size, taps.count());

    Pooled<T, Kind> pooled{taps.first};
    if (a.given) {
#pragma unroll 4
      for (int i = member; i < int(a.part_size); i += kWarp) {
        pooled.join(a.given[index * a.part_size + i]);
      }
    } else if (a.packed) {
      for (i64 tap = begin; tap < end;) {
        const RealTaps::Found at = taps.find(tap);
        const int count = lesser(lesser(at.left_in_row, end - tap), kLongestStretch);
        pooled.take_row(at.offset, 1, [&](const auto& take) {
          visit_in_packs(p.from, plane + at.offset, count, take);
        });
        tap += count;
      }
    } else {
      const auto apart = Unsigned<i64>(p.slide.axes[2].dilation.value) * team;
      for (i64 tap = begin + member; tap < end;) {
        const RealTaps::Found at = taps.find(tap);
        const i64 left = lesser(at.left_in_row, end - tap);
        const int steps = lesser(((left - 1) << a.width.shift) / kWarp + 1, kLongestStretch);
        pooled.take_row(at.offset, apart, [&](const auto& take) {
          Unsigned<i64> from = plane + at.offset * p.slide.inner.value;
#pragma unroll 4
          for (int i = 0; i < steps; ++i, from += apart * p.slide.inner.value)
            take(p.from[from], i);
        });
        tap += steps * team;
      }
    }

    for (int apart = kWarp / 2; apart >= a.width.value; apart /= 2) {
      const PoolPart own = pooled.part();
      pooled.join({__shfl_xor_sync(kAllLanes, own.value, apart),
                   Kind == Pooling::kMax ? __shfl_xor_sync(kAllLanes, own.winner, apart) : 0});
    }
    if (member != 0 || wanted != index) return;
    if (a.results) {
      a.results[index * a.parts.value + part] = pooled.part();
    } else {
      p.to[index] = Kind == Pooling::kMax ? pooled.best : T(pooled.sum / divisor_of(p, place.at));
      if (p.indices) p.indices[index] = pooled.winner;
    }
  });
}

}  // namespace po::cuda

#else
#include "cuda_src/host/aligned.h"

namespace po::cuda {
namespace {

// Fewer would not pay for finding the window, and for the team's reduction.
constexpr i64 kLeastTapsPerLane = 64;
// One warp joins a window's parts. This many already keep the memory busy.
constexpr i64 kMostParts = 2048;

}  // namespace

template <class T, Pooling Kind>
void pool_large_windows(Session& session, Pool<T, i64> pool, i64 taps) {
  const Axis<i64>& x = pool.slide.axes[2];
  const i64 outputs = pool.outer * pool.slide.out_block, inner = pool.slide.inner.value;
  const bool packed =
      inner == 1 && x.dilation.value == 1 && std::min(x.kernel, x.in.value) >= kWarp * kPack<T>;
  if (packed) {
    pool.from = aligned_or_copied<kPack<T> >(session, pool.from, pool.outer * pool.slide.in_block);
  }
  const int width = columns_for(inner);
  const i64 groups = ceil_div(outputs, width);
  const i64 most = std::min(ceil_div(kEnoughBlocks * kThreads / kWarp, groups), kMostParts);
  const i64 parts = std::clamp<i64>(taps / (kWarp / width * kLeastTapsPerLane), 1, most);
  // Whole steps of a warp, so that the parts of an aligned window are aligned.
  const i64 unit = packed ? kWarp * kPack<T> : 1, part_size = ceil_div(taps, parts * unit) * unit;
  PoolPart* const results = parts > 1 ? session.workspace<PoolPart>(outputs * parts) : nullptr;

  pool.threads = groups * parts * kWarp;
  launch(session, blocks_for(pool.threads),
         PoolByWarp<T, Kind>{pool, results, nullptr, outputs, part_size, divisor<i64>(parts),
                             divisor<int>(width), packed});
  if (parts == 1) return;
  pool.threads = outputs * kWarp;
  launch(session, blocks_for(pool.threads),
         PoolByWarp<T, Kind>{pool, nullptr, results, outputs, parts, divisor<i64>(1),
                             divisor<int>(1), false});
}

template void pool_large_windows<float, Pooling::kMax>(Session&, Pool<float, i64>, i64);
template void pool_large_windows<float, Pooling::kAverage>(Session&, Pool<float, i64>, i64);
template void pool_large_windows<double, Pooling::kMax>(Session&, Pool<double, i64>, i64);
template void pool_large_windows<double, Pooling::kAverage>(Session&, Pool<double, i64>, i64);

}  // namespace po::cuda
#endif
