// Attention's gradients. With the weights w computed again, a tile at a time,
//
//   ds = w * (dy v^T - sum(dy * y))    is the gradient of the scores, and so of the mask;
//   dq = scale * ds k,    dk = scale * ds^T q,    dv = w^T dy.
#include "cpu_src/ops/attention/call.h"
#include "cpu_src/ops/attention/tile.h"
#include "cpu_src/runtime/shares.h"

namespace po::attention {
namespace {

// A tile of w and ds.
template <class T>
class ScoreGradients {
 public:
  static constexpr i64 pitch = kQueries<T>, lanes = kLanes<T>;

  explicit ScoreGradients(const Problem<T>& p)
      : tile(p), ds(kKeys * pitch), dy_(p.width * pitch), y_(p.width * pitch) {}

  void start(i64 head, Range queries, Ahead result = {}) {
    const Problem<T>& p = tile.p;
    tile.start(head, queries, result);
    tile.to_lanes(dy_.get(), p.heads.of(p.dy, head).from(queries.begin), p.width);
    tile.to_lanes(y_.get(), p.heads.of(p.y, head).from(queries.begin), p.width);
    const Matrix<const T> given = p.heads.of(p.statistics, head).from(0, queries.begin);
    std::fill_n(statistics_, 2 * pitch, 0);
    copy_matrix<T>({statistics_, pitch, 1}, given, 2, queries.size());
    for (i64 i = 0; i < tile.vectors * lanes; i += lanes) {
      Vec<T> sum{};
      for (i64 at = i; at < p.width * pitch; at += pitch) {
        sum += load(dy_.get() + at) * load(y_.get() + at);
      }
      store(mean_ + i, sum);
    }
  }

  // Whether all the keys of this query of the block are masked.
  bool is_idle(i64 query) const { return statistics_[pitch + query] == 0; }

  // Calls body(keys), with w in the tile's scores.
  template <class Body>
  void for_each_block(Range all, const Body& body) {
    tile.for_each_block(all, [&](Range keys) {
      tile.dots(ds.get(), tile.v, keys, dy_.get(), tile.p.width);
      T *const scores = tile.scores.get(), *const slopes = ds.get();
      for (i64 i = 0; i < tile.vectors * lanes; i += lanes) {
        const Vec<T> highest = load(statistics_ + i), inverse = load(statistics_ + pitch + i);
        const Vec<T> mean = load(mean_ + i);
        for (i64 at = i, end = keys.size() * pitch; at < end; at += pitch) {
          const Vec<T> weight = weight_of<T>(load(scores + at) - highest) * inverse;
          store(scores + at, weight);
          store(slopes + at, weight == 0 ? weight : weight * (load(slopes + at) - mean));
        }
      }
      body(keys);
    });
  }

  Tile<T> tile;
  const Buffer<T> ds;

 private:
  const Buffer<T> dy_, y_;
  alignas(kCacheLine) T statistics_[2 * pitch], mean_[pitch];
};

// dk or dv for one head: the sum, over blocks of queries, of a tile times those queries' rows.
template <class T>
class KeySums {
 public:
  KeySums(i64 keys, i64 columns)
      : keys_(keys),
        columns_(columns),
        padded_(round_up(columns, kLanes<T>)),
        rows_(kQueries<T> * padded_),
        staged_(columns == padded_ ? 0 : keys * padded_) {}

  // Products store whole vectors, so other widths are summed in a padded copy.
  void start(Matrix<T> result) {
    result_ = result, written_ = 0;
    sums_ = columns_ == padded_ ? result : Matrix<T>{staged_.get(), padded_, 1};
  }

  // An idle query's row becomes 0, so that a NaN in it has no effect.
  void set_rows(Matrix<const T> x, T factor, const ScoreGradients<T>& scores) {
    count_ = scores.tile.queries.size();
    x = x.from(scores.tile.queries.begin);
    if (x.column != 1) {
      copy_matrix<T>({rows_.get(), padded_, 1}, x, count_, columns_);
      x = {rows_.get(), padded_, 1};
    }
    for (i64 i = 0; i < count_; ++i) {
      T* const to = rows_.get() + i * padded_;
      const T* const from = x.from(i).data;
      for_each_vector<T>(columns_,
                         [=](i64 j, auto own) { store(to + j, load(from + j, own) * factor); });
      if (scores.is_idle(i)) std::fill_n(to, padded_, 0);
    }
  }

  void add(const T* tile, Range keys, Ahead first = {}, Ahead second = {}) {
    if (columns_ == 0) return;
    const bool is_new = keys.begin >= written_;
    clear_until(is_new ? keys.begin : keys.end);
    multiply<T>({tile,
                 kQueries<T>,
                 1,
                 rows_.get(),
                 padded_,
                 sums_.from(keys.begin).data,
                 sums_.row,
                 keys.size(),
                 count_,
                 padded_ / kLanes<T>,
                 !is_new,
                 {first, second}});
    written_ = std::max(written_, keys.end);
  }

  void finish() {
    clear_until(keys_);
    if (columns_ != padded_) copy_matrix<T>(result_, {sums_.data, padded_, 1}, keys_, columns_);
  }

  Ahead ahead(Range keys) const { return ahead_of(sums_.from(keys.begin), keys.size(), padded_); }

 private:
  void clear_until(i64 key) {
    for (; written_ < key; ++written_) std::fill_n(sums_.from(written_).data, padded_, 0);
  }

  const i64 keys_, columns_, padded_;
  const Buffer<T> rows_, staged_;
  Matrix<T> result_, sums_;
  i64 count_, written_;
};

template <class T>
class Backward {
 public:
  explicit Backward(const Problem<T>& p)
      : scores_(p), dk_(p.keys, p.depth), dv_(p.keys, p.width), dq_(p.depth * kQueries<T>) {
    std::fill_n(scales_, kQueries<T>, p.scale);
  }

  // A share takes every `shares`th block of queries, so that causal shares have equal work.
  void run(i64 head, i64 share, i64 shares, Matrix<T> dq, Matrix<T> dk, Matrix<T> dv) {
    const Tile<T>& tile = scores_.tile;
    const Problem<T>& p = tile.p;
    dk_.start(dk), dv_.start(dv);
    for (i64 block = query_block(p), i = share; i * block < p.queries; i += shares) {
      const Range queries = piece(i, block, p.queries);
      scores_.start(head, queries, ahead_of(dq.from(queries.begin), queries.size(), p.depth));
      dk_.set_rows(p.heads.of(p.q, head), p.scale, scores_);
      dv_.set_rows(p.heads.of(p.dy, head), 1, scores_);
      bool has_sums = false;
      scores_.for_each_block({0, p.keys}, [&](Range keys) {
        const auto [q, k, y, dy] = next_inputs(keys);
        tile.weigh(dq_.get(), has_sums, tile.k, keys, scores_.ds.get(), p.depth, dk_.ahead(keys),
                   dv_.ahead(keys));
        dk_.add(scores_.ds.get(), keys, q, k);
        dv_.add(tile.scores.get(), keys, y, dy);
        has_sums = true;
      });
      if (!has_sums) std::fill_n(dq_.get(), p.depth * kQueries<T>, 0);
      tile.from_lanes(dq.from(tile.queries.begin), dq_.get(), p.depth, scales_);
    }
    dk_.finish(), dv_.finish();
  }

 private:
  // At the end of a head, the first rows of the next one's q, k, y and dy.
  std::array<Ahead, 4> next_inputs(Range keys) const {
    const Tile<T>& tile = scores_.tile;
    const Problem<T>& p = tile.p;
    const i64 head = tile.head + 1, rows = tile.queries.size();
    if (keys.end < p.keys || tile.queries.end < p.queries || head == p.heads.count()) return {};
    return {ahead_of(p.heads.of(p.q, head), rows, p.depth),
            ahead_of(p.heads.of(p.k, head), keys.size(), p.depth),
            ahead_of(p.heads.of(p.y, head), rows, p.width),
            ahead_of(p.heads.of(p.dy, head), rows, p.width)};
  }

  ScoreGradients<T> scores_;
  KeySums<T> dk_, dv_;
  const Buffer<T> dq_;
  T scales_[kQueries<T>];
};

template <class T>
void gradients(const po_call& call) {
  const Problem<T> p = problem_in<T>(call);
  const Stack<T> dq = stack_in<T>(call.outputs[0]), dk = stack_in<T>(call.outputs[1]),
                 dv = stack_in<T>(call.outputs[2]);
  const i64 heads = p.heads.count(), blocks = std::max<i64>(ceil_div(p.queries, query_block(p)), 1);
  const i64 k_size = heads * p.keys * p.depth, v_size = heads * p.keys * p.width;
  const double cycles = 2.5 * cycles_of(p);
  // With few heads, each is cut into shares, which have a dk and a dv of their own.
  constexpr i64 kEnoughTasks = 8;
  const i64 shares = count_shares(std::min(blocks, ceil_div(kEnoughTasks, heads)), heads,
                                  heads * cycles, 4.0 * (k_size + v_size));
  const Partials<T> all_dk(dk.first.data, k_size, shares), all_dv(dv.first.data, v_size, shares);
  share_out<Backward<T>>(p, heads * shares, cycles / shares, [&](Backward<T>& backward, i64 i) {
    const i64 head = i / shares, share = i % shares;
    Matrix<T> own_dk = p.heads.of(dk, head), own_dv = p.heads.of(dv, head);
    own_dk.data = all_dk[share] + (own_dk.data - all_dk[0]);
    own_dv.data = all_dv[share] + (own_dv.data - all_dv[0]);
    backward.run(head, share, shares, p.heads.of(dq, head), own_dk, own_dv);
  });
  all_dk.sum(), all_dv.sum();
}

// A task owns a block of the result, and visits every head, query and key that is summed into it.
template <class T>
void mask_gradient(const po_call& call) {
  const Problem<T> p = problem_in<T>(call);
  const Summed summed = summed_axes(call);
  const Stack<T> result = stack_in<T>(call.outputs[0]);
  std::fill_n(result.first.data, Shape(call.outputs[0]).elements(), 0);
  if (p.heads.count() == 0 || p.queries == 0 || p.keys == 0) return;
  const i64 block = query_block(p), height = summed.queries ? p.queries : block;
  const i64 width = summed.keys ? p.keys : even_piece(p.keys, 4 * kKeys);
  const i64 down = ceil_div(p.queries, height), across = ceil_div(p.keys, width);
  const i64 tasks = p.heads.count(~summed.heads) * down * across;
  const double cycles = cycles_of(p) * p.heads.count() / tasks;
  share_out<ScoreGradients<T>>(p, tasks, cycles, [&](ScoreGradients<T>& scores, i64 task) {
    const Range rows = piece(task / across % down, height, p.queries);
    for (i64 term = 0; term < p.heads.count(summed.heads); ++term) {
      const i64 head = p.heads.joined(summed.heads, term, task / (down * across));
      const Matrix<T> sums = p.heads.of(result, head);
      for (i64 top = rows.begin; top < rows.end; top += block) {
        const Range queries = Range{top, top + block} & rows;
        scores.start(head, queries);
        scores.for_each_block(piece(task % across, width, p.keys), [&](Range keys) {
          const Matrix<T> to = sums.from(top, keys.begin), ds{scores.ds.get(), 1, kQueries<T>};
          for (i64 i = 0; i < queries.size(); ++i) {
            for (i64 j = 0; j < keys.size(); ++j) to(i, j) += ds(i, j);
          }
        });
      }
    }
  });
}

const CpuKernel kernels[] = {
    {"attention_grad",
     [](const po_call& call) {
       with_float_type(call.inputs[0], [&](auto zero) { gradients<decltype(zero)>(call); });
     }},
    {"attention_grad_mask", [](const po_call& call) {
       with_float_type(call.inputs[0], [&](auto zero) { mask_gradient<decltype(zero)>(call); });
     }}};

}  // namespace
}  // namespace po::attention
