// A task takes a few rows, sums them, and goes over them again while they are still in the cache.
#include "cpu_src/ops/norm/rows.h"

#include "cpu_src/ops/norm/slabs.h"

namespace po::norm {
namespace {

// A block of rows has about this many elements, which stay in the cache and can be summed in T.
constexpr i64 kBlockSize = 1 << 13;

Tile one_row(i64 channels, i64 inner) { return {0, 1, 0, {0, channels}, inner, inner, 1}; }

// The weight or the bias, with a value for each element of a sample.
template <class T>
class PerColumn {
 public:
  PerColumn(const T* by_channel, const View& view) : data_(by_channel) {
    if (!by_channel || view.inner == 1) return;
    const i64 channels = view.stacks * view.channels;
    copy_ = Buffer<T>(channels * view.inner + kLanes<T>);
    spread_over_columns(one_row(channels, view.inner), data_, copy_.get());
    data_ = copy_.get();
  }

  const T* get() const { return data_; }

 private:
  const T* data_;
  Buffer<T> copy_;
};

// One set: where it is, and its statistics.
template <class T>
struct Row {
  PO_INLINE Vec<T> normalized(Vec<T> x) const { return (x - mean) * inverse - correction; }

  i64 offset, column;  // Of its first element, in x and in a PerColumn.
  T mean, inverse, correction;
};

// Calls body(row) for each of some sets in one stack.
template <class T, class Body>
PO_INLINE void for_each_row(const Problem<T>& p, i64 stack, Range sets, const Body& body) {
  const i64 length = p.view.set_size(), groups = p.view.groups;
  for (i64 set = sets.begin, g = set % groups; set < sets.end;
       ++set, g = g + 1 < groups ? g + 1 : 0) {
    const T inverse = p.inverse_deviation(set);
    body(Row<T>{set * length, (stack * groups + g) * length, p.mean[set], inverse,
                p.remainder[set] * inverse});
  }
}

// Calls body(offset, count, z) for each vector of some sets. `body` should capture by value.
template <class T, class Body>
__attribute__((flatten, noinline)) void for_each_z(const Problem<T> p, i64 stack, Range sets,
                                                   const Body body) {
  const i64 length = p.view.set_size();
  // The forward pass has just read these rows of x, so it fetches the next block.
  const i64 ahead = p.measures && length <= kBlockSize ? sets.size() * length : kAhead<T>;
  for_each_row(p, stack, sets, [&](const Row<T> row) {
    for_each_vector<T>(length, [&](i64 j, auto count) {
      const i64 at = row.offset + j, column = row.column + j;
      prefetch_at(at + ahead, p.x);
      Vec<T> z = row.normalized(load(p.x + at, count)) * load(p.weight + column, count) +
                 load(p.bias + column, count);
      if (p.residual) z += load(p.residual + at, count);
      body(at, count, z);
    });
  });
}

// Writes dx, and adds to each column's sums for dweight and dbias.
template <class T>
__attribute__((flatten, noinline)) void differentiate(const Problem<T> p, i64 stack, Range sets,
                                                      const T* dz, T* dweight, T* dbias) {
  const i64 length = p.view.set_size(), first_column = stack * p.view.groups * length;
  const double per_value = 1.0 / length;
  for_each_row(p, stack, sets, [&](const Row<T> row) {
    double plain = 0, weighted = 0;
    for (i64 begin = 0; begin < length; begin += kBlockSize) {
      PairSum<T> sum;
      for_each_vector<T>(std::min(kBlockSize, length - begin), [&](i64 j, auto count) {
        const i64 at = row.offset + begin + j, column = row.column + begin + j;
        prefetch_at(at + kAhead<T>, p.x, dz);
        const Vec<T> own = load(dz + at, count),
                     product = own * row.normalized(load(p.x + at, count));
        const Vec<T> weight = load(p.weight + column, count);
        sum.add({own * weight, product * weight});
        const i64 k = column - first_column;
        store(dweight + k, load(dweight + k, count) + product, count);
        store(dbias + k, load(dbias + k, count) + own, count);
      });
      const std::array<T, 2> total = sum.total();
      plain += total[0], weighted += total[1];
    }
    if (!p.dx) return;
    const T level = p.centered ? plain * per_value : 0, tilt = weighted * per_value;
    for_each_vector<T>(length, [&](i64 j, auto count) {
      const i64 at = row.offset + j;
      prefetch_at(at + kAhead<T>, p.dx);
      const Vec<T> direct = load(dz + at, count) * load(p.weight + row.column + j, count);
      const Vec<T> through_statistics = row.normalized(load(p.x + at, count)) * tilt + level;
      store(p.dx + at, (direct - through_statistics) * row.inverse, count);
    });
  });
}

// The problem, with a weight and a bias for each column.
template <class T>
struct ByColumns : Problem<T> {
  explicit ByColumns(const Problem<T>& p)
      : Problem<T>(p), weights(p.weight, p.view), biases(p.bias, p.view) {
    this->weight = weights.get(), this->bias = biases.get();
  }

  PerColumn<T> weights, biases;
};

// Calls body(task, stack, sets) for each `step` of each stack's sets.
template <class T, class Body>
void for_each_share(const Problem<T>& p, i64 step, const Body& body) {
  const i64 sets = p.view.samples * p.view.groups, shares = ceil_div(sets, step);
  const int threads = threads_for(cycles_with(p.activation) * p.view.elements());
  parallel_for(p.view.stacks * shares, threads, [&](i64 task, int) {
    const i64 stack = task / shares;
    const Range own = piece(task % shares, step, sets);
    body(task, stack, Range{stack * sets + own.begin, stack * sets + own.end});
  });
}

i64 rows_in_a_block(const View& view) { return std::max<i64>(kBlockSize / view.set_size(), 1); }

}  // namespace

template <class T>
void rows_forward(const Problem<T>& given) {
  const ByColumns<T> p(given);
  for_each_share<T>(p, rows_in_a_block(p.view), [&](i64, i64 stack, Range sets) {
    if (p.measures) measure_rows<T>(p, sets);
    if (!p.y) return;
    activations::with_vector_formula<T>(p.activation, [&](auto activation) {
      for_each_z<T>(p, stack, sets, [activation, y = p.y](i64 at, auto count, Vec<T> z) {
        prefetch_at(at + kAhead<T>, y);
        store(y + at, activation.value(z), count);
      });
    });
  });
}

template <class T>
void rows_backward(const Problem<T>& given) {
  const ByColumns<T> p(given);
  const View& view = p.view;
  // Each share of the samples has its own sums for each column, so it should not be too small. It
  // must not be too large either, since the sums are in T.
  const i64 step = std::clamp<i64>(ceil_div(view.samples, 32),
                                   std::min<i64>(ceil_div(view.samples, 4), 16), 512);
  const i64 shares = ceil_div(view.samples, step), width = view.channels * view.inner;
  const i64 pitch = round_up(width, kCacheLine / sizeof(T));
  const ParameterTerms terms(view, shares);
  for_each_share<T>(p, step * view.groups, [&](i64 task, i64 stack, Range sets) {
    const Buffer<T> sums(2 * pitch);
    T* const own = sums.get();
    std::fill_n(own, 2 * pitch, T{});
    for (i64 begin = sets.begin; begin < sets.end; begin += rows_in_a_block(view)) {
      const Range block = Range{begin, begin + rows_in_a_block(view)} & sets;
      const T* dz = p.dy;
      activations::with_vector_formula<T>(p.activation, [&](auto activation) {
        if constexpr (!decltype(activation)::kIsNone) {
          T* const kept = p.dresidual ? p.dresidual : p.dx;
          for_each_z<T>(p, stack, block, [=, dy = p.dy](i64 at, auto count, Vec<T> z) {
            prefetch_at(at + kAhead<T>, dy, kept);
            store(kept + at, activation.gradient(z, load(dy + at, count)), count);
          });
          dz = kept;
        }
      });
      differentiate<T>(p, stack, block, dz, own, own + pitch);
    }
    sum_columns(one_row(view.channels, view.inner), own, own + pitch,
                terms.from(task * view.channels));
  });
  terms.add_up(p);
}

template void rows_forward(const Problem<float>&);
template void rows_forward(const Problem<double>&);
template void rows_backward(const Problem<float>&);
template void rows_backward(const Problem<double>&);

}  // namespace po::norm
