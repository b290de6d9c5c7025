// A slab is a few whole groups of one sample. Each direction sums over a slab and then goes over it
// again, while it is still in the cache. Threads take whole slabs if there are enough, and
// otherwise share each slab's tiles. The shape alone decides the slabs and the tiles, and so the
// bits.
#include "cpu_src/ops/norm/slabs.h"

#include <functional>
#include <numeric>

#include "cpu_src/runtime/processor.h"

namespace po::norm {
namespace {

// A tile by planes has about this many elements, few enough to be summed in T.
constexpr i64 kTileSize = 1 << 14;

// The sizes of the slabs and of their tiles.
struct Plan {
  Plan(const View& view, i64 item_size) : view(view) {
    const i64 group_width = view.group_channels() * view.inner, row = view.channels * view.inner;
    const bool by_columns = view.inner <= (view.outer >= 8 ? 256 : 8);
    slab_groups = even_piece(view.groups,
                             by_columns ? kMostColumns / group_width : kTileSize / view.set_size());
    sample_slabs = ceil_div(view.groups, slab_groups);
    slabs = view.stacks * view.samples * sample_slabs;
    if (by_columns) {
      joined_rows = row > kMostColumns / 4 ? 1 : std::min(rows_to_join(row), view.outer);
      // Few enough to be summed in T, and to leave the threads some tiles.
      const i64 rows = std::clamp<i64>(view.outer / joined_rows * slabs / 16, 32, 256);
      tile_rows = joined_rows * even_piece(ceil_div(view.outer, joined_rows), rows);
      tile_inner = view.inner;
      tile_channels = kMostColumns / view.inner;
    } else {
      tile_inner = std::min(view.inner, round_up(even_piece(view.inner, kTileSize), kCacheLine));
      tile_rows = even_piece(view.outer, kTileSize / tile_inner);
      tile_channels = std::max<i64>(kTileSize / (tile_rows * tile_inner), 1);
    }
    // Where a tile's rows are short and apart, the next row is the one to prefetch.
    const i64 run = by_columns ? slab_groups * group_width : tile_inner,
              usual = kAhead<char> / item_size;
    ahead = view.outer > 1 && run < row && run <= 2 * usual ? row : usual;
    // The next slab starts beside this one, or else in the next sample.
    const i64 size = slab_groups * view.set_size();
    const bool can_wait = slabs > 1 && size * item_size <= cache_bytes() / 3;
    far_ahead = !can_wait ? ahead : sample_slabs > 1 ? slab_groups * group_width : size;
  }

  // Enough short rows for a long one, in whole cache lines if they fit.
  static i64 rows_to_join(i64 row) {
    const i64 least = kMostColumns / 4 / row, aligned = round_up(least, 16 / std::gcd(row, 16));
    return aligned * row <= kMostColumns ? aligned : least;
  }

  View view;
  i64 slab_groups, sample_slabs, slabs;
  // How many elements ahead to prefetch. A pass over a cached x fetches the next slab's instead.
  i64 ahead, far_ahead;
  i64 tile_rows, tile_channels, tile_inner, joined_rows = 0;
};

// Its arrays count channels from its own first.
template <class T>
class Slab {
 public:
  Slab(const Problem<T>& p, const Plan& plan, i64 sample, Range groups)
      : p_(p),
        plan_(plan),
        view_(plan.view),
        groups_(groups.size()),
        members_(view_.group_channels()),
        channels_(groups_ * members_),
        parts_(ceil_div(view_.outer, plan.tile_rows) * ceil_div(view_.inner, plan.tile_inner)),
        first_set_(sample * view_.groups + groups.begin),
        first_weight_(sample / view_.samples * view_.channels + groups.begin * members_),
        offset_((sample * view_.outer * view_.channels + groups.begin * members_) * view_.inner),
        per_value_(1.0 / view_.set_size()),
        sums_(new double[2 * parts_ * channels_]),
        coefficients_(new T[5 * channels_]),
        mean_(coefficients_.get()),
        remainder_(mean_ + channels_),
        inverse_(remainder_ + channels_),
        scale_(inverse_ + channels_),
        shift_(scale_ + channels_) {}

  // One pass about 0 is enough unless a mean is large beside its spread. The squares have then
  // cancelled or overflowed, and a second pass goes about the mean that the first has found.
  void measure() {
    constexpr T kLargestRatio = 8;
    const T *const mean = p_.mean + first_set_, *const variance = p_.variance + first_set_;
    const auto is_accurate = [=](i64 g) {
      return (mean[g] * mean[g] / kLargestRatio <= variance[g]) & (variance[g] < INFINITY);
    };
    std::fill_n(mean_, channels_, T{});
    measure_about(mean_);
    i64 accurate = 0;
    for (i64 g = 0; g < groups_; ++g) accurate += is_accurate(g);
    if (accurate == groups_ || !p_.centered) return;
    to_channels(mean_, [=](i64 g) { return is_accurate(g) ? 0 : mean[g]; });
    measure_about(mean_);
  }

  void apply() {
    set_coefficients();
    const T *const x = p_.x, *const residual = p_.residual;
    const i64 ahead = plan_.ahead, far_ahead = plan_.far_ahead;
    T* const y = p_.y;
    activations::with_vector_formula<T>(p_.activation, [&](auto activation) {
      pass<3>({mean_, scale_, shift_}, [=](i64 at, auto count, const auto& c) {
        prefetch_at(at + far_ahead, x), prefetch_at(at + ahead, y);
        Vec<T> z = (load(x + at, count) - c[0]) * c[1] + c[2];
        if (residual) z += load(residual + at, count), prefetch_at(at + ahead, residual);
        store(y + at, activation.value(z), count);
      });
    });
  }

  // Gives this sample's terms of dweight and dbias.
  void differentiate(Sums terms) {
    const auto [dweight, dbias] = terms;
    set_coefficients();
    const T* const dz = sum_gradient();
    const double *const plain = sums_.get(), *const weighted = plain + channels_;
    for (i64 c = 0; c < channels_; ++c) {
      dbias[c] = plain[c];
      dweight[c] = (weighted[c] - remainder_[c] * plain[c]) * inverse_[c];
    }
    if (p_.dx) write_dx(dz, dweight, dbias);
  }

 private:
  // Sweeps every tile. Any sums end up at the start of `sums_`.
  template <size_t K, class Body>
  void pass(const std::array<const T*, K>& coefficients, const Body& body) {
    using Result = decltype(body(0, Whole{}, std::array<Vec<T>, K>{}));
    for_each_tile([&](const Tile& tile, Sums sums) { sweep<T>(tile, coefficients, sums, body); });
    if constexpr (!std::is_void_v<Result>) add_parts();
  }

  void for_each_tile(const std::function<void(const Tile&, Sums)>& body) {
    const i64 across = ceil_div(channels_, plan_.tile_channels);
    const i64 pieces = ceil_div(view_.inner, plan_.tile_inner),
              pitch = view_.channels * view_.inner;
    const int threads = threads_for(cycles_with(p_.activation) * groups_ * view_.set_size());
    parallel_for(parts_ * across, threads, [&](i64 task, int) {
      const i64 part = task / across;
      const Range rows = piece(part / pieces, plan_.tile_rows, view_.outer);
      const Range inner = piece(part % pieces, plan_.tile_inner, view_.inner);
      const Range channels = piece(task % across, plan_.tile_channels, channels_);
      const i64 offset = offset_ + rows.begin * pitch + channels.begin * view_.inner + inner.begin;
      double* const sums = sums_.get() + 2 * part * channels_;
      body({offset, rows.size(), pitch, channels, inner.size(), view_.inner, plan_.joined_rows},
           {sums, sums + channels_});
    });
  }

  void add_parts() {
    double* const sums = sums_.get();
    for (i64 part = 1, size = 2 * channels_; part < parts_; ++part) {
      for (i64 i = 0; i < size; ++i) sums[i] += sums[part * size + i];
    }
  }

  // In these two, the case of one channel to a group is apart so that the compiler vectorises it.
  template <class OfGroup>
  void to_channels(T* values, const OfGroup& of_group) const {
    if (members_ == 1) {
      for (i64 g = 0, end = groups_; g < end; ++g) values[g] = of_group(g);
    } else {
      for (i64 g = 0; g < groups_; ++g) std::fill_n(values + g * members_, members_, of_group(g));
    }
  }

  // Leaves each group's mean of the channels' sums at the start of `sums`.
  void to_group_means(double* sums) const {
    const double per_value = per_value_;
    if (members_ == 1) {
      for (i64 g = 0, end = groups_; g < end; ++g) sums[g] *= per_value;
    } else {
      for (i64 g = 0; g < groups_; ++g) {
        sums[g] = per_value * std::accumulate(sums + g * members_, sums + (g + 1) * members_, 0.0);
      }
    }
  }

  void measure_about(const T* pivots) {
    pass<1>({pivots}, [x = p_.x, ahead = plan_.ahead](i64 at, auto count, const auto& c) {
      prefetch_at(at + ahead, x);
      Vec<T> d = load(x + at, count) - c[0];
      if constexpr (!std::is_same_v<decltype(count), Whole>) {
        d = lane_numbers<Int<T>>() < count ? d : Vec<T>{};
      }
      return Pair<T>{d, d * d};
    });
    double *const first = sums_.get(), *const second = first + channels_;
    to_group_means(first), to_group_means(second);
    const Problem<T> p = p_;
    for (i64 g = 0, end = groups_, step = members_, set = first_set_; g < end; ++g) {
      p.set_statistics(set + g, pivots[g * step], first[g], second[g]);
    }
  }

  // z = (x - mean) * scale + shift
  void set_coefficients() {
    const Problem<T> p = p_;
    const i64 set = first_set_;
    to_channels(mean_, [=](i64 g) { return p.mean[set + g]; });
    to_channels(remainder_, [=](i64 g) { return p.remainder[set + g]; });
    to_channels(inverse_, [=](i64 g) { return p.inverse_deviation(set + g); });
    for_each_vector<T>(channels_, [&](i64 c, auto count) {
      const Vec<T> scale = load(p.weight + first_weight_ + c, count) * load(inverse_ + c, count);
      store(scale_ + c, scale, count);
      store(shift_ + c,
            load(p.bias + first_weight_ + c, count) - load(remainder_ + c, count) * scale, count);
    });
  }

  // Sums dz and dz * (x - mean), and returns where dz is.
  const T* sum_gradient() {
    const T *const x = p_.x, *const residual = p_.residual, *const dy = p_.dy;
    const i64 ahead = plan_.ahead;
    T* const kept = p_.dresidual ? p_.dresidual : p_.dx;
    activations::with_vector_formula<T>(p_.activation, [&](auto activation) {
      pass<3>({mean_, scale_, shift_}, [=](i64 at, auto count, const auto& c) {
        prefetch_at(at + ahead, x, dy);
        const Vec<T> d = load(x + at, count) - c[0];
        Vec<T> dz = load(dy + at, count);
        if constexpr (!decltype(activation)::kIsNone) {
          Vec<T> z = d * c[1] + c[2];
          if (residual) z += load(residual + at, count), prefetch_at(at + ahead, residual);
          prefetch_at(at + ahead, kept);
          store(kept + at, dz = activation.gradient(z, dz), count);
        }
        return Pair<T>{dz, dz * d};
      });
    });
    return p_.activation.kind == activations::Kind::kNone ? dy : kept;
  }

  // dx = dz * scale - (x - mean) * tilt - level, where the last two terms are the statistics'.
  void write_dx(const T* dz, const double* dweight, const double* dbias) {
    const T *const x = p_.x, *const weight = p_.weight + first_weight_;
    T* const dx = p_.dx;
    const i64 ahead = plan_.ahead;
    if (!p_.own) {
      return pass<1>({scale_}, [=](i64 at, auto count, const auto& c) {
        prefetch_at(at + ahead, dz, dx);
        store(dx + at, load(dz + at, count) * c[0], count);
      });
    }
    double *const plain = sums_.get(), *const weighted = plain + channels_;
    for (i64 c = 0; c < channels_; ++c) {
      plain[c] = weight[c] * dbias[c], weighted[c] = weight[c] * dweight[c];
    }
    to_group_means(plain), to_group_means(weighted);
    T *const tilt = shift_, *const level = remainder_;
    const T *const inverse = inverse_, *const remainder = p_.remainder + first_set_;
    const i64 step = members_;
    const double centered = p_.centered;
    to_channels(tilt, [=](i64 g) { return weighted[g] * inverse[g * step] * inverse[g * step]; });
    to_channels(level, [=](i64 g) {
      return centered * plain[g] * inverse[g * step] - remainder[g] * tilt[g * step];
    });
    pass<4>({mean_, scale_, tilt, level}, [=](i64 at, auto count, const auto& c) {
      prefetch_at(at + ahead, x, dz, dx);
      const Vec<T> through_statistics = (load(x + at, count) - c[0]) * c[2] + c[3];
      store(dx + at, load(dz + at, count) * c[1] - through_statistics, count);
    });
  }

  const Problem<T>& p_;
  const Plan& plan_;
  const View& view_;
  const i64 groups_, members_, channels_;
  const i64 parts_;  // The tiles that share a channel.
  const i64 first_set_, first_weight_, offset_;
  const double per_value_;
  const std::unique_ptr<double[]> sums_;  // (parts, 2, channels)
  const std::unique_ptr<T[]> coefficients_;
  T *const mean_, *const remainder_, *const inverse_, *const scale_, *const shift_;
};

// Calls body(slab, index of its first channel in (stacks, samples, channels)).
template <class T, class Body>
void for_each_slab(const Problem<T>& p, const Body& body) {
  const Plan plan(p.view, sizeof(T));
  const int threads = threads_for(cycles_with(p.activation) * p.view.elements());
  // A loop inside a task is serial, so the threads go either to this loop or to the slabs' own.
  const bool is_balanced = plan.slabs >= 4 * threads || plan.slabs % threads == 0;
  parallel_for(plan.slabs, is_balanced ? threads : 1, [&](i64 task, int) {
    const i64 sample = task / plan.sample_slabs;
    const Range groups = piece(task % plan.sample_slabs, plan.slab_groups, p.view.groups);
    Slab<T> slab(p, plan, sample, groups);
    body(slab, sample * p.view.channels + groups.begin * p.view.group_channels());
  });
}

}  // namespace

template <class T>
void slabs_forward(const Problem<T>& p) {
  for_each_slab(p, [&](Slab<T>& slab, i64) {
    if (p.measures) slab.measure();
    if (p.y) slab.apply();
  });
}

template <class T>
void slabs_backward(const Problem<T>& p) {
  const ParameterTerms terms(p.view, p.view.samples);
  for_each_slab(p, [&](Slab<T>& slab, i64 first) { slab.differentiate(terms.from(first)); });
  terms.add_up(p);
}

template <class T>
void measure_rows(const Problem<T>& p, Range sets) {
  // Each set is seen as one channel of a single sample.
  const Plan plan({1, 1, 1, p.view.sets(), p.view.set_size(), p.view.sets()}, sizeof(T));
  Slab<T>(p, plan, 0, sets).measure();
}

template void slabs_forward(const Problem<float>&);
template void slabs_forward(const Problem<double>&);
template void slabs_backward(const Problem<float>&);
template void slabs_backward(const Problem<double>&);
template void measure_rows(const Problem<float>&, Range);
template void measure_rows(const Problem<double>&, Range);

}  // namespace po::norm
