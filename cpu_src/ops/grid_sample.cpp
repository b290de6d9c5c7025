// Sampling an image at the points of a grid, and the two gradients of that.
//
// A task takes a group of one sample's channels through a part of its points, a block at a time:
// grid_sample/taps.h places the block, and grid_sample/blocks.h applies it. For the image's
// gradient a task has all the points, so it owns its pixels and adds to them in a fixed order.
#include "cpu_src/operation.h"
#include "cpu_src/ops/grid_sample/blocks.h"

namespace po::grid {
namespace {

// This fixes the order of the grid gradient's sums, so it ignores the thread count.
constexpr i64 kEnoughTasks = 8;
// With fewer channels than this, vectors across them do not pay for a transposition.
template <class T>
constexpr i64 kManyChannels = std::max(6, kLanes<T> * 3 / 4);
// A group of an image's channels should stay in L2.
constexpr i64 kGroupBytes = 256 << 10;

template <class T>
struct Plan {
  Plan(const Problem<T>& problem, Pass pass) {
    const i64 channels = problem.channels, pixels = problem.pixels;
    const i64 points = std::max<i64>(problem.points, 1);
    const i64 reads = points << int(problem.method) * problem.rank;
    const bool spreads = pass == Pass::kImageGrad, planar = !problem.channels_last;
    transposes = planar && channels >= kManyChannels<T> && reads >= pixels;
    across_channels =
        planar ? transposes : channels > kFewChannels || pixels * channels > kMostPositions;
    separates = !planar && !across_channels && channels > 1;
    threads = threads_for(problem.batch *
                          (reads * (1 + channels / 2.0) + spreads * pixels / 4.0 * channels));

    // Each further task of the image's gradient places all the points again, so it has as few as
    // will fill the threads. No sum crosses its channels, so that changes no result.
    const i64 wanted = ceil_div(spreads ? threads : kEnoughTasks, problem.batch);
    // Tasks that write the same pixels must not share a cache line.
    const i64 unit = planar && !transposes ? 1 : kCacheLine / sizeof(T);
    const i64 units = ceil_div(channels, unit);
    i64 most = spreads || transposes ? ceil_div(units, wanted) : units;
    if (planar && channels >= kManyChannels<T>) {
      most = std::min<i64>(most, kGroupBytes / sizeof(T) / unit / std::min(pixels, 4 * reads));
    }
    group = even_piece(units, most) * unit, groups = ceil_div(channels, group);

    // Each part transposes the image again, so it should read several times that much.
    const i64 most_parts = spreads ? 1 : transposes ? reads / (4 * pixels) : wanted;
    const i64 count = std::max<i64>(std::min(ceil_div(wanted, groups), most_parts), 1);
    part = round_up(ceil_div(points, count), kBlock), parts = ceil_div(points, part);
    prefetches = problem.batch > 1 && groups == 1 && 2 * reads >= pixels &&
                 pixels * channels * i64{sizeof(T)} <= 2 * kGroupBytes;
  }

  bool copies_blocks() const { return transposes || separates; }

  bool across_channels;  // Whether a vector's lanes are channels, and not points.
  bool transposes;       // Whether a task copies the image and its blocks to channels last.
  bool separates;        // Whether it copies its blocks to channels first.
  bool prefetches;       // Whether it fetches the next sample's image meanwhile.
  int threads;
  i64 group, groups, part, parts;
};

// One thread's work. Each method takes a sample and ranges of its channels and points.
template <class T>
class Worker {
 public:
  Worker(const Problem<T>& problem, const Plan<T>& plan, const T* grid, Pass pass)
      : problem_(problem),
        plan_(plan),
        grid_(grid),
        taps_(problem, plan.separates ? problem.channels : 1, pass == Pass::kGridGrad),
        image_(plan.transposes ? plan.group * problem.pixels : 0),
        block_(plan.copies_blocks() ? plan.group * kBlock : 0) {}

  void sample(i64 n, Range channels, Range points, const T* x, T* y) {
    const i64 width = channels.size();
    const View<const T> image = read_image(x, n, channels);
    for_each_block(n, points, [&](i64 p) {
      const View<T> result = view(y, n, channels, problem_.points, p);
      const View<T> block = plan_.copies_blocks() ? block_copy<T>() : result;
      plan_.across_channels
          ? sample_across_channels(taps_, image, block, width)
          : sample_across_points(taps_, image, block, width, lookahead(image.data, p, kLanes<T>));
      if (plan_.separates) join(result.data, block.data, width, taps_.count());
      if (plan_.transposes) {
        transpose(result.data, result.channel, block.data, block.position, taps_.count(), width);
      }
    });
  }

  void spread(i64 n, Range channels, Range points, const T* dy, T* dx) {
    const i64 width = channels.size();
    const View<T> result = view(dx, n, channels, problem_.pixels, 0);
    const View<T> image = plan_.transposes ? View<T>{image_.get(), plan_.group, 1} : result;
    clear(image, width);
    for_each_block(n, points, [&](i64 p) {
      const View<const T> upstream = read_block(dy, n, channels, p);
      if (plan_.across_channels) return spread_across_channels(taps_, image, upstream, width);
      taps_.are_paired() ? spread_across_points<2>(taps_, image, upstream, width, problem_.pixels,
                                                   lookahead(image.data, p, 2 * kTurns))
                         : spread_across_points<1>(taps_, image, upstream, width, problem_.pixels,
                                                   lookahead(image.data, p, kTurns));
    });
    if (plan_.transposes) {
      transpose(result.data, result.channel, image.data, image.position, problem_.pixels, width);
    }
  }

  // Writes these channels' share of the grid's gradient.
  void slopes(i64 n, Range channels, Range points, const T* x, const T* dy, T* share) {
    constexpr decltype(&slopes_across_points<1, T>) kForms[][kMostRank] = {
        {slopes_across_points<1>, slopes_across_points<2>, slopes_across_points<3>},
        {slopes_across_channels<1>, slopes_across_channels<2>, slopes_across_channels<3>}};
    const int rank = problem_.rank;
    const View<const T> image = read_image(x, n, channels);
    for_each_block(n, points, [&](i64 p) {
      alignas(kCacheLine) T by_axis[kMostRank * kBlock];
      kForms[plan_.across_channels][rank - 1](taps_, image, read_block(dy, n, channels, p),
                                              channels.size(), by_axis,
                                              lookahead(image.data, p, kLanes<T>));
      join(share + (n * problem_.points + p) * rank, by_axis, rank, taps_.count());
    });
  }

 private:
  // Calls body(the block's first point) with its taps placed.
  template <class Body>
  void for_each_block(i64 n, Range points, const Body& body) {
    for (i64 p = points.begin; p < points.end; p += kBlock) {
      taps_.place(grid_ + (n * problem_.points + p) * problem_.rank,
                  std::min<i64>(kBlock, points.end - p));
      body(p);
    }
  }

  // For the block at point p, which advances once for each `each` taps of a channel.
  Lookahead lookahead(const T* image, i64 p, int each) const {
    const double bytes = plan_.prefetches * sizeof(T) * problem_.pixels;
    const double sample = bytes * problem_.channels;
    return {reinterpret_cast<std::uintptr_t>(image) +
                std::uintptr_t(sample + sample * p / problem_.points),
            std::uintptr_t(bytes * each / (problem_.points * taps_.corners()))};
  }

  // Of an array with `size` positions in each sample, from position `first` on.
  template <class U>
  View<U> view(U* array, i64 n, Range channels, i64 size, i64 first) const {
    const i64 position = problem_.channels_last ? problem_.channels : 1;
    const i64 channel = problem_.channels_last ? 1 : size;
    return {array + n * problem_.channels * size + channels.begin * channel + first * position,
            position, channel};
  }

  template <class U>
  View<U> block_copy() const {
    return plan_.transposes ? View<U>{block_.get(), plan_.group, 1}
                            : View<U>{block_.get(), 1, kBlock};
  }

  View<const T> read_image(const T* x, i64 n, Range channels) const {
    const View<const T> from = view(x, n, channels, problem_.pixels, 0);
    if (!plan_.transposes) return from;
    transpose(image_.get(), plan_.group, from.data, from.channel, channels.size(), problem_.pixels);
    return {image_.get(), plan_.group, 1};
  }

  View<const T> read_block(const T* dy, i64 n, Range channels, i64 first) const {
    const View<const T> from = view(dy, n, channels, problem_.points, first);
    if (plan_.separates) separate(block_.get(), from.data, channels.size(), taps_.count());
    if (plan_.transposes) {
      transpose(block_.get(), plan_.group, from.data, from.channel, channels.size(), taps_.count());
    }
    return plan_.copies_blocks() ? block_copy<const T>() : from;
  }

  void clear(View<T> image, i64 width) const {
    if (plan_.transposes || image.position <= width) {
      std::fill_n(image.data, std::max(width, image.position) * problem_.pixels, 0);
      return;
    }
    for (i64 i = 0; i < problem_.pixels; ++i) {
      for_each_vector<T>(width, [&](i64 c, auto count) {
        store(image.data + i * image.position + c, Vec<T>{}, count);
      });
    }
  }

  const Problem<T>& problem_;
  const Plan<T>& plan_;
  const T* const grid_;
  Taps<T> taps_;
  const Buffer<T> image_, block_;
};

// Calls body(worker, sample, channels, points, the group's number) for each task.
template <class T, class Body>
void for_each_task(const po_call& call, const Problem<T>& problem, const Plan<T>& plan, Pass pass,
                   const Body& body) {
  const Contiguous<T> grid(call, 1);
  PerThread<Worker<T>> workers(plan.threads);
  parallel_for(problem.batch * plan.groups * plan.parts, plan.threads, [&](i64 task, int thread) {
    const i64 part = task % plan.parts, group = task / plan.parts % plan.groups;
    body(workers.get(thread, problem, plan, grid.get(), pass), task / plan.parts / plan.groups,
         piece(group, plan.group, problem.channels), piece(part, plan.part, problem.points), group);
  });
}

// The sampling, or its adjoint.
template <Pass pass>
void run_linear(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> problem(call, pass);
    const Contiguous<T> data(call, 0);
    T* const result = output_data<T>(call, 0);
    for_each_task(call, problem, Plan<T>(problem, pass), pass,
                  [&](Worker<T>& worker, i64 n, Range channels, Range points, i64) {
                    pass == Pass::kSample ? worker.sample(n, channels, points, data.get(), result)
                                          : worker.spread(n, channels, points, data.get(), result);
                  });
  });
}

void run_grid_gradient(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> problem(call, Pass::kGridGrad);
    const i64 size = problem.batch * problem.points * problem.rank;
    T* const result = output_data<T>(call, 0);
    if (problem.channels == 0 || problem.method == Method::kNearest) {
      return void(std::fill_n(result, size, 0));
    }
    const Plan<T> plan(problem, Pass::kGridGrad);
    const Contiguous<T> x(call, 0), dy(call, 2);
    const i64 others = plan.groups - 1;
    const Buffer<T> buffer(checked_product(others, size));
    T* const shares = buffer.get();
    for_each_task(call, problem, plan, Pass::kGridGrad,
                  [&](Worker<T>& worker, i64 n, Range channels, Range points, i64 group) {
                    worker.slopes(n, channels, points, x.get(), dy.get(),
                                  group ? shares + (group - 1) * size : result);
                  });
    map_vectors<T>(others ? size : 0, others / 2.0, [=](i64 i, auto count) {
      Vec<T> sum = load(result + i, count);
      for (i64 other = 0; other < others; ++other) sum += load(shares + other * size + i, count);
      store(result + i, sum, count);
    });
  });
}

const CpuKernel kernels[] = {{"grid_sample", run_linear<Pass::kSample>},
                             {"grid_sample_grad_image", run_linear<Pass::kImageGrad>},
                             {"grid_sample_grad_grid", run_grid_gradient}};

}  // namespace
}  // namespace po::grid
