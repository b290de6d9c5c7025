// A depthwise layer with channels last. The channels of a position are already a run of vectors,
// so nothing is copied: a task walks rows of the target, and reads the source where it is.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/ops/conv/sliding_row.h"
#include "cpu_src/ops/matmul/epilogue.h"
#include "cpu_src/runtime/shares.h"

namespace po::conv {
namespace {

// The table of a row's taps has at most this many entries.
constexpr i64 kMostLinks = 1 << 18;

template <class T>
class Rows {
 public:
  Rows(const Problem& problem, bool transposed)
      : problem_(problem),
        transposed_(transposed),
        channels_(problem.groups),
        source_(problem, problem.window, transposed ? &WindowAxis::out : &WindowAxis::in, 1),
        target_(problem, problem.window, transposed ? &WindowAxis::in : &WindowAxis::out, 1),
        rows_(target_.size[0] * target_.size[1] * target_.size[2]),
        taps_(volume(problem.window, &WindowAxis::kernel)) {}

  double cycles() const {
    const double vectors = ceil_div(channels_, kLanes<T>);
    const double products =
        1.0 * problem_.batch * volume(problem_.window, &WindowAxis::out) * taps_;
    return products * (0.7 * vectors + 2 * std::ceil(vectors / kStrip)) +
           elements(target_.size) * (vectors + 10);
  }

  void correlate(const T* source, const T* w, const T* bias, Activation activation, T* target,
                 const gemm::Epilogue<T>* epilogue = nullptr) {
    const WindowAxis& axis = problem_.window[2];
    const SlidingRow<T> slide = transposed_ || problem_.flip ? nullptr : sliding_row<T>(axis);
    if (!slide) list_columns();
    const i64 each = ceil_div(4096, target_.strides[2]);
    parallel_for(ceil_div(rows_, each), threads_for(cycles()), [&](i64 task, int) {
      for_each_row(piece(task, each, rows_), [&](i64 at, Links rows) {
        const DepthwiseRow<T> row{axis, channels_, rows, source, w, bias, activation, target + at};
        slide ? slide(row) : by_links(row);
        if (epilogue) epilogue->finish(row.y, row.y, channels_, target_.size[3], channels_);
      });
    });
  }

  // Each row is summed apart and then added, which keeps rounding errors small.
  void differentiate(const T* x, const T* dy, T* dw) {
    list_columns();
    const i64 size = taps_ * channels_, shares = count_shares(rows_, 1, cycles(), size);
    const Partials<T> partials(dw, size, shares);
    parallel_for(shares, threads_for(cycles()), [&](i64 share, int) {
      const Buffer<T> buffer(size);
      T *const sums = buffer.get(), *const total = partials[share];
      std::fill_n(total, size, 0);
      const Range some = share_of(share, shares, rows_);
      for (i64 row = some.begin, each = ceil_div(256, target_.size[3]); row < some.end;
           row += each) {
        std::fill_n(sums, size, 0);
        for_each_position(
            {row, std::min(row + each, some.end)}, [&](i64 at, Links rows, Links columns) {
              for_each_strip<T>(channels_, [&](i64 c, auto vectors, auto count) {
                constexpr int N = decltype(vectors)::value;
                Vec<T> upstream[N];
                PO_EACH(v) upstream[v] = load_strip<N>(dy + at + c, v, count);
                prefetch_strip<N>(dy + at + c + kAhead);
                prefetch_source<N>(x + c, rows, columns);
                for_each_link(rows, columns, [&](i64 from, i64 tap) {
                  T* const sum = sums + tap + c;
                  PO_EACH(v) {
                    const Vec<T> product = load_strip<N>(x + from + c, v, count) * upstream[v];
                    store_strip<N>(sum, v, load_strip<N>(sum, v, count) + product, count);
                  }
                });
              });
            });
        for (i64 i = 0; i < size; ++i) total[i] += sums[i];
      }
    });
    partials.sum();
  }

 private:
  static constexpr i64 kAhead = 2048 / sizeof(T);

  // Appends those of target t on axis d, on top of `outer`.
  void list(std::vector<Link>& links, int d, i64 t, Link outer) const {
    const WindowAxis& axis = problem_.window[d - 1];
    i64 step = channels_;
    for (int e = d; e < kSpatialAxes; ++e) step *= problem_.window[e].kernel;
    for (i64 tap = 0; tap < axis.kernel; ++tap) {
      i64 s = axis.start(t) + tap * axis.dilation;
      if (transposed_) {
        const i64 start = t + axis.before - tap * axis.dilation;
        s = start % axis.stride ? -1 : start / axis.stride;
      }
      if (s < 0 || s >= source_.size[d]) continue;
      links.push_back({outer.source + s * source_.strides[d],
                       outer.tap + (problem_.flip ? axis.kernel - 1 - tap : tap) * step});
    }
  }

  void list_columns() {
    for (i64 x = 0; x < target_.size[3]; ++x) {
      list(columns_, 3, x, {0, 0});
      column_ends_.push_back(columns_.size());
    }
  }

  // Calls body(the target row's offset, its links on the leading axes).
  template <class Body>
  PO_INLINE void for_each_row(Range some, const Body& body) const {
    std::vector<Link> planes, rows;
    for (i64 row = some.begin; row < some.end; ++row) {
      const i64 plane = row / target_.size[2];
      planes.clear(), rows.clear();
      list(planes, 1, plane % target_.size[1], {plane / target_.size[1] * source_.strides[0], 0});
      for (const Link& link : planes) list(rows, 2, row % target_.size[2], link);
      body(row * target_.strides[2], Links{rows.data(), rows.data() + rows.size()});
    }
  }

  // Calls body(a target's offset in its row, its links on the last axis).
  template <class Body>
  PO_INLINE void for_each_column(const Body& body) const {
    const Link* column = columns_.data();
    for (i64 x = 0; x < target_.size[3]; ++x) {
      const Link* const end = columns_.data() + column_ends_[x];
      body(x * channels_, Links{column, end});
      column = end;
    }
  }

  // Calls body(the target's offset, its links on the leading axes, and on the last).
  template <class Body>
  PO_INLINE void for_each_position(Range some, const Body& body) const {
    for_each_row(some, [&](i64 row, Links rows) {
      for_each_column([&](i64 at, Links columns) { body(row + at, rows, columns); });
    });
  }

  // For any window, in either direction.
  void by_links(const DepthwiseRow<T> row) const {
    for_each_column([&](i64 at, Links columns) {
      for_each_strip<T>(channels_, [&](i64 c, auto vectors, auto count) {
        constexpr int N = decltype(vectors)::value;
        Vec<T> sums[N];
        PO_EACH(v) sums[v] = row.bias ? load_strip<N>(row.bias + c, v, count) : Vec<T>{};
        prefetch_strip<N>(row.y + at + c + kAhead);
        for_each_link(row.rows, columns, [&](i64 from, i64 tap) {
          PO_EACH(v)
          sums[v] +=
              load_strip<N>(row.x + from + c, v, count) * load_strip<N>(row.w + tap + c, v, count);
        });
        prefetch_source<N>(row.x + c, row.rows, columns);
        PO_EACH(v) store_strip<N>(row.y + at + c, v, activate<T>(sums[v], row.activation), count);
      });
    });
  }

  template <class Body>
  static PO_INLINE void for_each_link(Links rows, Links columns, const Body& body) {
    for (const Link* r = rows.begin; r < rows.end; ++r) {
      for (const Link* c = columns.begin; c < columns.end; ++c)
        body(r->source + c->source, r->tap + c->tap);
    }
  }

  // Of a window's rows, only the furthest is new to the cache.
  template <int N>
  PO_INLINE void prefetch_source(const T* source, Links rows, Links columns) const {
    if (rows.begin == rows.end || columns.begin == columns.end) return;
    prefetch_strip<N>(source + (transposed_ ? rows.begin : rows.end - 1)->source +
                      columns.begin->source + kAhead);
  }

  const Problem& problem_;
  const bool transposed_;
  const i64 channels_;
  const DataLayout source_, target_;
  const i64 rows_, taps_;
  std::vector<Link> columns_;
  std::vector<i64> column_ends_;
};

template <class T>
double cycles(const Problem& problem, Direction direction) {
  const WindowAxis& x = problem.window[2];
  const bool suits = problem.channels_last && problem.in_channels == 1 &&
                     problem.out_channels == 1 &&
                     1.0 * std::max(x.in, x.out) * x.kernel <= kMostLinks;
  return suits ? Rows<T>(problem, direction == Direction::kInput).cycles() : kUnsuitable;
}

}  // namespace

template <class T>
Algorithm<T> depthwise() {
  return {cycles<T>,
          [](const Problem& p, const T* x, const T* w, const T* bias, T* y) {
            Rows<T>(p, false).correlate(x, w, bias, p.activation, y);
          },
          [](const Problem& p, const T* dy, const T* w, const T* bias, T* dx) {
            Rows<T>(p, true).correlate(dy, w, bias, Activation::kNone, dx);
          },
          [](const Problem& p, auto... arrays) { Rows<T>(p, false).differentiate(arrays...); },
          [](const Problem& p, const T* x, const T* w, const gemm::Epilogue<T>& epilogue) {
            Rows<T>(p, false).correlate(x, w, nullptr, p.activation, epilogue.result, &epilogue);
          }};
}

template Algorithm<float> depthwise();
template Algorithm<double> depthwise();

}  // namespace po::conv
