// Softmax and cross-entropy: the rows that common_src/ops/softmax.h computes on.
#include "cuda_src/operation.h"
#include "cuda_src/ops/softmax.h"

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/softmax_kept.cuh"

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    softmax_kept(const __grid_constant__ SoftmaxKept<T> a) {
  __shared__ float scratch[kThreads];
  __shared__ Pack<float, 4> tile[KeptRow::kTile / 4];
  const SoftmaxWork<T>& work = a.work;
  const Team<kThreads> team(work.team_bits, a.layout != RowLayout::kAcross);
  const int index = blockIdx.x * team.teams + team.own, outer = index / a.inner;
  const i64 origin = i64(outer * a.inner.value) * (int(work.classes) - 1) + index;
  KeptRow row({work, team, scratch, index, origin, a.inner.value}, a.layout,
              reinterpret_cast<float*>(tile));
  row.load();
  row.compute();
  if (!softmax::gives_loss(work.formula)) row.store();
}

template <int N>
inline constexpr int kRowBlock = N == 1 ? kThreads : kLongRowThreads;

template <int N>
struct ClassIndex {
  using Type = int;
};
template <>
struct ClassIndex<1> {
  using Type = i64;
};

// A row that stays in memory.
template <class T, int N>
struct PassedRow : TeamRow<T, kRowBlock<N>, PassedRow<T, N>> {
  // A thread's place in a pass. The other arrays may be absent, so are loaded only where used.
  struct Place {
    Pack<T, N> first, written, result;
    i64 offset;
    int label;
    bool has_result;
  };
  struct At {
    Place& place;
    int k;
  };

  PO_DEVICE T first(const At& at) const { return at.place.first.at[at.k]; }
  PO_DEVICE T second(const At& at) const {
    return load_input<N>(this->work.second + at.place.offset).at[at.k];
  }
  PO_DEVICE T written(const At& at) const {
    if (at.k == 0) at.place.written = load_output<N>(this->work.result + at.place.offset);
    return at.place.written.at[at.k];
  }
  PO_DEVICE bool is_label(const At& at) const { return at.k == at.place.label; }
  PO_DEVICE void write(const At& at, T value) const {
    at.place.result.at[at.k] = value, at.place.has_result = true;
  }

  template <class F>
  PO_DEVICE void each(const F& f) const {
    using Class = typename ClassIndex<N>::Type;
    const Class classes = this->real ? this->work.classes : 0,
                label = this->valid ? this->label : -1;
    const i64 stride = N == 1 ? this->stride : 1;
#pragma unroll 2
    for (Class c = N * this->team.member; c < classes; c += N * this->team.size) {
      const i64 offset = this->origin + c * stride;
      Place place{load_input<N>(this->work.first + offset), {},   {}, offset,
                  int(N == 1 ? label != c : label - c),     false};
#pragma unroll
      for (int k = 0; k < N; ++k) f(At{place, k});
      if (place.has_result) store_output(this->work.result + offset, place.result);
    }
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kRowBlock<N>, N == 1 ? 2 : 1)
    softmax_rows(const __grid_constant__ SoftmaxRows<T, N> a) {
  __shared__ T scratch[kRowBlock<N>];
  const SoftmaxWork<T>& work = a.work;
  const Team<kRowBlock<N>> team(work.team_bits, N > 1 || a.inner.value == 1);
  for (i64 first = i64(blockIdx.x) * team.teams; first < work.rows;
       first += i64(gridDim.x) * team.teams) {
    const i64 row = first + team.own;
    const i64 origin = row / a.inner * a.inner.value * (work.classes - 1) + row;
    PassedRow<T, N>{{work, team, scratch, row, origin, a.inner.value}}.compute();
  }
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

// The smallest team, of at most `threads`, whose members have at most `each` classes.
int team_bits_for(i64 classes, i64 each, int threads) {
  int bits = 0;
  while (1 << bits < threads && each << bits < classes) ++bits;
  return bits;
}

// The kernel decides the order of the sums, so a misaligned input is copied and keeps its kernel.
// Outputs start an allocation, and so are aligned.
void align_inputs(Session& session, SoftmaxWork<float>& work) {
  const CopyAxis all{work.rows * work.classes, 1, 1};
  for (const float** input : {&work.first, &work.second}) {
    if (are_aligned(*input)) continue;
    float* const copy = session.workspace<float>(all.size);
    gather(session, copy, *input, sizeof(float), &all, 1);
    *input = copy;
  }
}

// Whether a kernel that moves packs took the work.
bool launch_in_packs(Session& session, SoftmaxWork<float> work, i64 inner) {
  const RowLayout layout = inner > 1          ? RowLayout::kAcross
                           : work.classes % 4 ? RowLayout::kRagged
                                              : RowLayout::kWholePacks;
  // Ragged rows fill whole packs four at a time. Across rows, eight fill a sector.
  const int least_teams = layout == RowLayout::kAcross ? 8 : layout == RowLayout::kRagged ? 4 : 1;
  const bool fits = work.classes <= 4 * kKeptPacks * kThreads / least_teams &&
                    work.rows < 1 << 30 && inner < 1 << 24;
  if (work.classes == 0 || work.classes >= 1 << 30 || (inner > 1 && inner % 4) ||
      (!fits && layout != RowLayout::kWholePacks)) {
    return false;
  }
  align_inputs(session, work);
  const int threads = fits ? kThreads : kLongRowThreads;
  work.team_bits = team_bits_for(work.classes, 4 * kKeptPacks * (fits ? 1 : 2), threads);
  const i64 blocks = ceil_div(work.rows, threads >> work.team_bits);
  Launch how = session.looping(blocks, threads);
  if (fits) {
    how.grid.x = blocks;
    launch(session, how, SoftmaxKept<float>{work, divisor<int>(inner), layout});
  } else {
    launch(session, how, SoftmaxRows<float, 4>{work, divisor<i64>(1)});
  }
  return true;
}

// A team grows until its threads have about this many elements each. Where rows are not
// contiguous, a larger team means shorter stretches of memory for a warp, so it grows later.
constexpr i64 kElementsAlong = 4, kElementsAcross = 64;

const Launcher launcher("softmax", [](Session& session, const po_call& call) {
  const softmax::Params params(call);
  const softmax::Formula formula = params.formula;
  const ChannelView view = params.view(call.inputs[0]);
  const i64 rows = view.outer * view.inner, classes = view.channels, inner = view.inner;
  const int bits = team_bits_for(classes, inner == 1 ? kElementsAlong : kElementsAcross, kThreads);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    T* const result = session.output<T>(0);
    T* const loss = call.n_outputs > 1 ? session.output<T>(1) : result;
    const SoftmaxWork<T> work{session.input<T>(0),
                              has_second(formula) ? session.input<T>(1) : nullptr,
                              session.input<T>(2),
                              has_labels(formula) ? session.input<i64>(1) : nullptr,
                              result,
                              loss,
                              rows,
                              classes,
                              bits,
                              formula,
                              params.labelling<T>(classes)};
    if constexpr (kSame<T, float>) {
      if (launch_in_packs(session, work, inner)) return;
    }
    launch(session, blocks_for(rows << bits), SoftmaxRows<T, 1>{work, divisor<i64>(inner)});
  });
});

}  // namespace
}  // namespace po::cuda
#endif
