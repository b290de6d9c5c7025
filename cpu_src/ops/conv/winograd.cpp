// Winograd's algorithm, in one to three dimensions: transform, take one matrix product over the
// channels (or for the weight gradient, the tiles) at each point, and transform back.
//
// Spectra are several times the size of their data, so a task makes or recovers them in the cache.
// Only one kind goes through memory, whichever the plan finds cheaper, and the products fetch it
// ahead of their need.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/remembered.h"
#include "cpu_src/ops/conv/winograd/data_spectra.h"
#include "cpu_src/ops/conv/winograd/weight_spectra.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/shares.h"
#include "cpu_src/simd/tile_product.h"

namespace po::conv {
namespace {

using namespace winograd_parts;

template <class T>
Plan plan_for(const Problem& problem, Direction direction) {
  return remembered(problem, direction, [&] { return Plan(problem, direction, sizeof(T)); });
}

// Spectra of one size, by (block or source slab, group, slab).
template <class T>
class Store {
 public:
  Store(const Plan& plan, i64 rows, const Slabs& slabs, i64 count)
      : step(plan.point_step(rows, slabs.width)),
        size_(plan.points * step),
        slabs_(slabs.count),
        data_(checked_product(count * slabs.count, size_)) {}

  T* at(i64 index, i64 slab) const { return data_.get() + (index * slabs_ + slab) * size_; }

  const i64 step;  // Between points.

 private:
  const i64 size_, slabs_;
  const Buffer<T> data_;
};

// Fills a store with the spectra of some blocks.
template <class T>
void make_all(const Plan& plan, Kind kind, const T* array, Range blocks, const Store<T>& store,
              int threads) {
  const i64 slabs = (kind == Kind::kInterpolate ? plan.sources : plan.targets).count;
  const i64 tasks = blocks.size() * plan.groups * slabs, size = plan.points * store.step;
  // A transform's scattered stores would each wait for its line to come from memory.
  const bool large = tasks * size * i64{sizeof(T)} > 4 * cache_bytes();
  PerThread<DataSpectra<T>> makers(threads);
  PerThread<Buffer<T>> buffers(threads);
  parallel_for(tasks, threads, [&](i64 task, int thread) {
    DataSpectra<T>& maker = makers.get(thread, plan, kind);
    const i64 index = task / slabs;
    maker.aim(blocks.begin + index / plan.groups);
    T* const kept = store.at(index, task % slabs);
    T* const spectrum = large ? buffers.get(thread, size).get() : kept;
    maker.make(spectrum, array, index % plan.groups, task % slabs);
    if (large) copy_past_cache(kept, spectrum, size);
  });
}

// The weights' spectra by group, target slab and source slab: the order in which they are read.
template <class T>
Prepared<T> all_filters(const Problem& problem, Direction direction, const Plan& plan, const T* w) {
  const Slabs &sources = plan.sources, &targets = plan.targets;
  const i64 pairs = plan.groups * targets.count * sources.count;
  const i64 size = plan.spectrum_size(sources.width, targets.width);
  const int threads = threads_for(plan.cycles);
  const Recipe recipe = recipe_of<T>(problem, direction, Method::kWinograd, {targets.width});
  return {w, recipe, checked_product(pairs, size), [&](T* spectra) {
            PerThread<WeightSpectra<T>> makers(threads);
            parallel_for(pairs, threads, [&](i64 pair, int thread) {
              const i64 slab = pair / sources.count;
              makers.get(thread, plan)
                  .make(spectra + pair * size, w, slab / targets.count, pair % sources.count,
                        slab % targets.count);
            });
          }};
}

template <class T>
Ahead ahead(const T* data, i64 count) {
  return {data, count * i64{sizeof(T)}};
}

template <class T>
struct Workspace {
  // The three counts are of spectra.
  Workspace(const Plan& plan, Kind target_kind, i64 source_count, i64 weight_count)
      : source(plan, Kind::kInterpolate),
        target(plan, target_kind),
        weights(plan),
        sources(source_count * plan.spectrum_size(plan.block_rows(), plan.sources.width)),
        targets(plan.spectrum_size(plan.block_rows(), plan.targets.width)),
        filters(weight_count * plan.spectrum_size(plan.sources.width, plan.targets.width)) {}

  DataSpectra<T> source, target;
  WeightSpectra<T> weights;
  Buffer<T> sources, targets, filters;
};

template <class T, Direction direction>
void correlate(const Problem& problem, const T* source, const T* w, const T* bias, T* target) {
  Plan plan = plan_for<T>(problem, direction);
  plan.spread();
  const Slabs &sources = plan.sources, &targets = plan.targets;
  const int threads = threads_for(plan.cycles);
  const bool shared = plan.shared;
  const Store<T> data(plan, plan.block_rows(), sources, shared ? plan.chunk * plan.groups : 0);
  const bool makes_filters = shared && !plan.constant_weights;
  const Prepared<T> filters =
      makes_filters ? Prepared<T>() : all_filters(problem, direction, plan, w);
  const i64 filter_step = plan.point_step(sources.width, targets.width);
  const i64 target_step = plan.point_step(plan.block_rows(), targets.width);
  PerThread<Workspace<T>> workspaces(threads);
  const auto workspace = [&](int thread) -> Workspace<T>& {
    return workspaces.get(thread, plan, Kind::kRecover, shared ? 0 : sources.count,
                          i64{makes_filters});
  };

  // One slab of a block's targets, from the spectra of all its sources.
  const auto compute = [&](Workspace<T>& own, const T* spectrum, i64 block, i64 group, i64 slab) {
    const i64 rows = own.target.aim(block);
    for (i64 s = 0; s < sources.count; ++s) {
      const i64 pair = (group * targets.count + slab) * sources.count + s;
      const T* filter =
          makes_filters ? own.filters.get() : filters.get() + pair * plan.points * filter_step;
      if (makes_filters) own.weights.make(own.filters.get(), w, group, s, slab);
      for (i64 p = 0; p < plan.points; ++p, spectrum += data.step, filter += filter_step) {
        multiply<T>(
            {spectrum,
             sources.width,
             1,
             filter,
             targets.width,
             own.targets.get() + p * target_step,
             targets.width,
             rows,
             sources[s].size(),
             ceil_div(targets[slab].size(), kLanes<T>),
             s > 0,
             {ahead(spectrum + data.step, data.step), ahead(filter + filter_step, filter_step)}});
      }
    }
    own.target.recover(own.targets.get(), target, bias, group, slab);
  };

  if (!shared) {
    return parallel_for(plan.groups * plan.blocks, threads, [&](i64 task, int thread) {
      Workspace<T>& own = workspace(thread);
      const i64 group = task / plan.blocks, block = task % plan.blocks;
      own.source.aim(block);
      for (i64 s = 0; s < sources.count; ++s) {
        own.source.make(own.sources.get() + s * plan.points * data.step, source, group, s);
      }
      for (i64 t = 0; t < targets.count; ++t) compute(own, own.sources.get(), block, group, t);
    });
  }
  for (i64 c = 0; c * plan.chunk < plan.blocks; ++c) {
    const Range blocks = piece(c, plan.chunk, plan.blocks);
    make_all(plan, Kind::kInterpolate, source, blocks, data, threads);
    parallel_for(blocks.size() * plan.groups * targets.count, threads, [&](i64 task, int thread) {
      Workspace<T>& own = workspace(thread);
      const i64 index = task / targets.count;
      compute(own, data.at(index, 0), blocks.begin + index / plan.groups, index % plan.groups,
              task % targets.count);
    });
  }
}

// A task sums the spectrum of a pair of slabs over its share of the blocks.
template <class T>
void backward_weight(const Problem& problem, const T* x, const T* dy, T* dw) {
  Plan plan = plan_for<T>(problem, Direction::kWeight);
  plan.spread();
  const Slabs &sources = plan.sources, &targets = plan.targets;
  const int threads = threads_for(plan.cycles);
  const bool shared = plan.shared;
  const i64 kept = shared ? plan.chunk * plan.groups : 0, pairs = sources.count * targets.count;
  const Store<T> xs(plan, plan.block_rows(), sources, kept),
      dys(plan, plan.block_rows(), targets, kept);
  const i64 filter_step = plan.point_step(sources.width, targets.width);
  const Partials<T> partials(dw, plan.groups * sources.channels * targets.channels * plan.taps(),
                             plan.shares);
  PerThread<Workspace<T>> workspaces(threads);

  for (i64 c = 0; c * plan.chunk < plan.blocks; ++c) {
    const Range blocks = piece(c, plan.chunk, plan.blocks);
    if (shared) make_all(plan, Kind::kInterpolate, x, blocks, xs, threads);
    if (shared) make_all(plan, Kind::kEvaluate, dy, blocks, dys, threads);
    const i64 shares = std::min(plan.shares, blocks.size());
    parallel_for(shares * plan.groups * pairs, threads, [&](i64 task, int thread) {
      Workspace<T>& own = workspaces.get(thread, plan, Kind::kEvaluate, i64{!shared}, 1);
      const i64 share = task / pairs / plan.groups, group = task / pairs % plan.groups;
      const i64 s = task % sources.count, t = task % pairs / sources.count;
      const Range some = share_of(share, shares, blocks.size());
      for (i64 b = some.begin; b < some.end; ++b) {
        T* a = shared ? xs.at(b * plan.groups + group, s) : own.sources.get();
        T* z = shared ? dys.at(b * plan.groups + group, t) : own.targets.get();
        const i64 rows = shared ? own.target.rows(blocks.begin + b) : own.target.aim(b);
        if (!shared) {
          own.source.aim(b);
          own.source.make(a, x, group, s);
          own.target.make(z, dy, group, t);
        }
        for (i64 p = 0; p < plan.points; ++p, a += xs.step, z += dys.step) {
          multiply<T>({a,
                       1,
                       sources.width,
                       z,
                       targets.width,
                       own.filters.get() + p * filter_step,
                       targets.width,
                       sources[s].size(),
                       rows,
                       ceil_div(targets[t].size(), kLanes<T>),
                       b > some.begin,
                       {ahead(a + xs.step, xs.step), ahead(z + dys.step, dys.step)}});
        }
      }
      own.weights.recover(own.filters.get(), partials[share], c > 0, group, s, t);
    });
  }
  partials.sum();
}

}  // namespace

template <class T>
Algorithm<T> winograd() {
  return {[](const Problem& problem, Direction direction) {
            return plan_for<T>(problem, direction).cycles;
          },
          correlate<T, Direction::kForward>, correlate<T, Direction::kInput>, backward_weight<T>};
}

template Algorithm<float> winograd();
template Algorithm<double> winograd();

}  // namespace po::conv
