// Convolution as an implicit matrix product.
//
// A task copies one tile of the source, with its padding, into [channel][n][z][y][x][cell]
// order, and the microkernel reads it through the plan's tables. The target is built a panel
// of channels at a time in [position][channel][cell] order, then copied out. Weights are
// packed as [source channel][tap][target channel][cell]. So workspace is a few tiles per
// thread plus the packed weights, whatever the size of the data.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/implicit_gemm/plan.h"
#include "cpu_src/ops/conv/remembered.h"
#include "cpu_src/runtime/shares.h"

namespace po::conv {
namespace {

// The rows of B that one call of the microkernel reuses from L1.
constexpr i64 kStepBytes = 24 << 10;
// Of adding a share's result to the others.
constexpr double kCyclesPerPartialValue = 2;

// A group, or a vector's worth of them.
Range groups_of(const Plan& plan, i64 block) {
  return piece(block, plan.lanes.across == Across::kGroups ? plan.width : 1, plan.groups);
}

i64 lanes_in_use(const Plan& plan, const Tile& tile, Range groups) {
  return plan.lanes.across == Across::kGroups ? groups.size() : tile.lanes;
}

Range channels_of(const Plan& plan, i64 panel) {
  return piece(panel, plan.panels.channels, plan.target_channels);
}

i64 positions_of(const Tile& tile) {
  i64 positions = 1;
  for (const Range& range : tile.target) positions *= range.size();
  return positions;
}

int vectors_of(const Plan& plan, Range channels) {
  return ceil_div(channels.size() * plan.lanes.cell, plan.width);
}

template <bool kToPanel, class Panel, class Array>
void transfer_target(const Plan& plan, Panel* panel, Array* array, const Tile& tile, Range groups,
                     Range channels) {
  const DataLayout& layout = plan.target;
  Extent size;
  array += groups.begin * layout.group + channels.begin * layout.channel;
  for (int d = 0; d < 4; ++d) {
    size[d] = tile.target[d].size();
    array += tile.target[d].begin * layout.strides[d];
  }
  const Extent strides = dense_strides(size, plan.panels.row);
  const i64 lanes = lanes_in_use(plan, tile, groups);
  if constexpr (kToPanel) {
    if (lanes < plan.lanes.cell || channels.size() * plan.lanes.cell % plan.width) {
      std::fill_n(panel, size[0] * strides[0], 0);
    }
  }
  transfer<kToPanel>(panel, array,
                     {{size[0], strides[0], layout.strides[0]},
                      {size[1], strides[1], layout.strides[1]},
                      {size[2], strides[2], layout.strides[2]},
                      {size[3], strides[3], layout.strides[3]},
                      {channels.size(), plan.lanes.cell, layout.channel},
                      {lanes, 1, plan.lanes.target_stride}});
}

template <bool kToPanel, class Panel, class Array>
void transfer_weights(const Plan& plan, const WeightLayout& layout, Panel* panel, Array* w,
                      Range groups, Range sources, Range targets) {
  w += groups.begin * layout.group + sources.begin * layout.source + targets.begin * layout.target;
  transfer<kToPanel>(panel, w,
                     {{sources.size(), plan.taps * plan.panels.weight_row, layout.source},
                      {plan.taps, plan.panels.weight_row, layout.tap},
                      {targets.size(), plan.panels.weight_cell, layout.target},
                      {groups.size(), 1, layout.group}});
}

// One thread's staged source, and the tables of positions that go with it.
template <class T>
class Stage {
 public:
  explicit Stage(const Plan& plan)
      : plan_(plan),
        data_(checked_product(plan.panels.block_channels, plan.tiles.staged_channel)),
        positions_(plan.jobs.size()) {}

  const T* data() const { return data_.get(); }
  const std::vector<Offsets>& positions(size_t job) const { return positions_[job]; }

  void load(const T* source, const Tile& tile, Range groups, Range channels) {
    if (!loaded_ || !plan_.same_positions(tile, last_)) {
      for (size_t j = 0; j < positions_.size(); ++j) {
        plan_.list_positions(plan_.jobs[j], tile, positions_[j]);
      }
    }
    const DataLayout& layout = plan_.source;
    const i64 lanes = lanes_in_use(plan_, tile, groups);
    Staged staged[4] = {{tile.target[0].begin, tile.target[0].size()}};
    i64 pitch[4] = {1};
    std::array<Range, 4> real;
    bool has_zeros = lanes < plan_.lanes.cell || plan_.lanes.across == Across::kBands;
    for (int d = 0; d < 4; ++d) {
      if (d > 0)
        staged[d] = plan_.staged(d - 1, tile.target[d]), pitch[d] = plan_.steps[d - 1].pitch;
      real[d] =
          steps_within(staged[d].first, pitch[d], {0, layout.size[d]}) & Range{0, staged[d].count};
      has_zeros |= real[d].size() < staged[d].count;
    }
    // The last tile's zeros are still there if it was copied to the same places.
    const bool same = zeroed_ && real == last_real_ && lanes == last_lanes_;
    if (has_zeros && !same)
      std::fill_n(data_.get(), plan_.panels.block_channels * plan_.tiles.staged_channel, 0);
    zeroed_ = (has_zeros || same) && plan_.lanes.across != Across::kBands;
    loaded_ = true, last_ = tile, last_real_ = real, last_lanes_ = lanes;

    const auto copy = [&](Range some_lanes) {
      const Extent& to = plan_.tiles.staged_strides;
      i64 to_offset = some_lanes.begin, from_offset = some_lanes.begin * plan_.lanes.source_stride;
      CopyAxis axes[6];
      for (int d = 0; d < 4; ++d) {
        if (real[d].size() == 0) return;
        to_offset += real[d].begin * to[d];
        from_offset += (staged[d].first + real[d].begin * pitch[d]) * layout.strides[d];
        axes[d + (d > 0)] = {real[d].size(), to[d],
                             std::min(pitch[d], layout.size[d]) * layout.strides[d]};
      }
      axes[1] = {channels.size(), plan_.tiles.staged_channel, layout.channel};
      axes[5] = {some_lanes.size(), 1, plan_.lanes.source_stride};
      from_offset += groups.begin * layout.group + channels.begin * layout.channel;
      copy_strided(data_.get() + to_offset, source + from_offset, axes, 6);
    };
    if (plan_.lanes.across != Across::kBands) return copy({0, lanes});

    // Bands meet the padding in different places: copy each stretch with the lanes it has.
    const int d = plan_.lanes.bands.axis;
    const i64 shift = plan_.lanes.source_stride / layout.strides[d];
    const auto real_lanes = [&](i64 i) {
      return steps_within(staged[d].first + i * pitch[d], shift, {0, layout.size[d]}) &
             Range{0, lanes};
    };
    for (i64 begin = 0; begin < staged[d].count; begin = real[d].end) {
      const Range some = real_lanes(begin);
      // The set changes when its last lane leaves the data or the one before it enters.
      i64 end = staged[d].count;
      for (const i64 edge : {layout.size[d] - (some.end - 1) * shift, -(some.begin - 1) * shift}) {
        const i64 at = ceil_div(edge - staged[d].first, pitch[d]);
        if (at > begin) end = std::min(end, at);
      }
      real[d] = {begin, end};
      if (some.size() > 0) copy(some);
    }
  }

 private:
  const Plan& plan_;
  Buffer<T> data_;
  std::vector<std::vector<Offsets>> positions_;
  bool loaded_ = false, zeroed_ = false;
  Tile last_{};
  std::array<Range, 4> last_real_{};
  i64 last_lanes_ = 0;
};

template <class T>
struct Workspace {
  Workspace(const Plan& plan, i64 target_size, i64 weight_size)
      : stage(plan), target(target_size), weights(weight_size) {}
  Stage<T> stage;
  Buffer<T> target, weights;
  i64 staged_unit = -1;  // A thread's next task often has the same tile.
};

i64 target_panel_size(const Plan& plan) {
  return checked_product(plan.tiles.size[0], dense_strides(plan.tiles.size, plan.panels.row)[0]);
}

i64 weight_panel_size(const Plan& plan) {
  return checked_product(plan.panels.block_channels * plan.taps, plan.panels.weight_row);
}

// Runs a product in stretches of steps whose rows of B fit in L1.
template <class T>
void multiply_in_stretches(Vectors kind, Product<T> product, i64 row) {
  if (product.step_count == 0) return;
  const i64 total = product.step_count, stretch = even_piece(total, kStepBytes / sizeof(T) / row);
  for (i64 done = 0; done < total; done += stretch) {
    product.step_count = std::min(stretch, total - done);
    product.ahead = {};
    if (done + stretch < total) {
      const i64 now = product.steps->other, next = product.steps[stretch].other;
      product.ahead = {product.b + next, (next - now) * i64{sizeof(T)}};
    }
    multiply(kind, product);
    product.steps += product.step_count;
    product.start = nullptr;
  }
}

template <class T>
void compute_panel(const Plan& plan, const Stage<T>& stage, const Tile& tile, const T* weights,
                   const T* bias, Range groups, Range channels, T* panel) {
  alignas(kCacheLine) T start[kTileVectors * kLanes<T>] = {};
  if (bias) {
    const bool by_group = plan.lanes.across == Across::kGroups;
    copy_strided(
        start, bias + groups.begin * plan.target_channels + channels.begin,
        {{channels.size(), plan.lanes.cell, 1},
         {by_group ? groups.size() : plan.lanes.cell, 1, by_group ? plan.target_channels : 0}});
  }
  if (!plan.one_job_each) {
    copy_strided(panel, start, {{positions_of(tile), plan.panels.row, 0}, {plan.panels.row, 1, 1}});
  }
  const Vectors kind = plan.lanes.across == Across::kChannels ? Vectors::kB
                       : plan.lanes.across == Across::kGroups ? Vectors::kBoth
                                                              : Vectors::kA;
  for (size_t j = 0; j < plan.jobs.size(); ++j) {
    const std::vector<Offsets>&positions = stage.positions(j), &taps = plan.jobs[j].taps;
    multiply_in_stretches<T>(kind,
                             {stage.data(), weights, panel, plan.one_job_each ? start : nullptr,
                              positions.data(), taps.data(), static_cast<i64>(positions.size()),
                              static_cast<i64>(taps.size()), vectors_of(plan, channels)},
                             plan.panels.row);
  }
}

template <class T, Direction direction>
void correlate(const Problem& problem, const T* source, const T* w, const T* bias, T* target) {
  const Plan plan(problem, direction, sizeof(T));
  const WeightLayout layout(problem, plan.transposed);
  const i64 panel_size = weight_panel_size(plan), tiles = plan.tiles.count();
  const Range sources{0, plan.source_channels};
  const auto pack = [&](T* panel, Range groups, Range channels) {
    if (groups.size() < plan.panels.weight_cell || channels.size() * plan.lanes.cell % plan.width) {
      std::fill_n(panel, panel_size, 0);
    }
    transfer_weights<true>(plan, layout, panel, w, groups, sources, channels);
  };

  // A panel that only one tile reads is packed when it is needed, and stays in cache.
  const bool shared = tiles > 1 || problem.constant_weights;
  const i64 all_panels = shared ? plan.lanes.group_blocks * plan.panels.count : 0;
  const auto pack_all = [&](T* panels) {
    const int packers = std::min(plan.threads, threads_for(0.5 * all_panels * panel_size));
    parallel_for(all_panels, packers, [&](i64 i, int) {
      pack(panels + i * panel_size, groups_of(plan, i / plan.panels.count),
           channels_of(plan, i % plan.panels.count));
    });
  };
  const Prepared<T> packed(w, recipe_of<T>(problem, direction, Method::kImplicitGemm),
                           checked_product(all_panels, panel_size), pack_all);

  const i64 parts = ceil_div(plan.panels.count, plan.task_panels);
  PerThread<Workspace<T>> workspaces(plan.threads);
  parallel_for(plan.lanes.group_blocks * tiles * parts, plan.threads, [&](i64 task, int thread) {
    auto& own = workspaces.get(thread, plan, target_panel_size(plan), shared ? 0 : panel_size);
    // Channels last, the groups of a tile share cache lines; otherwise its neighbours do.
    const i64 unit = task / parts;
    const i64 block = problem.channels_last ? unit % plan.lanes.group_blocks : unit / tiles;
    const Tile tile =
        plan.tile(problem.channels_last ? unit / plan.lanes.group_blocks : unit % tiles);
    const Range groups = groups_of(plan, block);
    if (std::exchange(own.staged_unit, unit) != unit) own.stage.load(source, tile, groups, sources);
    const Range panels = piece(task % parts, plan.task_panels, plan.panels.count);
    for (i64 p = panels.begin; p < panels.end; ++p) {
      const Range channels = channels_of(plan, p);
      const T* weights =
          shared ? packed.get() + (block * plan.panels.count + p) * panel_size : own.weights.get();
      if (!shared) pack(own.weights.get(), groups, channels);
      compute_panel(plan, own.stage, tile, weights, bias, groups, channels, own.target.get());
      if (direction == Direction::kForward && problem.activation != Activation::kNone) {
        T *const first = own.target.get(), *const end =
                                               first + positions_of(tile) * plan.panels.row;
        for (T* v = first; v < end; v += kLanes<T>)
          store(v, activate<T>(load(v), problem.activation));
      }
      transfer_target<false>(plan, own.target.get(), target, tile, groups, channels);
    }
  });
}

// Adds one tile's part to a panel of the weight gradient.
template <class T>
void add_gradient(const Plan& plan, const Stage<T>& stage, const T* dy, Range sources,
                  Range targets, T* panel) {
  const Vectors kind = plan.lanes.across == Across::kChannels ? Vectors::kB : Vectors::kBoth;
  for (size_t j = 0; j < plan.jobs.size(); ++j) {
    const Job& job = plan.jobs[j];
    const std::vector<Offsets>& positions = stage.positions(j);
    multiply_in_stretches<T>(kind,
                             {stage.data(), dy, panel, nullptr, job.taps.data(), positions.data(),
                              sources.size() * job.taps_per_channel,
                              static_cast<i64>(positions.size()), vectors_of(plan, targets)},
                             plan.panels.row);
  }
}

// Tasks divide the weights into blocks and, where those are too few, the tiles into shares.
template <class T>
void backward_weight(const Problem& problem, const T* x, const T* dy, T* dw) {
  const Plan plan(problem, Direction::kWeight, sizeof(T));
  const WeightLayout layout(problem, plan.transposed);
  const i64 size = plan.groups * plan.target_channels * plan.source_channels * plan.taps;
  const i64 across = ceil_div(plan.panels.count, plan.task_panels);
  const i64 down = ceil_div(plan.source_channels, plan.panels.block_channels);
  const i64 blocks = plan.lanes.group_blocks * down * across, tiles = plan.tiles.count();
  const i64 shares = count_shares(tiles, blocks, plan.lanes.cycles, kCyclesPerPartialValue * size);
  const Partials<T> partials(dw, size, shares);
  const i64 panel_size = weight_panel_size(plan);

  PerThread<Workspace<T>> workspaces(plan.threads);
  parallel_for(shares * blocks, plan.threads, [&](i64 task, int thread) {
    auto& own =
        workspaces.get(thread, plan, target_panel_size(plan), plan.task_panels * panel_size);
    const i64 share = task / blocks, block = task % blocks;
    const Range groups = groups_of(plan, block / across / down);
    const Range sources =
        piece(block / across % down, plan.panels.block_channels, plan.source_channels);
    const Range panels = piece(block % across, plan.task_panels, plan.panels.count);
    const auto sums = [&](i64 p) { return own.weights.get() + (p - panels.begin) * panel_size; };
    std::fill_n(own.weights.get(), panels.size() * panel_size, 0);
    const Range some = share_of(share, shares, tiles);
    for (i64 t = some.begin; t < some.end; ++t) {
      const Tile tile = plan.tile(t);
      own.stage.load(x, tile, groups, sources);
      for (i64 p = panels.begin; p < panels.end; ++p) {
        transfer_target<true>(plan, own.target.get(), dy, tile, groups, channels_of(plan, p));
        add_gradient(plan, own.stage, own.target.get(), sources, channels_of(plan, p), sums(p));
      }
    }
    for (i64 p = panels.begin; p < panels.end; ++p) {
      if (plan.lanes.across == Across::kSamples || plan.lanes.across == Across::kBands) {
        for (T* v = sums(p); v < sums(p) + panel_size; v += kLanes<T>) *v = sum_lanes<T>(load(v));
      }
      transfer_weights<false>(plan, layout, sums(p), partials[share], groups, sources,
                              channels_of(plan, p));
    }
  });
  partials.sum();
}

}  // namespace

template <class T>
Algorithm<T> implicit_gemm() {
  return {[](const Problem& problem, Direction direction) {
            return choose_lanes(Geometry(problem, direction, sizeof(T))).cycles;
          },
          correlate<T, Direction::kForward>, correlate<T, Direction::kInput>, backward_weight<T>};
}

template Algorithm<float> implicit_gemm();
template Algorithm<double> implicit_gemm();

}  // namespace po::conv
