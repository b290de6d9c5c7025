// Horn-Schunck optical flow and its gradient; common_src/ops/flow.h has the mathematics.
//
// A step does little arithmetic, so a task takes a tile through a round of several steps in the
// cache. It treats the tile as an image of its own. The error that this makes at the tile's edge
// moves inwards by one pixel a step, and so stays within a halo that is thrown away.
#include "common_src/ops/flow.h"

#include "common_src/python.h"
#include "cpu_src/operation.h"
#include "cpu_src/runtime/tiling.h"
#include "cpu_src/simd/vector.h"

namespace po::flow {
namespace {

// Steps in a round, and so the halo's width.
constexpr i64 kDepth = 8;
// What a task works on should fit in L2.
constexpr double kTileBytes = 640 << 10;

template <class T>
struct Pair {
  operator Pair<const T>() const { return {u, v}; }

  T *u, *v;
};

// One thread's planes of a tile. Each has a border of one pixel, for the replicated edge.
template <class T>
class Tile {
 public:
  using V = Vec<T>;
  // Planes: the brightness, two flows that take turns, then for a gradient its three sums and
  // the (u, v, t) of each step.
  static constexpr int kFlows = 4, kSums = 8, kHistory = 11, kAll = kHistory + 3 * kDepth;

  Tile(const Extent& whole, const Extent& most, int planes)
      : whole_(whole),
        pitch_(round_up(std::min(most[3] + 2 * kDepth, whole[3]) + 2, kLanes<T>) | kLanes<T>),
        plane_size_((std::min(most[2] + 2 * kDepth, whole[2]) + 3) * pitch_),
        data_(planes * plane_size_ + 2 * kLanes<T>) {
    std::fill_n(data_.get(), planes * plane_size_ + 2 * kLanes<T>, 0);
  }

  void move_to(const std::array<Range, 4>& own) {
    image_ = own[0].begin, own_rows_ = own[2], own_columns_ = own[3];
    rows_ = Range{own[2].begin - kDepth, own[2].end + kDepth} & Range{0, whole_[2]};
    columns_ = Range{own[3].begin - kDepth, own[3].end + kDepth} & Range{0, whole_[3]};
  }

  // From a whole array; zeros if that is null.
  void read(int plane, const T* array) {
    if (!array) return void(std::fill_n(at(plane), rows_.size() * pitch_, 0));
    copy_strided(at(plane), array + offset(rows_.begin, columns_.begin),
                 {{rows_.size(), pitch_, whole_[3]}, {columns_.size(), 1, 1}});
  }

  // Without the halo.
  void write(int plane, T* array) const {
    const i64 corner =
        (own_rows_.begin - rows_.begin) * pitch_ + own_columns_.begin - columns_.begin;
    copy_strided(array + offset(own_rows_.begin, own_columns_.begin), at(plane) + corner,
                 {{own_rows_.size(), whole_[3], pitch_}, {own_columns_.size(), 1, 1}});
  }

  // One step from the planes (from, from + 1) to (to, to + 1), on the rows that matter to the
  // `later` steps. Calls also(offset, the corrected flow) for each vector.
  template <bool kAverage, bool kWithIt, class Also>
  PO_INLINE void step(int from, int to, i64 later, const Also& also) {
    const Range rows = Range{own_rows_.begin - later, own_rows_.end + later} & rows_;
    const i64 pitch = pitch_, size = plane_size_, width = columns_.size();
    const i64 begin = (rows.begin - rows_.begin) * pitch, end = (rows.end - rows_.begin) * pitch;
    const T *const brightness = at(0), *const source = at(from);
    T* const target = at(to);
    if (kAverage) replicate(from), replicate(from + 1);
    // Down a column of vectors, so that each row's sums serve three outputs.
    for (i64 x = 0; x < width; x += kLanes<T>) {
      V above[2], sides[2], whole[2];
      const auto advance = [&](int k, i64 i) {
        const T* centre = source + k * size + i;
        above[k] = whole[k];
        sides[k] = load(centre - 1) + load(centre + 1);
        whole[k] = sides[k] + 2 * load(centre);
      };
      PO_UNROLL for (int k = 0; k < 2 * kAverage; ++k) {
        whole[k] = V{}, advance(k, begin + x - pitch), advance(k, begin + x);
      }
      for (i64 i = begin + x; i < end; i += pitch) {
        V mean[2];
        PO_UNROLL for (int k = 0; k < 2; ++k) {
          if constexpr (kAverage) {
            const V top = above[k], middle = sides[k];
            advance(k, i + pitch);
            mean[k] = average<T>(top, middle, whole[k]);
          } else {
            mean[k] = load(source + k * size + i);
          }
        }
        const T* b = brightness + i;
        const Corrected<V> flow = correct<V>(
            {load(b), load(b + size), kWithIt ? load(b + 2 * size) : V{}, load(b + 3 * size)},
            mean[0], mean[1]);
        store(target + i, flow.u), store(target + size + i, flow.v);
        also(i, flow);
      }
    }
  }

  T* at(int plane) const { return data_.get() + kLanes<T> + plane * plane_size_ + pitch_; }

 private:
  i64 offset(i64 y, i64 x) const { return (image_ * whole_[2] + y) * whole_[3] + x; }

  void replicate(int plane) {
    T* const first = at(plane);
    const i64 width = columns_.size(), last = (rows_.size() - 1) * pitch_;
    for (T* row = first; row <= first + last; row += pitch_)
      row[-1] = row[0], row[width] = row[width - 1];
    std::copy_n(first - 1, width + 2, first - 1 - pitch_);
    std::copy_n(first + last - 1, width + 2, first + last - 1 + pitch_);
  }

  const Extent whole_;
  const i64 pitch_, plane_size_;
  const Buffer<T> data_;
  i64 image_ = 0;
  Range own_rows_{}, own_columns_{}, rows_{}, columns_{};
};

template <class T>
class Solver {
 public:
  Solver(const po_call& call, int planes)
      : iterations_(Params(call).iterations),
        whole_(extent_of(call.inputs[0])),
        size_(whole_[0] * whole_[2] * whole_[3]),
        threads_(threads_for(1.0 * size_ * std::clamp<i64>(iterations_, 2, kDepth))),
        planes_(planes),
        tile_size_(choose(whole_, planes)),
        brightness_(4 * size_),
        tiles_(threads_) {
    if (Params(call).has_initial) {
      for (int i = 0; i < 2; ++i) initial_[i] = Contiguous<T>(call, kInitialU + i);
    }
    measure_brightness(call);
  }

  void solve(Pair<T> result) {
    const Buffer<T> spare(rounds() > 1 ? 2 * size_ : 0);
    Pair<const T> from = initial();
    // At least one round, which with no iterations copies the starting flow.
    for (i64 round = 0, count = std::max<i64>(rounds(), 1); round < count; ++round) {
      const Pair<T> to = (count - round) % 2 ? result : pair_at(spare, 0);
      advance(from, to, steps_in(round));
      from = to;
    }
  }

  void differentiate(Pair<const T> upstream, const std::array<T*, kInputs>& wanted) {
    const Buffer<T> adjoints(4 * size_), unwanted(wanted[kFrame0] ? 0 : size_);
    run_backwards(upstream, adjoints, wanted[kFrame0] ? wanted[kFrame0] : unwanted.get(),
                  wanted[kFrame1]);
    if (!wanted[kInitialU] && !wanted[kInitialV]) return;
    // On a flat image a step only averages.
    std::fill_n(brightness_.get(), 4 * size_, 0);
    const Pair<T> spare = pair_at(adjoints, 1);
    advance(upstream,
            {wanted[kInitialU] ? wanted[kInitialU] : spare.u,
             wanted[kInitialV] ? wanted[kInitialV] : spare.v},
            iterations_ > 0);
  }

 private:
  static Extent extent_of(const Shape& shape) {
    const int rank = shape.rank();
    return {shape.product(0, rank - 2), 1, shape[rank - 2], shape[rank - 1]};
  }

  // Squarish, to keep the halo's share small.
  static Extent choose(const Extent& whole, int planes) {
    // A step of the gradient touches few of the planes that hold the history.
    const i64 pixels = kTileBytes / sizeof(T) / std::min(planes, 16);
    const auto own = [](i64 size, i64 most) {
      return size <= most ? size : even_piece(size, most - 2 * kDepth);
    };
    const i64 side = std::sqrt(pixels);
    const i64 width = own(whole[3], pixels / std::min(whole[2], side));
    return {1, 1, own(whole[2], pixels / std::min(width + 2 * kDepth, whole[3])), width};
  }

  // Null if it is zero.
  Pair<const T> initial() const { return {initial_[0].get(), initial_[1].get()}; }
  i64 rounds() const { return ceil_div(iterations_, kDepth); }
  i64 steps_in(i64 round) const { return piece(round, kDepth, iterations_).size(); }
  Pair<T> pair_at(const Buffer<T>& buffer, i64 index) const {
    return {buffer.get() + 2 * index * size_, buffer.get() + (2 * index + 1) * size_};
  }

  // Takes `upstream` back to the starting flow, and gives the frames their gradients.
  // `d_frame1` may be null. The flow itself is then not needed, as it is linear in frame0.
  void run_backwards(Pair<const T>& upstream, const Buffer<T>& adjoints, T* d_frame0, T* d_frame1) {
    const Buffer<T> slopes(d_frame1 ? 2 * size_ : 0);
    T* const sums[] = {d_frame0, slopes.get(), slopes.get() + (d_frame1 ? size_ : 0)};
    const auto retreat_from = [&](i64 round, Pair<const T> flow) {
      const Pair<T> to = pair_at(adjoints, round % 2);
      retreat(round, flow, upstream, to, sums, d_frame1 != nullptr);
      upstream = to;
    };
    if (rounds() == 0) {
      std::fill_n(d_frame0, size_, 0);
      if (d_frame1) std::fill_n(d_frame1, size_, 0);
      return;
    }
    if (!d_frame1) {
      for (i64 round = rounds() - 1; round >= 0; --round) retreat_from(round, {});
      return;
    }
    const Reversal reversal(rounds());
    // The starting flow needs no memory.
    const Buffer<T> flows(checked_product(reversal.slots() - 1, 2 * size_));
    const auto flow = [&](i64 slot) -> Pair<const T> {
      return slot ? pair_at(flows, slot - 1) : initial();
    };
    reversal.run([&](i64 from, i64 to) { advance(flow(from), pair_at(flows, to - 1), kDepth); },
                 [&](i64 round, i64 slot) { retreat_from(round, flow(slot)); });
    const i64 height = whole_[2], width = whole_[3];
    for_each_row([&](i64 row, i64 y) {
      for (i64 x = 0; x < width; ++x) {
        d_frame1[row + x] = -d_frame0[row + x] - slope_adjoint(sums[1] + row, 1, x, width) -
                            slope_adjoint(sums[2] + row - y * width + x, width, y, height);
      }
    });
  }

  // Calls body(the row's offset, its y).
  template <class Body>
  void for_each_row(const Body& body) const {
    const i64 rows = whole_[0] * whole_[2], each = ceil_div(4096, whole_[3]);
    parallel_for(ceil_div(rows, each), threads_, [&](i64 task, int) {
      const Range some = piece(task, each, rows);
      for (i64 row = some.begin; row < some.end; ++row) body(row * whole_[3], row % whole_[2]);
    });
  }

  void measure_brightness(const po_call& call) {
    const Contiguous<T> frame0(call, 0), frame1(call, 1);
    const i64 height = whole_[2], width = whole_[3];
    const double alpha = Params(call).alpha;
    const T weight = alpha * alpha;
    for_each_row([&](i64 row, i64 y) {
      const T *const earlier = frame0.get() + row, *const later = frame1.get() + row;
      T* const to = brightness_.get() + row;
      for (i64 x = 2; x + 2 < width; ++x) to[x] = slope<T>([&](int o) { return later[x + o]; });
      for (const i64 edge : {i64{0}, i64{1}, width - 2, width - 1}) {
        const i64 x = clamped(edge, width);
        to[x] = slope<T>([&](int o) { return later[clamped(x + o, width)]; });
      }
      for_each_vector<T>(width, [&](i64 x, auto count) {
        const Vec<T> ix = load(to + x, count),
                     iy = slope<T>([&](int o) {
                       return load(later + (clamped(y + o, height) - y) * width + x, count);
                     });
        store(to + size_ + x, iy, count);
        store(to + 2 * size_ + x, load(later + x, count) - load(earlier + x, count), count);
        store(to + 3 * size_ + x, 1 / (ix * ix + iy * iy + weight), count);
      });
    });
  }

  // Calls body(tile) for each, with the brightness read.
  template <class Body>
  void for_each_tile(const Body& body) {
    const TileGrid grid(whole_, tile_size_);
    parallel_for(grid.count(), threads_, [&](i64 task, int thread) {
      Tile<T>& tile = tiles_.get(thread, whole_, tile_size_, planes_);
      tile.move_to(grid[task]);
      for (int i = 0; i < 4; ++i) tile.read(i, brightness_.get() + i * size_);
      body(tile);
    });
  }

  static int turn(i64 step) { return Tile<T>::kFlows + 2 * (step % 2); }

  void advance(Pair<const T> from, Pair<T> to, i64 steps) {
    check_interrupt();
    for_each_tile([&](Tile<T>& tile) {
      tile.read(turn(0), from.u), tile.read(turn(0) + 1, from.v);
      for (i64 k = 0; k < steps; ++k) {
        tile.template step<true, true>(turn(k), turn(k + 1), steps - 1 - k, [](i64, auto&) {});
      }
      tile.write(turn(steps), to.u), tile.write(turn(steps) + 1, to.v);
    });
  }

  // Takes the gradient back through a round that began with `flow`. The `sums` are those of -dIt,
  // and if `with_slopes`, of -dIx and -dIy.
  void retreat(i64 round, Pair<const T> flow, Pair<const T> from, Pair<T> to, T* const* sums,
               bool with_slopes) {
    check_interrupt();
    const i64 steps = steps_in(round);
    const bool last = round == rounds() - 1;
    const auto history = [](i64 k) { return k < 0 ? turn(0) : Tile<T>::kHistory + 3 * int(k); };
    for_each_tile([&](Tile<T>& tile) {
      if (with_slopes) tile.read(turn(0), flow.u), tile.read(turn(0) + 1, flow.v);
      for (i64 k = 0; with_slopes && k < steps; ++k) {
        T* const t = tile.at(history(k) + 2);
        tile.template step<true, true>(history(k - 1), history(k), steps - 1 - k,
                                       [=](i64 i, auto& step) { store(t + i, step.t); });
      }
      const int count = with_slopes ? 3 : 1;
      for (int i = 0; i < count; ++i) tile.read(Tile<T>::kSums + i, last ? nullptr : sums[i]);
      tile.read(turn(steps), from.u), tile.read(turn(steps) + 1, from.v);
      const i64 size = tile.at(1) - tile.at(0);
      T* const sum = tile.at(Tile<T>::kSums);
      for (i64 k = steps - 1; k >= 0; --k) {
        const T* const then = with_slopes ? tile.at(history(k)) : nullptr;
        const auto add = [=](i64 i, const Corrected<Vec<T>>& back) {
          store(sum + i, load(sum + i) + back.t);
          if (!then) return;
          const Vec<T> t = load(then + 2 * size + i);
          T *const ix = sum + size + i, *const iy = ix + size;
          store(ix, load(ix) + t * back.u + back.t * load(then + i));
          store(iy, load(iy) + t * back.v + back.t * load(then + size + i));
        };
        // No average follows the very last correction.
        last&& k == steps - 1 ? tile.template step<false, false>(turn(k + 1), turn(k), k, add)
                              : tile.template step<true, false>(turn(k + 1), turn(k), k, add);
      }
      tile.write(turn(0), to.u), tile.write(turn(0) + 1, to.v);
      for (int i = 0; i < count; ++i) tile.write(Tile<T>::kSums + i, sums[i]);
    });
  }

  const i64 iterations_;
  const Extent whole_;  // (images, 1, height, width)
  const i64 size_;
  const int threads_, planes_;
  const Extent tile_size_;
  const Buffer<T> brightness_;
  PerThread<Tile<T>> tiles_;
  Contiguous<T> initial_[2];
};

void run_flow(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    Solver<T>(call, Tile<T>::kSums).solve({output_data<T>(call, 0), output_data<T>(call, 1)});
  });
}

void run_gradient(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Contiguous<T> du(call, call.n_inputs - 2), dv(call, call.n_inputs - 1);
    const auto wanted = wanted_gradients<T>(call, [&](int i) { return output_data<T>(call, i); });
    Solver<T>(call, wanted[kFrame1] ? Tile<T>::kAll : Tile<T>::kHistory)
        .differentiate({du.get(), dv.get()}, wanted);
  });
}

const CpuKernel kernels[] = {{"horn_schunck", run_flow}, {"horn_schunck_grad", run_gradient}};

}  // namespace
}  // namespace po::flow
