// Pooling in float32, for windows that neither overlap nor leave gaps.
#include "cuda_src/ops/pool/layer.h"

namespace po::cuda {

// For channels first and rows of whole packs. A thread takes one window whose rows are whole packs,
// or two windows that are two wide.
struct PoolDisjointForward {
  PO_KERNEL("pool/disjoint.cu", pool_disjoint_forward);
  Pool<float, int> pool;
  Divisor<int> columns;  // In threads.
  float divisor;         // Of an average, and 0 for a maximum.
};

// What a thread of the gradient writes at a time. Packs need channels first, and rows of whole
// packs.
enum class DisjointPiece {
  kPackInWindow,  // A plane is one row, and each pack lies in one window.
  kPackOfPlanes,  // The same pack of kRepeats planes.
  kElement,       // A plane is one row.
};

struct PoolDisjointBackward {
  PO_KERNEL("pool/disjoint.cu", pool_disjoint_backward);
  Pool<float, int> pool;
  float weight;  // Of an average.
  DisjointPiece piece;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/pool/beats.cuh"

namespace po::cuda {

template <int Windows, bool Average>
PO_DEVICE void pool_packs(const PoolDisjointForward& a) {
  const Pool<float, int>& p = a.pool;
  const Axis<int>&z = p.slide.axes[0], &y = p.slide.axes[1], &x = p.slide.axes[2];
  const int width = Windows == 2 ? 2 : x.kernel;
  for_each_index(p.threads, [&](int thread) {
    int plane = thread;
    const int column = peel(plane, a.columns), oy = peel(plane, y.out), oz = peel(plane, z.out);
    const int top = (plane * z.in.value + oz * z.kernel) * y.in.value + oy * y.kernel;
    int at = top * x.in.value + column * Windows * width;
    Pack<float, Windows> results;
    int winners[Windows] = {};
    PO_EACH(w, Windows) results.at[w] = Average ? 0 : -infinity<float>();
#pragma unroll 1
    for (int tap = 0, across = 0, down = 0; tap < z.kernel * y.kernel * width; tap += 4 / Windows) {
      const Pack<float, 4> values = load_pack<4>(p.from + at);
      PO_EACH(k, 4) {
        float& result = results.at[k * Windows / 4];
        if (Average) result += values.at[k];
        if (!Average && beats(values.at[k], result)) {
          result = values.at[k], winners[k * Windows / 4] = tap + k % (4 / Windows);
        }
      }
      at += 4, across += 4;
      if (across == Windows * width) at += x.in.value - across, across = 0, ++down;
      if (down == y.kernel) at += (y.in.value - down) * x.in.value, down = 0;
    }
    Pack<unsigned char, Windows> taps;
    PO_EACH(w, Windows) {
      taps.at[w] = winners[w];
      if (Average) results.at[w] /= a.divisor;
    }
    store_pack(p.to + Windows * thread, results);
    if (!Average && p.taps) store_pack(p.taps + Windows * thread, taps);
  });
}

__global__ void __launch_bounds__(kThreads)
    pool_disjoint_forward(const __grid_constant__ PoolDisjointForward a) {
  if (a.pool.slide.axes[2].kernel == 2) {
    a.divisor != 0 ? pool_packs<2, true>(a) : pool_packs<2, false>(a);
  } else {
    a.divisor != 0 ? pool_packs<1, true>(a) : pool_packs<1, false>(a);
  }
}

// Each input is in one window at most, so a thread writes packs and adds nothing.
__global__ void __launch_bounds__(kThreads)
    pool_disjoint_backward(const __grid_constant__ PoolDisjointBackward a) {
  const Pool<float, int>& p = a.pool;
  const Axis<int>&z = p.slide.axes[0], &y = p.slide.axes[1], &x = p.slide.axes[2];
  // `winner` counts from the pack's first input, whose place in its window's row is `place`.
  const auto route = [&](Pack<float, 4>& result, int at, int place, auto winner) {
    const float upstream = p.from[at];
    // The winner may be in another row.
    const int lane = winner < 4 && is_below(place + int(winner), x.kernel) ? int(winner) : -1;
    PO_EACH(l, 4) result.at[l] = lane == l ? upstream : result.at[l];
  };
  // Calls for_each_window(body), which calls body(the window's offset, `place`). The pack starts at
  // offset `own` of its plane, and its row at tap `row_tap` of the windows.
  const auto gradient = [&](int own, int row_tap, const auto& for_each_window) {
    Pack<float, 4> result{};
    if (p.taps) {
      for_each_window([&](int at, int place) {
        route(result, at, place, unsigned(p.taps[at] - row_tap - place));
      });
    } else if (p.indices) {
      for_each_window(
          [&](int at, int place) { route(result, at, place, p.indices[at] - Unsigned<i64>(own)); });
    } else {
      for_each_window([&](int at, int place) {
        const float share = a.weight * p.from[at];
        PO_EACH(l, 4) result.at[l] = is_below(place + l, x.kernel) ? share : result.at[l];
      });
    }
    return result;
  };

  if (a.piece == DisjointPiece::kElement) {
    return for_each_index(p.threads, [&](int index) {
      int plane = index;
      const int channel = peel(plane, p.slide.inner), own = peel(plane, x.in), ox = own / x.stride;
      const int at = (plane * x.out.value + ox) * p.slide.inner.value + channel;
      p.to[index] = gradient(own, 0, [&](const auto& body) {
                      if (ox < x.out.value) body(at, own - ox * x.kernel);
                    }).at[0];
    });
  }
  if (a.piece == DisjointPiece::kPackInWindow) {
    return for_each_index(p.threads, [&](int pack) {
      int plane = 4 * pack;
      const int own = peel(plane, x.in), ox = own / x.stride;
      store_pack(p.to + 4 * pack, gradient(own, 0, [&](const auto& body) {
                   if (ox < x.out.value) body(plane * x.out.value + ox, own - ox * x.kernel);
                 }));
    });
  }
  for_each_index(p.threads, [&](int pack) {
    int group = 4 * pack;
    int ox = peel(group, x.in), oy = peel(group, y.in), oz = peel(group, z.in);
    const int column = peel(ox, x.stride), row = peel(oy, y.stride), slab = peel(oz, z.stride);
    const int own = 4 * pack - group * p.slide.in_block;
    const int out_row = (oz * y.out.value + oy) * x.out.value;
    const int end = oy < y.out.value && oz < z.out.value ? x.out.value : 0;
#pragma unroll 1
    for (int plane = group * kRepeats; plane < lesser((group + 1) * kRepeats, p.outer); ++plane) {
      const auto for_each_window = [&](const auto& body) {
        const int first = plane * p.slide.out_block + out_row;
        if (x.kernel == 2) {
          if (end) body(first + ox, 0), body(first + ox + 1, -2);
          return;
        }
#pragma unroll 1
        for (int o = ox, place = column; place > -4 && o < end; ++o, place -= x.kernel) {
          body(first + o, place);
        }
      };
      store_pack(p.to + (plane * p.slide.in_block + own),
                 gradient(own, (slab * y.kernel + row) * x.kernel, for_each_window));
    }
  });
}

}  // namespace po::cuda

#else
#include <optional>

namespace po::cuda {

namespace {

// The window with its rows joined, if it is disjoint.
std::optional<Window> as_disjoint(Window window) {
  for (WindowAxis& axis : window) {
    if (axis.out == 1) axis.stride = axis.kernel;
    if (axis.stride != axis.kernel || axis.dilation != 1 || axis.before != 0) return {};
    if (axis.after < 0 || axis.out == 0 || axis.out != axis.in / axis.kernel) return {};
  }
  return with_rows_joined(window);
}

}  // namespace

bool launch_disjoint_forward(Session& session, Pool<float, int> p, const Window& given,
                             Pooling kind) {
  const std::optional<Window> window = as_disjoint(given);
  // The general kernel adds in the same order, so it may take a misaligned array.
  if (!window || p.indices || p.slide.inner.value > 1 || !are_aligned(p.from)) return false;
  const WindowAxis& x = (*window)[2];
  if (x.in % 4 || (x.kernel != 2 && x.kernel % 4)) return false;
  const int windows = x.kernel == 2 ? 2 : 1, taps = volume(*window, &WindowAxis::kernel);
  p.slide = slide_of<int>(*window, 1), p.threads = p.outer * p.slide.out_block / windows;
  const float count = kind == Pooling::kMax ? 0 : p.summed ? 1 : taps;
  // Four packs for each thread spread the instructions that start it.
  launch(session, blocks_for(ceil_div(p.threads, ceil_div(16, windows * taps))),
         PoolDisjointForward{p, divisor<int>(x.out / windows), count});
  return true;
}

bool launch_disjoint_backward(Session& session, Pool<float, int> p, const Window& given,
                              Pooling kind) {
  const std::optional<Window> window = as_disjoint(given);
  if (!window) return false;
  const WindowAxis& x = (*window)[2];
  const i64 inner = p.slide.inner.value, size = i64{p.outer} * p.slide.in_block;
  const bool packed = inner == 1 && x.in % 4 == 0, one_row = x.in * inner == p.slide.in_block;
  if (!packed && !one_row) return false;
  const DisjointPiece piece = !packed                        ? DisjointPiece::kElement
                              : one_row && x.kernel % 4 == 0 ? DisjointPiece::kPackInWindow
                                                             : DisjointPiece::kPackOfPlanes;
  p.slide = slide_of<int>(*window, inner);
  const bool repeats = piece == DisjointPiece::kPackOfPlanes;
  p.threads = (repeats ? ceil_div(p.outer, kRepeats) * p.slide.in_block : size) / (packed ? 4 : 1);
  const double taps = volume(*window, &WindowAxis::kernel);
  const float weight = kind == Pooling::kAverage && !p.summed ? 1 / taps : 1;
  // Several pieces for each thread spread the instructions that start it.
  launch(session, blocks_for(repeats ? p.threads : ceil_div(p.threads, kRepeats)),
         PoolDisjointBackward{p, weight, piece});
  return true;
}

}  // namespace po::cuda
#endif
