// A task sums a block of C in L2, over stretches of the steps. For each stretch it packs B into
// strips that fit L1, and mostly reads A where it is. Meanwhile the next stretch, or C, is
// prefetched.
#include "common/gemm.h"

#include <cmath>

#include "common/matmul.h"
#include "common/operation.h"
#include "common/shares.h"
#include "core/processor.h"

namespace po {
namespace {

constexpr i64 kStripBytes = 24 << 10;
// Of a row of B or C in a block: long enough for the memory to stream.
constexpr i64 kRowBytes = 1 << 10;

// Calls body(the part's offset in `range`, its size, its first index's run and place in that).
template <class Body>
void for_each_run(Range range, i64 run, const Body& body) {
  for (i64 i = range.begin; i < range.end;) {
    const i64 size = std::min(range.end - i, run - i % run);
    body(i - range.begin, size, i / run, i % run);
    i += size;
  }
}

i64 offset(Spacing spacing, i64 index, i64 run) {
  return index / run * spacing.jump + index % run * spacing.step;
}

// The `part`th of `parts` of a matrix, if one of its axes is contiguous.
template <class T>
Ahead ahead(const T* data, CopyAxis first, CopyAxis second, i64 part, i64 parts) {
  if (first.from_stride == 1) std::swap(first, second);
  if (second.from_stride != 1) return {};
  const Range rows = share_of(part, parts, first.size);
  constexpr i64 item = sizeof(T);
  data += rows.begin * first.from_stride;
  if (first.from_stride == second.size) return {data, rows.size() * second.size * item};
  return {data, second.size * item + kCacheLine, rows.size(), first.from_stride * item};
}

template <class T>
class Blocks {
 public:
  explicit Blocks(const Gemm<T>& g) : g_(g) {
    const i64 vectors = ceil_div(g.columns, lanes);
    strip_ = even_piece(vectors, kTileVectors) * lanes;
    const i64 deepest = std::min<i64>(kStripBytes, cache_bytes() / 4) / sizeof(T) / strip_;
    depth_ = even_piece(g.step_run, deepest);
    stretches_in_run_ = ceil_div(g.step_run, depth_);
    stretches_ = g.steps / g.step_run * stretches_in_run_;
    width_ = even_piece(ceil_div(g.columns, strip_), kRowBytes / sizeof(T) / strip_) * strip_;
    height_ = even_piece(g.rows, cache_bytes() / 4 / sizeof(T) / std::max(width_, depth_));
    if (g.may_share) shares_ = count_shares(stretches_, tasks(), g.cycles(), 2.0 * size());
  }

  void run() {
    const int threads = threads_for(g_.cycles());
    while (threads > 1 && tasks() < 4 * threads && tasks() % threads) {
      if (width_ > strip_ && 2 * width_ > height_) {
        width_ = ceil_div(width_ / strip_, 2) * strip_;
      } else if (height_ > 16) {
        height_ = ceil_div(height_, 2);
      } else {
        break;
      }
    }
    const Partials<T> partials(g_.c, size(), shares_);
    PerThread<Buffer<T>> buffers(threads);
    parallel_for(tasks(), threads, [&](i64 index, int thread) {
      T* const packed = buffers.get(thread, (depth_ + height_) * width_ + depth_ * a_pitch()).get();
      T *const sums = packed + depth_ * width_, *const copy = sums + height_ * width_;
      const Task own = task(index), next = task(std::min(index + 1, tasks() - 1));
      for (i64 s = own.stretches.begin; s < own.stretches.end; ++s) {
        const bool last = s + 1 == own.stretches.end;
        pack(packed, own, s);
        accumulate(sums, packed, copy, own, s, last ? next : own,
                   last ? next.stretches.begin : s + 1);
      }
      write(partials[own.share], sums, own);
    });
    partials.sum();
  }

 private:
  static constexpr i64 lanes = kLanes<T>;

  struct Task {
    i64 share, group;
    Range rows, columns, stretches;
  };

  i64 size() const { return g_.groups * g_.rows * g_.columns; }
  // A is copied if its steps are rows of memory, which may all fall in a few of the cache's sets.
  i64 a_pitch() const {
    const bool far = g_.a_row == 1 && g_.a_step.step * i64{sizeof(T)} % 512 == 0;
    return far ? round_up(height_, kCacheLine / sizeof(T)) | kCacheLine / sizeof(T) : 0;
  }
  i64 tasks() const {
    return shares_ * g_.groups * ceil_div(g_.rows, height_) * ceil_div(g_.columns, width_);
  }

  // Neighbouring tasks share the larger of their two operands.
  Task task(i64 index) const {
    const i64 down = ceil_div(g_.rows, height_), across = ceil_div(g_.columns, width_);
    const i64 block = index % (down * across), share = index / (down * across) / g_.groups;
    const bool by_rows = g_.rows > g_.columns;
    return {share, index / (down * across) % g_.groups,
            piece(by_rows ? block / across : block % down, height_, g_.rows),
            piece(by_rows ? block % across : block / down, width_, g_.columns),
            share_of(share, shares_, stretches_)};
  }

  Range steps_of(i64 stretch) const {
    const Range within = piece(stretch % stretches_in_run_, depth_, g_.step_run);
    const i64 first = stretch / stretches_in_run_ * g_.step_run;
    return {first + within.begin, first + within.end};
  }
  const T* a_of(const Task& t, Range steps) const {
    return g_.a + t.group * g_.a_group + t.rows.begin * g_.a_row +
           offset(g_.a_step, steps.begin, g_.step_run);
  }
  const T* b_of(const Task& t, Range steps) const {
    return g_.b + t.group * g_.b_group + offset(g_.b_step, steps.begin, g_.step_run);
  }
  i64 c_offset(const Task& t) const { return t.group * g_.c_group + t.rows.begin * g_.c_row; }

  void pack(T* packed, const Task& t, i64 stretch) const {
    const Range steps = steps_of(stretch);
    const T* const b = b_of(t, steps);
    for (i64 first = t.columns.begin; first < t.columns.end;
         first += strip_, packed += depth_ * strip_) {
      const Range columns{first, std::min(first + strip_, t.columns.end)};
      if (columns.size() % lanes) std::fill_n(packed, steps.size() * strip_, 0);
      for_each_run(columns, g_.column_run, [&](i64 at, i64 size, i64 run, i64 place) {
        copy_strided(packed + at, b + run * g_.b_column.jump + place * g_.b_column.step,
                     {{steps.size(), strip_, g_.b_step.step}, {size, 1, g_.b_column.step}});
      });
    }
  }

  void accumulate(T* sums, const T* packed, T* copy, const Task& t, i64 stretch, const Task& next,
                  i64 next_stretch) const {
    const Range steps = steps_of(stretch), coming = steps_of(next_stretch);
    const i64 strips = ceil_div(t.columns.size(), strip_), run = g_.column_run;
    const auto contiguous = [&](Range c) { return std::min(c.size(), run - c.begin % run); };
    const bool for_c = stretch + 1 == t.stretches.end && t.share == 0;
    const i64 pitch = a_pitch();
    if (pitch)
      copy_strided(copy, a_of(t, steps),
                   {{steps.size(), pitch, g_.a_step.step}, {t.rows.size(), 1, 1}});
    for (i64 i = 0; i < strips; ++i) {
      const Ahead a = ahead(a_of(next, coming), {next.rows.size(), 0, g_.a_row},
                            {coming.size(), 0, g_.a_step.step}, i, strips);
      const Ahead b = ahead(b_of(next, coming) + offset(g_.b_column, next.columns.begin, run),
                            {coming.size(), 0, g_.b_step.step},
                            {contiguous(next.columns), 0, g_.b_column.step}, i, strips);
      const Ahead c = ahead<T>(g_.c + c_offset(t) + offset(g_.c_column, t.columns.begin, run),
                               {t.rows.size(), 0, g_.c_row},
                               {contiguous(t.columns), 0, g_.c_column.step}, i, strips);
      // Of A and B, the smaller is the likelier to be in the cache.
      const bool a_larger = g_.rows > g_.columns;
      multiply<T>({pitch ? copy : a_of(t, steps),
                   g_.a_row,
                   pitch ? pitch : g_.a_step.step,
                   packed + i * depth_ * strip_,
                   strip_,
                   sums + i * height_ * strip_,
                   strip_,
                   t.rows.size(),
                   steps.size(),
                   ceil_div(piece(i, strip_, t.columns.size()).size(), lanes),
                   stretch > t.stretches.begin,
                   {a_larger ? a : b, for_c      ? c
                                      : a_larger ? b
                                                 : a}});
    }
  }

  void write(T* c, const T* sums, const Task& t) const {
    c += c_offset(t);
    const i64 rows = t.rows.size(), c_row = g_.c_row, pitch = strip_;
    const bool by_row = g_.bias && g_.bias_by_row, by_column = g_.bias && !by_row;
    const Activation activation = g_.activation;
    // A few rows of every strip at a time, so that C's rows are written from end to end.
    for (i64 top = 0; top < rows; top += lanes) {
      const i64 some = std::min(lanes, rows - top);
      for (i64 i = 0, first = t.columns.begin; first < t.columns.end; first += strip_, ++i) {
        const Range columns{first, std::min(first + strip_, t.columns.end)};
        for_each_run(columns, g_.column_run, [&](i64 at, i64 size, i64 run, i64 place) {
          const T* from = sums + (i * height_ + top) * pitch + at;
          T* to = c + top * c_row + run * g_.c_column.jump + place * g_.c_column.step;
          if (g_.c_column.step != 1) {
            return copy_strided(to, from, {{some, c_row, pitch}, {size, g_.c_column.step, 1}});
          }
          const T* const bias = by_row      ? g_.bias + t.group * g_.rows + t.rows.begin + top
                                : by_column ? g_.bias + t.group * g_.columns + first + at
                                            : nullptr;
          for (i64 r = 0; r < some; ++r, from += pitch, to += c_row) {
            const Vec<T> own = by_row ? splat(bias[r]) : Vec<T>{};
            for_each_vector<T>(size, [&](i64 j, auto count) {
              const Vec<T> sum = load(from + j, count) + (by_column ? load(bias + j, count) : own);
              store(to + j, activate<T>(sum, activation), count);
            });
          }
        });
      }
    }
  }

  const Gemm<T>& g_;
  i64 strip_, depth_, width_, height_, stretches_in_run_, stretches_, shares_ = 1;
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
void Gemm<T>::run() const {
  Blocks<T>(*this).run();
}

template struct Gemm<float>;
template struct Gemm<double>;

}  // namespace po
