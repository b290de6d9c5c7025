// Attention's forward pass. A task takes a block of queries through the keys, and rescales its sums
// whenever a query meets a higher score.
#include "cpu_src/ops/attention/call.h"
#include "cpu_src/ops/attention/tile.h"

namespace po::attention {
namespace {

template <class T>
class Forward {
 public:
  explicit Forward(const Problem<T>& p) : tile_(p), sums_(p.width * pitch) {}

  void run(i64 head, Range queries, Matrix<T> y, Matrix<T> statistics) {
    const Problem<T>& p = tile_.p;
    tile_.start(head, queries, ahead_of(y.from(queries.begin), queries.size(), p.width));
    // A finite start, so that a masked score less the highest is never NaN.
    std::fill_n(highest_, pitch, std::numeric_limits<T>::lowest());
    std::fill_n(total_, pitch, 0);
    bool has_sums = false;
    tile_.for_each_block({0, p.keys}, [&](Range keys) {
      exponentiate(keys.size());
      if (has_sums) tile_.rescale(sums_.get(), p.width, factors_);
      const auto [first, second] = next_inputs(keys);
      tile_.weigh(sums_.get(), has_sums, tile_.v, keys, tile_.scores.get(), p.width, first, second);
      has_sums = true;
    });
    if (!has_sums) std::fill_n(sums_.get(), p.width * pitch, 0);
    for (i64 i = 0; i < pitch; i += lanes) {
      const Vec<T> total = load(total_ + i);
      store(factors_ + i, total == 0 ? total : 1 / total);
    }
    tile_.from_lanes(y.from(queries.begin), sums_.get(), p.width, factors_);
    for (i64 i = 0; i < queries.size(); ++i) {
      statistics(0, queries.begin + i) = highest_[i];
      statistics(1, queries.begin + i) = factors_[i];
    }
  }

 private:
  static constexpr i64 pitch = kQueries<T>, lanes = kLanes<T>;

  // Turns the scores into weights, and leaves the factors by which the earlier ones shrink.
  void exponentiate(i64 keys) {
    for (i64 i = 0; i < tile_.vectors * lanes; i += lanes) {
      T* const scores = tile_.scores.get() + i;
      const Vec<T> before = load(highest_ + i);
      Vec<T> highest = before, other = before, total{};
      for (i64 key = 0; key < keys; key += 2) {
        highest = greater_of(load(scores + key * pitch), highest);
        other = greater_of(load(scores + std::min(key + 1, keys - 1) * pitch), other);
      }
      highest = greater_of(highest, other);
      for (i64 key = 0; key < keys; ++key) {
        const Vec<T> weight = weight_of<T>(load(scores + key * pitch) - highest);
        store(scores + key * pitch, weight);
        total += weight;
      }
      const Vec<T> factor = weight_of<T>(before - highest);
      store(highest_ + i, highest), store(factors_ + i, factor);
      store(total_ + i, load(total_ + i) * factor + total);
    }
  }

  // What is read after this block of keys: the next block, or else the next head.
  std::array<Ahead, 2> next_inputs(Range keys) const {
    const Problem<T>& p = tile_.p;
    if (keys.end < p.keys) {
      return {ahead_of(tile_.k.from(keys.end), std::min(kKeys, p.keys - keys.end), p.depth)};
    }
    const i64 head = tile_.head + 1;
    if (tile_.queries.end < p.queries || head == p.heads.count()) return {};
    return {ahead_of(p.heads.of(p.q, head), std::min(pitch, p.queries), p.depth),
            ahead_of(p.heads.of(p.k, head), keys.size(), p.depth)};
  }

  Tile<T> tile_;
  const Buffer<T> sums_;
  alignas(kCacheLine) T highest_[pitch], total_[pitch], factors_[pitch];
};

template <class T>
void run(const po_call& call) {
  const Problem<T> p = problem_in<T>(call);
  const Stack<T> y = stack_in<T>(call.outputs[0]), statistics = stack_in<T>(call.outputs[1]);
  const i64 block = query_block(p), blocks = ceil_div(p.queries, block);
  share_out<Forward<T>>(p, p.heads.count() * blocks, cycles_of(p) / blocks,
                        [&](Forward<T>& forward, i64 i) {
                          const i64 head = i / blocks;
                          forward.run(head, piece(i % blocks, block, p.queries),
                                      p.heads.of(y, head), p.heads.of(statistics, head));
                        });
}

const CpuKernel kernel("attention", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::attention
