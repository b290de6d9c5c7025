// As in gemm.cpp, a task owns a block of C, packs its columns of B for a stretch of the steps, and
// takes A a panel at a time. Here packing also splits the floats: see amx_tiles.h.
#include "cpu_src/ops/matmul/amx.h"

// Older compilers come with assemblers that lack the instructions.
#if defined(__AVX512F__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "cpu_src/operation.h"
#include "cpu_src/ops/matmul/amx_tiles.h"
#include "cpu_src/runtime/prepared.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/shares.h"

namespace po::amx {
namespace {

// Linux lets a process use the tile registers once it has asked.
bool is_available() {
  static const bool answer = [] {
    constexpr unsigned kBfloat16AndTiles = 1u << 22 | 1u << 24;
    constexpr int kAskPermission = 0x1023, kTileData = 18;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & kBfloat16AndTiles) == kBfloat16AndTiles &&
           syscall(SYS_arch_prctl, kAskPermission, kTileData) == 0;
  }();
  return answer;
}

double cycles_of(const Gemm<float>& g) {
  const double rows = round_up(g.rows, kBlock), columns = round_up(g.columns, kBlock);
  const double steps = round_up(g.steps, kBlock), packing = g.keeps_b() ? 0.2 : 1.2;
  return g.groups * (0.016 * rows * columns * steps + 0.6 * rows * steps +
                     packing * columns * steps + 0.4 * rows * columns);
}

// An operand's largest magnitude, which says whether the unit's result can be used.
class Largest {
 public:
  void note(unsigned bits) {
    for (unsigned seen = bits_; seen < bits && !bits_.compare_exchange_weak(seen, bits);) {
    }
  }
  unsigned bits() const { return bits_; }
  // Infinity has no parts, and the unit takes subnormal numbers for 0.
  bool is_in_range() const {
    const float value = bit_cast<float>(bits());
    return value == 0 || (value >= 0x1p-40f && value <= 0x1p56f);
  }

 private:
  std::atomic<unsigned> bits_{0};
};

class Blocks {
 public:
  explicit Blocks(const Gemm<float>& g) : g_(g), cycles_(cycles_of(g)) {
    // These sizes are in blocks. Packed B takes up to half of L2.
    const i64 room = std::max<i64>(cache_bytes() / 2 / (kPacked * sizeof(unsigned)), 1);
    const i64 steps = ceil_div(g.steps, kBlock);
    // With one stretch, tasks can be low, since a thread packs B once for them all.
    constexpr i64 kLeastWidth = 6;
    i64 depth = steps, width = room / steps, height = 4;
    if (width < kLeastWidth) {
      // Leaves room for C and for the next stretch. A transposed A is fetched a stretch at a time.
      const bool by_rows = g.a_step.step == 1;
      depth = even_piece(steps, std::min<i64>(by_rows ? 8 : 4, room));
      width = room / 14, height = by_rows ? 16 : 12;
    }
    depth_ = depth * kBlock;
    width_ = even_piece(ceil_div(g.columns, kBlock), width) * kBlock;
    height_ = even_piece(ceil_div(g.rows, kBlock), height) * kBlock;
    // A share's partial sums cost as much as about 100 steps, or fewer if they stay in the cache.
    const i64 least_share = g.rows * g.columns > 1 << 16 ? 1024 : 512;
    const i64 blocks = g.groups * ceil_div(g.rows, 128) * ceil_div(g.columns, 256);
    shares_ =
        count_shares(std::min(stretches(), ceil_div(g.steps, least_share)), blocks, cycles_, 1);
  }

  bool run() {
    const int threads = threads_for(cycles_);
    spread(threads);
    if (g_.keeps_b()) prepare_b();
    const Partials<float> partials(g_.c, g_.groups * g_.c_group, shares_);
    PerThread<Workspace> workspaces(threads);
    parallel_for(tasks(), threads, [&](i64 task, int thread) {
      const i64 down = ceil_div(g_.rows, height_), across = ceil_div(g_.columns, width_);
      const i64 matrix = task / (down * across);
      const i64 share = matrix / g_.groups, group = matrix % g_.groups;
      compute(
          {g_.a + g_.a_group.offset(group, g_.group_run),
           g_.b + g_.b_group.offset(group, g_.group_run), partials[share] + group * g_.c_group,
           piece(task % down, height_, g_.rows), piece(task / down % across, width_, g_.columns),
           share_of(share, shares_, stretches())},
          workspaces.get(thread, *this));
    });
    if (!largest_a_.is_in_range() || !largest_b_.is_in_range() || has_tiny_sums()) return false;
    partials.sum();
    if (g_.epilogue && shares_ > 1) g_.epilogue->finish_rows(g_.c, g_.groups * g_.rows);
    return true;
  }

 private:
  // The three pointers are to a group's matrices.
  struct Block {
    const float *a, *b;
    float* c;
    Range rows, columns, stretches;
  };

  struct Workspace {
    explicit Workspace(const Blocks& plan)
        : a(packed_size(plan.panel_height(), plan.depth_)),
          b(plan.all_b_.get() ? 0 : packed_size(plan.width_, plan.depth_)) {}
    Buffer<unsigned> a, b;
    const float* source_of_b = nullptr;  // A thread's next task often has the same columns.
    i64 columns_of_b = 0, steps_of_b = 0;
  };

  static i64 packed_size(i64 lines, i64 steps) {
    return ceil_div(lines, kBlock) * ceil_div(steps, kBlock) * kPacked;
  }
  // A constant B comes from far away, and more rows give each of its strips time to arrive.
  i64 panel_height() const { return all_b_.get() ? std::min(height_, 4 * kBlock) : kBlock; }
  i64 stretches() const { return ceil_div(g_.steps, depth_); }
  i64 tasks() const {
    return shares_ * g_.groups * ceil_div(g_.rows, height_) * ceil_div(g_.columns, width_);
  }

  // Cuts the blocks' longer side until the threads have equal work.
  void spread(int threads) {
    while (threads > 1 && tasks() < 4 * threads && tasks() % threads &&
           std::max(width_, height_) > kBlock) {
      const bool narrows = width_ >= height_;
      i64& size = narrows ? width_ : height_;
      size =
          even_piece(ceil_div(narrows ? g_.columns : g_.rows, kBlock), size / kBlock - 1) * kBlock;
    }
  }

  Lines lines_of_b(const float* b, Range columns, Range steps) const {
    const i64 column = g_.b_column.step, step = g_.b_step.step;
    return {b + columns.begin * column + steps.begin * step, column, step, columns.size(),
            steps.size()};
  }

  // Every stretch in turn, and then the largest magnitude.
  void prepare_b() {
    const i64 size = packed_size(g_.columns, g_.steps);
    const Recipe recipe{kPacked, g_.columns, g_.steps, g_.b_column.step, g_.b_step.step, depth_};
    const auto* const source = reinterpret_cast<const unsigned*>(g_.b);
    all_b_ = Prepared<unsigned>(source, recipe, size + 1, [&](unsigned* packed) {
      for (i64 s = 0; s < stretches(); ++s) {
        const Lines b = lines_of_b(g_.b, {0, g_.columns}, piece(s, depth_, g_.steps));
        largest_b_.note(pack(packed + packed_size(g_.columns, s * depth_), b, false));
      }
      packed[size] = largest_b_.bits();
    });
    largest_b_.note(all_b_.get()[size]);
  }

  const unsigned* packed_b(const Block& block, Range steps, Workspace& w) {
    if (all_b_.get()) {
      return all_b_.get() + packed_size(g_.columns, steps.begin) +
             packed_size(block.columns.begin, steps.size());
    }
    const Lines b = lines_of_b(block.b, block.columns, steps);
    if (b.data != w.source_of_b || b.lines != w.columns_of_b || b.steps != w.steps_of_b) {
      largest_b_.note(pack(w.b.get(), b, false));
      w.source_of_b = b.data, w.columns_of_b = b.lines, w.steps_of_b = b.steps;
    }
    return w.b.get();
  }

  void compute(const Block& block, Workspace& w) {
    const Registers registers;
    for (i64 s = block.stretches.begin; s < block.stretches.end; ++s) {
      const Range steps = piece(s, depth_, g_.steps);
      Panel panel{w.a.get(), packed_b(block, steps, w), ceil_div(steps.size(), kBlock)};
      panel.c_row = g_.c_row, panel.columns = block.columns.size();
      panel.adds = s > block.stretches.begin;
      for (i64 top = block.rows.begin; top < block.rows.end; top += panel_height()) {
        const Range rows = Range{top, top + panel_height()} & block.rows;
        largest_a_.note(pack(w.a.get(), lines_of_a(block.a, rows, steps), true));
        panel.c = block.c + top * g_.c_row + block.columns.begin, panel.rows = rows.size();
        multiply_panel(panel, needed_after(block, panel, rows, s));
        if (s + 1 < block.stretches.end) continue;
        note_least_sum(panel);
        if (g_.epilogue && shares_ == 1) {
          g_.epilogue->finish(panel.c, panel.c, g_.c_row, panel.rows, panel.columns);
        }
      }
    }
  }

  // Negating a magnitude's bits reverses their order, but leaves 0 as the lowest.
  void note_least_sum(const Panel& panel) {
    Words highest{};
    for (i64 r = 0; r < panel.rows; ++r) {
      for_each_vector<float>(panel.columns, [&](i64 j, auto count) {
        const Words bits = bit_cast<Words>(load(panel.c + r * panel.c_row + j, count));
        highest = greater_of(highest, -(bits & 0x7fffffff));
      });
    }
    negated_least_sum_.note(across_lanes<unsigned>(highest, greater_of<Words>)[0]);
  }

  // Whether some sum is so small that the subnormal parts, which the unit drops, would show in it.
  bool has_tiny_sums() const {
    const float least = bit_cast<float>(-negated_least_sum_.bits());
    const float largest = bit_cast<float>(std::max(largest_a_.bits(), largest_b_.bits()));
    return least != 0 && least < 0x1p-100f * std::max(largest, 1.0f);
  }

  Lines lines_of_a(const float* a, Range rows, Range steps) const {
    return {a + rows.begin * g_.a_row + steps.begin * g_.a_step.step, g_.a_row, g_.a_step.step,
            rows.size(), steps.size()};
  }

  // What to fetch during one panel: where its sums go, and a part of the operands that come next.
  gemm::Fetcher needed_after(const Block& block, const Panel& p, Range rows, i64 stretch) const {
    gemm::Fetcher fetcher;
    const bool is_last = stretch + 1 == block.stretches.end;
    if (all_b_.get() && rows.begin == block.rows.begin) {
      const i64 strip = p.blocks * kPacked, rest = (ceil_div(p.columns, kBlock) - 1) * strip;
      fetcher.add(p.b + strip, 1, rest, rest);
    }
    if (stretch == block.stretches.begin) fetcher.add(p.c, p.rows, p.columns, g_.c_row);
    if (g_.epilogue && is_last && shares_ == 1) {
      g_.epilogue->fetch(fetcher, p.c, p.rows, p.columns);
    }
    const auto add_part = [&](const Lines& x, i64 part, i64 parts) {
      fetcher.add_part(x.data, {x.lines, x.line}, {x.steps, x.step}, part, parts);
    };
    const i64 panel = (rows.begin - block.rows.begin) / panel_height();
    const i64 panels = ceil_div(block.rows.size(), panel_height());
    const Range next = piece(stretch + 1, depth_, g_.steps);
    if (!is_last && !all_b_.get())
      add_part(lines_of_b(block.b, block.columns, next), panel, panels);
    if (!is_last && g_.a_step.step != 1) {
      add_part(lines_of_a(block.a, block.rows, next), panel, panels);
    } else if (!is_last && panel + 1 == panels) {
      add_part(lines_of_a(block.a, piece(block.rows.begin / kBlock, kBlock, g_.rows), next), 0, 1);
    } else if (g_.a_step.step == 1 || stretches() == 1) {
      const Range below = Range{rows.end, rows.end + panel_height()} & Range{0, g_.rows};
      add_part(lines_of_a(block.a, below, piece(stretch, depth_, g_.steps)), 0, 1);
    }
    return fetcher;
  }

  const Gemm<float>& g_;
  const double cycles_;
  i64 depth_, width_, height_, shares_;
  Prepared<unsigned> all_b_;
  Largest largest_a_, largest_b_, negated_least_sum_;
};

}  // namespace

bool multiply(const Gemm<float>& g) {
  // The unit takes a while to start, and slows down more than vectors do on a shared core.
  constexpr double kLeastProducts = 2e6, kLeastGain = 1.3;
  const bool is_packable =
      (g.a_row == 1 || g.a_step.step == 1) && (g.b_column.step == 1 || g.b_step.step == 1);
  return is_packable && 1.0 * g.rows * g.columns * g.steps > kLeastProducts &&
         kLeastGain * cycles_of(g) < g.cycles() && is_available() && Blocks(g).run();
}

}  // namespace po::amx

#else
bool po::amx::multiply(const Gemm<float>&) { return false; }
#endif
