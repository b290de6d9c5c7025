// Sampling an image at the points of a grid, and the two gradients of that.
//
// A task takes a group of one sample's channels through a part of its points, a block at a time:
// grid_sample/taps.h places the block, and grid_sample/blocks.h applies it. For the image's
// gradient a task has all the points, so it owns its pixels and adds to them in a fixed order.
#include "cpu_src/operation.h"
#include "cpu_src/ops/grid_sample/blocks.h"

namespace po::grid {
namespace {

// The division fixes the order of the grid gradient's sums, so it ignores the thread count.
constexpr i64 kEnoughTasks = 8;
// With fewer channels than this, vectors across them do not pay for a transposition.
constexpr i64 kManyChannels = 6;
// A group of an image's channels should stay in L2.
constexpr i64 kGroupBytes = 256 << 10;

template <class T>
struct Plan {
  Plan(const Problem<T>& problem, Pass pass) {
    const i64 channels = problem.channels, points = std::max<i64>(problem.points, 1);
    const i64 reads = points << int(problem.method) * problem.rank;
    const bool spreads = pass == Pass::kImageGrad;
    transposes = !problem.channels_last && channels >= kManyChannels && reads >= problem.pixels;
    across_channels =
        transposes || (problem.channels_last && channels >= (spreads ? kManyChannels : 2));

    const i64 wanted = ceil_div(kEnoughTasks, problem.batch);
    // Tasks that write the same pixels must not share a cache line.
    const i64 unit = across_channels || problem.channels_last ? kCacheLine / sizeof(T) : 1;
    const i64 units = ceil_div(channels, unit);
    i64 most = spreads || transposes ? ceil_div(units, wanted) : units;
    if (!problem.channels_last && channels >= kManyChannels) {
      most =
          std::min<i64>(most, kGroupBytes / sizeof(T) / unit / std::min(problem.pixels, reads * 4));
    }
    group = even_piece(units, most) * unit, groups = ceil_div(channels, group);

    // Each part transposes the image again, so it should read several times that much.
    const i64 most_parts = spreads ? 1 : transposes ? reads / (4 * problem.pixels) : wanted;
    const i64 count = std::max<i64>(std::min(ceil_div(wanted, groups), most_parts), 1);
    part = round_up(ceil_div(points, count), kBlock), parts = ceil_div(points, part);
  }

  bool across_channels;
  bool transposes;  // Whether a task works on copies whose channels are last.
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
        taps_(problem, pass == Pass::kGridGrad),
        image_(plan.transposes ? plan.group * problem.pixels : 0),
        block_(plan.transposes ? plan.group * kBlock : 0) {}

  void sample(i64 n, Range channels, Range points, const T* x, T* y) {
    const i64 width = channels.size();
    const View<const T> image =
        readable(view(x, n, channels, problem_.pixels, 0), image_, width, problem_.pixels);
    for_each_block(n, points, [&](i64 p) {
      const View<T> result = view(y, n, channels, problem_.points, p);
      if (!plan_.across_channels) return sample_across_points(taps_, image, result, width);
      sample_across_channels(taps_, image, writable(result, block_), width);
      write_back(result, block_, width, taps_.count());
    });
  }

  void spread(i64 n, Range channels, Range points, const T* dy, T* dx) {
    const i64 width = channels.size();
    const View<T> result = view(dx, n, channels, problem_.pixels, 0),
                  image = writable(result, image_);
    clear(image, width);
    for_each_block(n, points, [&](i64 p) {
      const View<const T> upstream =
          readable(view(dy, n, channels, problem_.points, p), block_, width, taps_.count());
      plan_.across_channels ? spread_across_channels(taps_, image, upstream, width)
                            : spread_one_by_one(taps_, image, upstream, width);
    });
    write_back(result, image_, width, problem_.pixels);
  }

  // Writes these channels' share of the grid's gradient.
  template <int kRank>
  void slopes(i64 n, Range channels, Range points, const T* x, const T* dy, T* __restrict share) {
    const i64 width = channels.size();
    const View<const T> image =
        readable(view(x, n, channels, problem_.pixels, 0), image_, width, problem_.pixels);
    for_each_block(n, points, [&](i64 p) {
      const View<const T> upstream =
          readable(view(dy, n, channels, problem_.points, p), block_, width, taps_.count());
      alignas(kCacheLine) T by_axis[kRank * kBlock];
      plan_.across_channels ? slopes_across_channels<kRank>(taps_, image, upstream, width, by_axis)
                            : slopes_across_points<kRank>(taps_, image, upstream, width, by_axis);
      T* const to = share + (n * problem_.points + p) * kRank;
      for (int i = 0, count = taps_.count(); i < count; ++i) {
        PO_UNROLL for (int d = 0; d < kRank; ++d) to[i * kRank + d] = by_axis[d * kBlock + i];
      }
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

  // Of an array with `size` positions in each sample, from position `first` on.
  template <class U>
  View<U> view(U* array, i64 n, Range channels, i64 size, i64 first) const {
    const i64 position = problem_.channels_last ? problem_.channels : 1;
    const i64 channel = problem_.channels_last ? 1 : size;
    return {array + n * problem_.channels * size + channels.begin * channel + first * position,
            position, channel};
  }

  // These three go through `copy` if the plan transposes.
  View<const T> readable(View<const T> from, const Buffer<T>& copy, i64 width, i64 size) const {
    if (!plan_.transposes) return from;
    transpose(copy.get(), plan_.group, from.data, from.channel, width, size);
    return {copy.get(), plan_.group, 1};
  }
  View<T> writable(View<T> to, const Buffer<T>& copy) const {
    return plan_.transposes ? View<T>{copy.get(), plan_.group, 1} : to;
  }
  void write_back(View<T> to, const Buffer<T>& copy, i64 width, i64 size) const {
    if (plan_.transposes) transpose(to.data, to.channel, copy.get(), plan_.group, size, width);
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
  const double reads = problem.points << int(problem.method) * problem.rank;
  const double cleared = pass == Pass::kImageGrad ? problem.pixels * problem.channels : 0;
  const int threads =
      threads_for(problem.batch * (reads * (2 + problem.channels / 4.0) + cleared / 4));
  PerThread<Worker<T>> workers(threads);
  parallel_for(problem.batch * plan.groups * plan.parts, threads, [&](i64 task, int thread) {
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
    const auto slopes = problem.rank == 1   ? &Worker<T>::template slopes<1>
                        : problem.rank == 2 ? &Worker<T>::template slopes<2>
                                            : &Worker<T>::template slopes<3>;
    for_each_task(call, problem, plan, Pass::kGridGrad,
                  [&](Worker<T>& worker, i64 n, Range channels, Range points, i64 group) {
                    (worker.*slopes)(n, channels, points, x.get(), dy.get(),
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
