// Local response normalisation: y = x * s**-beta, s = k + alpha / size * (window sum of x**2).
//
// Data is seen as (outer, channels, inner). A task walks down the channels of a block of
// columns, with vectors along `inner`. Each window is summed afresh, because a running sum
// loses small values next to large ones. The gradient recomputes s, and keeps one window's
// worth of rows in a ring. Where `inner` is too short for a vector (channels last), several
// samples are first transposed into the columns of one block.
#include "common_src/ops/lrn.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/math.h"

namespace po::lrn {
namespace {

// A row of a block: long enough to prefetch, short enough that a window stays in cache.
constexpr i64 kRowBytes = 4096;
// A transposed block, of which a task holds up to three.
constexpr i64 kTransposedBytes = 16 << 10;
constexpr i64 kPrefetchBytes = 2048;
constexpr double kCyclesPerVector = 25;

// `width` columns of every channel, `pitch` apart in each array.
template <class T>
struct Block {
  const T* inputs[2];
  T* output;
  i64 pitch, width;
  T* scratch;

  // Arithmetic fills the processor's window, so memory has to be asked for rows in advance.
  i64 ahead() const { return ceil_div(kPrefetchBytes, width * sizeof(T)) * pitch; }
};

// Calls body(block) for blocks that cover the data, with `scratch_rows` rows of scratch.
template <class T, class Body>
void for_each_block(const po_call& call, const ChannelWindow& window, i64 scratch_rows,
                    const Body& body) {
  const i64 channels = window.channels, inner = window.inner, sample = channels * inner;
  const Contiguous<T> first(call.inputs[0]), second(call, 1);
  const T* const inputs[] = {first.get(), second.get() ? second.get() : first.get()};
  T* const output = output_data<T>(call, 0);
  const int threads = threads_for(kCyclesPerVector * window.outer * sample / kLanes<T>);
  PerThread<Buffer<T>> workspace(threads);

  if (inner >= kLanes<T>) {
    // Narrower blocks where there are too few samples to share out.
    const i64 share = ceil_div(inner, ceil_div(threads, window.outer));
    const i64 most = std::min<i64>(kRowBytes / sizeof(T), share);
    const i64 width = round_up(even_piece(inner, most), kLanes<T>);
    const i64 blocks = ceil_div(inner, width);
    return parallel_for(window.outer * blocks, threads, [&](i64 task, int thread) {
      const Range columns = piece(task % blocks, width, inner);
      const i64 at = task / blocks * sample + columns.begin;
      T* scratch = workspace.get(thread, scratch_rows * width).get();
      body(Block<T>{{inputs[0] + at, inputs[1] + at}, output + at, inner, columns.size(), scratch});
    });
  }

  const i64 fitting = std::max<i64>(kTransposedBytes / sizeof(T) / sample, 4 * kLanes<T>);
  const i64 samples = std::min(window.outer, fitting / kLanes<T> * kLanes<T>);
  const i64 pitch = round_up(samples * inner, kLanes<T>), size = channels * pitch;
  parallel_for(ceil_div(window.outer, samples), threads, [&](i64 task, int thread) {
    const Range part = piece(task, samples, window.outer);
    const i64 at = part.begin * sample, n = part.size();
    T* staged = workspace.get(thread, 3 * size + scratch_rows * pitch).get();
    for (int i = 0; i < call.n_inputs; ++i) {
      copy_strided(staged + i * size, inputs[i] + at,
                   {{n, 1, sample}, {channels, pitch, inner}, {inner, n, 1}});
    }
    T* result = staged + 2 * size;
    body(Block<T>{{staged, staged + size}, result, pitch, n * inner, result + size});
    copy_strided(output + at, result, {{n, sample, 1}, {channels, inner, pitch}, {inner, 1, n}});
  });
}

template <class T>
struct Normaliser {
  explicit Normaliser(const Params& params)
      : gain(params.gain), beta(params.beta), k(params.k), power(-params.beta, params.k) {}

  // s**-beta and 1 / s for a strip of columns.
  template <int N, class Count>
  PO_INLINE void factors(const T* x, i64 pitch, Range rows, Count count, Vec<T>* factor,
                         Vec<T>* reciprocal) const {
    Vec<T> base[N] = {};
    for (i64 j = rows.begin; j < rows.end; ++j) {
      PO_EACH(v) {
        const Vec<T> value = load_strip<N>(x + j * pitch, v, count);
        base[v] += value * value;
      }
    }
    PO_EACH(v) base[v] = base[v] * gain + k;
    power.template apply<N>(base, factor, reciprocal);
  }

  T gain, beta, k;  // gain is alpha / size.
  Power<T> power;
};

template <class T>
void normalise(const ChannelWindow window, const Normaliser<T> n, const Block<T> block) {
  const T* x = block.inputs[0];
  const i64 ahead = block.ahead();
  for (i64 c = 0; c < window.channels; ++c) {
    const Range rows = window.summed_by(c);
    const i64 row = c * block.pitch;
    for_each_strip<T>(block.width, [&](i64 i, auto vectors, auto count) {
      constexpr int N = vectors;
      prefetch_strip<N>(x + (rows.end - 1) * block.pitch + ahead + i);
      prefetch_strip<N>(block.output + row + ahead + i);
      Vec<T> factor[N], unused[N];
      n.template factors<N>(x + i, block.pitch, rows, count, factor, unused);
      PO_EACH(v)
      store_strip<N>(block.output + row + i, v, load_strip<N>(x + row + i, v, count) * factor[v],
                     count);
    });
  }
}

i64 ring_rows(const ChannelWindow& window) {
  return std::min(window.below + window.above + 1, window.channels);
}

// dx[c] = dy[c] * s[c]**-beta - 2 * gain * beta * x[c] * (sum of share[j] over the windows j
// that hold c), where share[j] = dy[j] * x[j] * s[j]**(-beta - 1).
template <class T>
void normalise_grad(const ChannelWindow window, const Normaliser<T> n, const Block<T> block) {
  const T *x = block.inputs[0], *dy = block.inputs[1];
  T *dx = block.output, *shares = block.scratch;
  const i64 ring = ring_rows(window), ring_pitch = round_up(block.width, kLanes<T>);
  const i64 ahead = block.ahead();
  const T coefficient = -2 * n.gain * n.beta;
  for (i64 c = 0; c < window.channels + window.below; ++c) {
    if (c < window.channels) {
      const Range rows = window.summed_by(c);
      const i64 row = c * block.pitch;
      T* share = shares + c % ring * ring_pitch;
      for_each_strip<T>(block.width, [&](i64 i, auto vectors, auto count) {
        constexpr int N = vectors;
        prefetch_strip<N>(x + (rows.end - 1) * block.pitch + ahead + i);
        prefetch_strip<N>(dy + row + ahead + i);
        prefetch_strip<N>(dx + row + ahead + i);
        Vec<T> factor[N], reciprocal[N];
        n.template factors<N>(x + i, block.pitch, rows, count, factor, reciprocal);
        PO_EACH(v) {
          const Vec<T> direct = load_strip<N>(dy + row + i, v, count) * factor[v];
          store_strip<N>(dx + row + i, v, direct, count);
          store(share + i + v * kLanes<T>,
                direct * (load_strip<N>(x + row + i, v, count) * reciprocal[v]));
        }
      });
    }
    const i64 done = c - window.below;  // Its last window has just been computed.
    if (done < 0) continue;
    const Range rows = window.summing(done);
    const i64 row = done * block.pitch, oldest = rows.begin % ring;
    for_each_strip<T>(block.width, [&](i64 i, auto vectors, auto count) {
      constexpr int N = vectors;
      Vec<T> sum[N] = {};
      for (i64 j = 0, slot = oldest; j < rows.size(); ++j, slot = slot + 1 == ring ? 0 : slot + 1) {
        PO_EACH(v) sum[v] += load(shares + slot * ring_pitch + i + v * kLanes<T>);
      }
      PO_EACH(v) {
        const Vec<T> scaled = coefficient * load_strip<N>(x + row + i, v, count);
        store_strip<N>(dx + row + i, v, load_strip<N>(dx + row + i, v, count) + scaled * sum[v],
                       count);
      }
    });
  }
}

template <class T>
void sum_windows(const ChannelWindow window, const Block<T> block) {
  for (i64 c = 0; c < window.channels; ++c) {
    const Range rows = window.summed_by(c);
    for_each_vector<T>(block.width, [&](i64 i, auto count) {
      Vec<T> sum{};
      for (i64 j = rows.begin; j < rows.end; ++j) {
        sum += load(block.inputs[0] + j * block.pitch + i, count);
      }
      store(block.output + c * block.pitch + i, sum, count);
    });
  }
}

const CpuKernel forward("lrn", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const ChannelWindow window(call);
    const Normaliser<T> normaliser{Params(call)};
    for_each_block<T>(call, window, 0, [&](auto block) { normalise(window, normaliser, block); });
  });
});

const CpuKernel gradient("lrn_grad", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const ChannelWindow window(call);
    const Normaliser<T> normaliser{Params(call)};
    for_each_block<T>(call, window, ring_rows(window),
                      [&](auto block) { normalise_grad(window, normaliser, block); });
  });
});

const CpuKernel window_sum("channel_window_sum", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    const ChannelWindow window(call);
    for_each_block<decltype(zero)>(call, window, 0,
                                   [&](auto block) { sum_windows(window, block); });
  });
});

}  // namespace
}  // namespace po::lrn
