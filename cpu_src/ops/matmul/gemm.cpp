// A task owns a block of C, and goes through the steps a stretch at a time. For each stretch it
// packs its columns of B, which then stay in L2, and takes A a panel of a few rows at a time, which
// stays in L1 while it meets every column. Tasks share nothing, so threads never wait for each
// other.
//
// Only the stretches and the shares affect a sum's order, and those follow from the shapes alone.
#include "cpu_src/ops/matmul/gemm.h"

#include <cmath>

#include "cpu_src/operation.h"
#include "cpu_src/ops/matmul/tiles.h"
#include "cpu_src/runtime/prepared.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/shares.h"
#include "cpu_src/simd/tile_product.h"

namespace po {
namespace {

using gemm::kRows;

// A stretch has about this many steps, or more where B is narrow.
constexpr i64 kUsualDepth = 256, kMostPanelBytes = 24 << 10;
// B is read where it is if it fits in L1, or if it meets too few rows to repay packing.
constexpr i64 kMostUnpackedBytes = 24 << 10, kMostRowsUnpacked = kRows;
// Streams of memory that the hardware fetches ahead at once.
constexpr i64 kFewSteps = 8;
// Rows of A that are copied together, where its steps are not contiguous. They fill cache lines.
constexpr i64 kCopiedRows = 8 * kRows;

// Calls body(the part's offset in `range`, its size, its first index's offset in memory).
template <class Body>
void for_each_run(Range range, i64 run, Spacing spacing, const Body& body) {
  for (i64 i = range.begin; i < range.end;) {
    const i64 size = std::min(range.end - i, run - i % run);
    body(i - range.begin, size, spacing.offset(i, run));
    i += size;
  }
}

template <class T>
class Blocks {
 public:
  explicit Blocks(const Gemm<T>& g) : g_(g) {
    const bool plain_steps = g.step_run == g.steps, plain_columns = g.column_run == g.columns;
    const bool small_b = g.steps * std::abs(g.b_step.step) * item <= kMostUnpackedBytes;
    // Whether a panel of A takes few cache lines, or lines that are close and in different sets.
    const i64 a_pitch = std::abs(g.a_step.step) * item;
    const bool near_a = g.a_step.step == 1 || g.steps <= kFewSteps ||
                        g.steps * a_pitch <= kMostUnpackedBytes ||
                        (a_pitch < 1024 && a_pitch % 256);
    packs_b_ = !plain_steps || !plain_columns || (g.b_column.step != 1 && g.columns > 1) ||
               (g.rows > kMostRowsUnpacked && !small_b);
    copies_a_ = !plain_steps || (!near_a && g.rows > kRows);
    stages_c_ = !plain_columns || (g.c_column.step != 1 && g.columns > 1);

    const i64 room = cache_bytes() / 2 / item, columns = round_up(g.columns, strip);
    i64 deepest = std::clamp(room / columns, copies_a_ ? kUsualDepth / 2 : kUsualDepth,
                             kMostPanelBytes / item / kRows);
    // The next stretch's operands must fit in the cache beside this one's.
    if (copies_a_ && packs_b_ && plain_steps) deepest = std::min(deepest, kUsualDepth / 2);
    // A few long rows of B at a time are few enough streams for the hardware to fetch ahead.
    if (!packs_b_ && !small_b) {
      deepest =
          std::clamp<i64>(kMostUnpackedBytes / item / std::abs(g.b_step.step), kFewSteps, deepest);
    }
    depth_ = even_piece(g.steps, deepest);
    // Asking ahead for B only costs time while the caches hold it.
    b_is_far_ =
        depth_ <= kFewSteps && depth_ < g.steps && g.steps * g.columns * item > 8 * cache_bytes();
    const i64 widest = packs_b_ ? room / std::max(depth_, kUsualDepth / 4)
                                : room / 8 / std::min(g.rows, kMostRowsUnpacked);
    width_ = even_piece(columns / strip, widest / strip) * strip;
    height_ = stages_c_ && depth_ < g.steps ? even_piece(g.rows, 4 * room / width_) : g.rows;
    finishes_ = stages_c_ || g.bias || g.activation != Activation::kNone;
    is_narrow_ = g.columns <= strip && g.c_row == g.columns && depth_ == g.steps && !finishes_ &&
                 !g.epilogue;
    // With many columns or rows there are tasks enough without dividing the sums.
    const i64 blocks = g.groups * ceil_div(g.rows, 64) * ceil_div(g.columns, 256);
    // Shares matter more where any other cut would make each task copy a whole operand.
    const double overhead = (copies_a_ && packs_b_ ? 0.7 : 8.0) * size();
    if (g.may_share) shares_ = count_shares(stretches(), blocks, g.cycles(), overhead);
  }

  void run() {
    const int threads = threads_for(g_.cycles());
    spread(threads);
    if (packs_b_ && g_.keeps_b()) prepare_b();
    const Partials<T> partials(g_.c, size(), shares_);
    // Small matrices go to a thread many at a time.
    const i64 together = std::clamp<double>(2e4 * blocks() / g_.cycles(), 1, blocks());
    PerThread<Workspace> workspaces(threads);
    parallel_for(ceil_div(blocks(), together), threads, [&](i64 task, int thread) {
      Workspace& workspace = workspaces.get(thread, *this);
      const Range some = piece(task, together, blocks());
      const i64 down = ceil_div(g_.rows, height_), across = ceil_div(g_.columns, width_);
      for (i64 i = some.begin; i < some.end; ++i) {
        const i64 place = i % (down * across), matrix = i / (down * across);
        const i64 share = matrix / g_.groups, group = matrix % g_.groups;
        compute(
            {g_.a + g_.a_group.offset(group, g_.group_run),
             g_.b + g_.b_group.offset(group, g_.group_run), partials[share] + group * g_.c_group,
             group, piece(place / across, height_, g_.rows),
             piece(place % across, width_, g_.columns), share_of(share, shares_, stretches())},
            workspace);
      }
    });
    partials.sum();
    if (g_.epilogue && shares_ > 1) g_.epilogue->finish_rows(g_.c, g_.groups * g_.rows);
  }

 private:
  static constexpr i64 item = sizeof(T), strip = gemm::kColumns<T>;

  // The three pointers are to a group's matrices.
  struct Block {
    const T *a, *b;
    T* c;
    i64 group;
    Range rows, columns, stretches;
  };

  struct Workspace {
    explicit Workspace(const Blocks& plan) {
      if (plan.copies_a_) a = Buffer<T>(kCopiedRows * plan.depth_);
      if (plan.packs_b_ && !plan.all_b_.get()) b = Buffer<T>(plan.depth_ * plan.width_);
      if (plan.stages_c_) c = Buffer<T>(plan.staged_rows() * plan.width_);
    }
    Buffer<T> a, b, c;
    std::array<i64, 3> part_of_b{-1};  // What `b` holds. A thread's next task often needs the same.
  };

  i64 size() const { return g_.groups * g_.rows * g_.columns; }
  i64 stretches() const { return ceil_div(g_.steps, depth_); }
  i64 staged_rows() const { return depth_ < g_.steps ? height_ : kRows; }
  i64 blocks() const {
    return shares_ * g_.groups * ceil_div(g_.rows, height_) * ceil_div(g_.columns, width_);
  }

  // Cuts the blocks until the threads have equal work. Each cut across the rows packs B once more,
  // and each across the columns reads A once more.
  void spread(int threads) {
    // Cores often run at different speeds, so long work is cut finer still.
    const i64 wanted = std::clamp<double>(g_.cycles() / 2e6, 1, 4 * threads);
    while (threads > 1 && (blocks() < wanted || (blocks() < 8 * threads && blocks() % threads))) {
      const i64 strips = ceil_div(g_.columns, strip), panels = ceil_div(g_.rows, kRows);
      const bool can_narrow = width_ > strip, can_lower = height_ > kRows;
      if (can_narrow &&
          (!can_lower || (copies_a_ || stretches() == 1 ? 1 : 2) * width_ >= height_)) {
        width_ = even_piece(strips, width_ / strip - 1) * strip;
      } else if (can_lower) {
        height_ = even_piece(panels, ceil_div(height_, kRows) - 1) * kRows;
      } else {
        break;
      }
    }
  }

  void compute(const Block& block, Workspace& workspace) const {
    for (i64 s = block.stretches.begin; s < block.stretches.end; ++s) {
      const Range steps = piece(s, depth_, g_.steps);
      gemm::Panel<T> panel{};
      panel.steps = steps.size(), panel.columns = block.columns.size();
      panel.add = s > block.stretches.begin;
      if (packs_b_) {
        panel.b = packed_b(block, steps, workspace);
        panel.b_step = strip, panel.b_strip = steps.size() * strip;
      } else {
        panel.b = block.b + steps.begin * g_.b_step.step + block.columns.begin;
        panel.b_step = g_.b_step.step, panel.b_strip = strip;
        if (b_is_far_) panel.next_b = depth_ * panel.b_step;
      }
      for (i64 top = block.rows.begin; top < block.rows.end;) {
        const Range rows = Range{top, top + kRows} & block.rows;
        aim_at_a(panel, block, rows, steps, workspace.a.get());
        const i64 staged_row = staged_rows() > kRows ? top - block.rows.begin : 0;
        panel.c = stages_c_ ? workspace.c.get() + staged_row * width_
                            : block.c + top * g_.c_row + block.columns.begin;
        panel.c_row = stages_c_ ? width_ : g_.c_row;
        if (const i64 panels = narrow_panels(block.rows, top); panels > 0) {
          gemm::multiply_narrow(panel, panels, kRows * (copies_a_ ? panel.steps : panel.a_row));
          top += panels * kRows;
          continue;
        }
        gemm::Fetcher fetcher;
        panel.fetcher = plan_fetches(fetcher, panel, block, rows, s);
        gemm::multiply_panel(panel, rows.size());
        panel.fetcher = nullptr;
        if (s + 1 == block.stretches.end) {
          if (finishes_) finish(panel, block, rows);
          if (g_.epilogue && shares_ == 1) {
            g_.epilogue->finish(panel.c, panel.c, panel.c_row, rows.size(), panel.columns);
          }
        }
        top = rows.end;
      }
    }
  }

  // What to fetch during one panel. Null if that would be too short to hide the wait.
  gemm::Fetcher* plan_fetches(gemm::Fetcher& fetcher, const gemm::Panel<T>& panel,
                              const Block& block, Range rows, i64 stretch) const {
    if (panel.steps < 32 || g_.step_run != g_.steps) return nullptr;
    const Range steps = piece(stretch, depth_, g_.steps),
                next = piece(stretch + 1, depth_, g_.steps);
    const bool is_last = stretch + 1 == block.stretches.end;
    // A is read a panel at a time, or copied several panels at a time.
    const i64 chunk = copies_a_ ? kCopiedRows : kRows, done = rows.begin - block.rows.begin;
    const i64 within = copies_a_ ? done % kCopiedRows : 0;
    const bool wraps = rows.begin - within + chunk >= block.rows.end && !is_last;
    const i64 top = wraps ? block.rows.begin : rows.begin - within + chunk;
    const Range of_a = wraps ? next : steps;
    if (copies_a_ || panel.a_step == 1) {
      fetcher.add_part(block.a + top * g_.a_row + of_a.begin * g_.a_step.step,
                       {std::min(chunk, g_.rows - top), g_.a_row}, {of_a.size(), g_.a_step.step},
                       within / kRows, chunk / kRows);
    }
    if (is_last && g_.epilogue && shares_ == 1) {
      g_.epilogue->fetch(fetcher, panel.c, rows.size(), panel.columns);
    }
    if (!is_last && packs_b_ && !all_b_.get() && g_.column_run == g_.columns) {
      fetcher.add_part(
          block.b + next.begin * g_.b_step.step + block.columns.begin * g_.b_column.step,
          {next.size(), g_.b_step.step}, {panel.columns, g_.b_column.step}, done / kRows,
          ceil_div(block.rows.size(), kRows));
    }
    fetcher.spread_over(ceil_div(panel.columns, strip) * (panel.steps / gemm::kStepsPerFetch), 4);
    return &fetcher;
  }

  // All of a constant B, a stretch after another.
  void prepare_b() {
    const i64 columns = round_up(g_.columns, strip);
    const Recipe recipe{item,
                        strip,
                        depth_,
                        g_.steps,
                        g_.step_run,
                        g_.b_step.step,
                        g_.b_step.jump,
                        g_.columns,
                        g_.column_run,
                        g_.b_column.step,
                        g_.b_column.jump};
    all_b_ = Prepared<T>(g_.b, recipe, g_.steps * columns, [&](T* packed) {
      for (i64 s = 0; s < stretches(); ++s) {
        pack_b(packed + s * depth_ * columns, g_.b, {0, g_.columns}, piece(s, depth_, g_.steps));
      }
    });
  }

  const T* packed_b(const Block& block, Range steps, Workspace& workspace) const {
    if (all_b_.get()) {
      return all_b_.get() + steps.begin * round_up(g_.columns, strip) +
             block.columns.begin * steps.size();
    }
    const std::array<i64, 3> part{steps.begin, block.columns.begin, block.b - g_.b};
    if (part != std::exchange(workspace.part_of_b, part)) {
      pack_b(workspace.b.get(), block.b, block.columns, steps);
    }
    return workspace.b.get();
  }

  // How many panels from `top` on can go to `multiply_narrow` at once.
  i64 narrow_panels(Range rows, i64 top) const {
    const i64 ready = copies_a_ ? kCopiedRows - (top - rows.begin) % kCopiedRows : rows.size();
    return is_narrow_ ? std::min(ready, rows.end - top - kLanes<T>) / kRows : 0;
  }

  // Into [strip][step][column] order.
  void pack_b(T* packed, const T* b, Range columns, Range steps) const {
    const i64 b_step = g_.b_step.step, b_column = g_.b_column.step, b_strip = steps.size() * strip;
    for_each_run(steps, g_.step_run, g_.b_step, [&](i64 step, i64 depth, i64 step_offset) {
      for_each_run(columns, g_.column_run, g_.b_column, [&](i64 first, i64 width, i64 offset) {
        const T* const from = b + step_offset + offset;
        const auto to = [&](i64 column) {
          return packed + column / strip * b_strip + step * strip + column % strip;
        };
        for (i64 column = first, end = first + width; column < end;) {
          const T* const source = from + (column - first) * b_column;
          const i64 strips = b_column == 1 && column % strip == 0 ? (end - column) / strip : 0;
          const i64 size = strips ? strips * strip : std::min(end - column, strip - column % strip);
          if (strips) {
            pack_strips(to(column), b_strip, source, b_step, depth, strips);
          } else {
            copy_strided(to(column), source, {{depth, strip, b_step}, {size, 1, b_column}});
          }
          column += size;
        }
      });
    });
  }

  // A few rows at a time, from end to end, so that both sides move whole runs of cache lines.
  static void pack_strips(T* to, i64 to_strip, const T* from, i64 from_step, i64 depth,
                          i64 strips) {
    constexpr int N = gemm::kVectors, kTogether = 4;
    for (i64 top = 0; top < depth; top += kTogether) {
      const i64 bottom = std::min(top + kTogether, depth);
      for (i64 s = 0; s < strips; ++s) {
        for (i64 k = top; k < bottom; ++k) {
          const T* const row = from + k * from_step + s * strip;
          prefetch_strip<N>(row + 2 * kTogether * from_step);
          PO_EACH(v)
          store(to + s * to_strip + k * strip + v * kLanes<T>, load(row + v * kLanes<T>));
        }
      }
    }
  }

  void aim_at_a(gemm::Panel<T>& panel, const Block& block, Range rows, Range steps, T* copy) const {
    const T* const a = block.a + rows.begin * g_.a_row;
    if (!copies_a_) {
      panel.a = a + steps.begin * g_.a_step.step;
      panel.a_row = g_.a_row, panel.a_step = g_.a_step.step;
      return;
    }
    const i64 within = (rows.begin - block.rows.begin) % kCopiedRows;
    const i64 count = std::min(kCopiedRows, block.rows.end - rows.begin);
    // The copy keeps whichever axis is contiguous, so that nothing is transposed.
    const bool by_rows = g_.a_step.step == 1;
    panel.a_row = by_rows ? steps.size() : 1, panel.a_step = by_rows ? 1 : kRows;
    panel.a = copy + within * steps.size();
    if (within > 0) return;
    for_each_run(steps, g_.step_run, g_.a_step, [&](i64 step, i64 depth, i64 offset) {
      if (by_rows) {
        return copy_strided(copy + step, a + offset,
                            {{count, steps.size(), g_.a_row}, {depth, 1, 1}});
      }
      copy_panels(copy + step * kRows, steps.size() * kRows, a + offset, depth, count);
    });
  }

  // Into [panel][step][row] order.
  void copy_panels(T* to, i64 to_panel, const T* from, i64 depth, i64 rows) const {
    constexpr i64 kStepsAhead = 8;
    const i64 a_row = g_.a_row, a_step = g_.a_step.step, whole = a_row == 1 ? rows / kRows : 0;
    for (i64 k = 0; k < depth; ++k, from += a_step, to += kRows) {
      prefetch_strip<kCopiedRows / kLanes<T> + 1>(from + kStepsAhead * a_step);
      for (i64 p = 0; p < whole; ++p)
        std::memcpy(to + p * to_panel, from + p * kRows, kRows * item);
      for (i64 r = whole * kRows; r < rows; ++r)
        to[r / kRows * to_panel + r % kRows] = from[r * a_row];
    }
  }

  // Adds the bias, applies the activation, and moves staged sums to their places.
  void finish(const gemm::Panel<T>& panel, const Block& block, Range rows) const {
    const bool by_row = g_.bias && g_.bias_by_row, by_column = g_.bias && !by_row;
    const Activation activation = g_.activation;
    for_each_run(block.columns, g_.column_run, g_.c_column, [&](i64 at, i64 size, i64 offset) {
      const T* from = panel.c + at;
      T* to = block.c + rows.begin * g_.c_row + offset;
      if (g_.c_column.step != 1 && size > 1) {
        return copy_strided(to, from,
                            {{rows.size(), g_.c_row, panel.c_row}, {size, g_.c_column.step, 1}});
      }
      const T* const bias =
          by_column ? g_.bias + block.group * g_.columns + block.columns.begin + at : nullptr;
      for (i64 r = rows.begin; r < rows.end; ++r, from += panel.c_row, to += g_.c_row) {
        const Vec<T> own = by_row ? splat(g_.bias[block.group * g_.rows + r]) : Vec<T>{};
        for_each_vector<T>(size, [=](i64 j, auto count) {
          const Vec<T> sum = load(from + j, count) + (by_column ? load(bias + j, count) : own);
          store(to + j, activate<T>(sum, activation), count);
        });
      }
    });
  }

  const Gemm<T>& g_;
  bool packs_b_, copies_a_, stages_c_, finishes_, is_narrow_, b_is_far_;
  i64 depth_, width_, height_, shares_ = 1;
  Prepared<T> all_b_;
};

}  // namespace

template <class T>
double Gemm<T>::cycles() const {
  const double vectors = ceil_div(columns, kLanes<T>), all = groups * vectors;
  const double per_vector = std::max(0.55, 0.8 / vectors) * (1 + 5.0 / std::min<i64>(step_run, 96));
  // Short runs are copied by parts of vectors, and each has its own setting up.
  const double ragged = 1 + 2.0 * kLanes<T> / column_run * (column_run < columns);
  const double packing = (b_column.step == 1 ? 2.0 : 6.0) * ragged * ceil_div(rows, 256);
  return all * (1.0 * rows * steps * per_vector + steps * packing +
                rows * (c_column.step == 1 ? 3 : 8) * ragged) +
         300.0 * groups * (steps / step_run) * std::ceil(vectors / kTileVectors);
}

template <class T>
bool Gemm<T>::keeps_b() const {
  // Many rows repay packing at each call, and a large data set should not be stored twice.
  constexpr i64 kMostRows = 1024, kMostElements = 1 << 24;
  return groups == 1 && rows <= kMostRows && steps * columns <= kMostElements && is_constant(b);
}

template <class T>
void Gemm<T>::run() const {
  Blocks<T>(*this).run();
}

template struct Gemm<float>;
template struct Gemm<double>;

}  // namespace po
