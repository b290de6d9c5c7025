#include "cuda_src/ops/crop.h"

#include <cmath>

#include "common_src/ops/crop.h"
#include "cuda_src/host/launch.h"
#include "cuda_src/ops/channel_sum.h"
#include "cuda_src/ops/crop/planar.h"

namespace po::cuda {
namespace {

using crop::Pass;

// The weights of one call, and the steps that apply them.
template <class T>
class Chain {
 public:
  Chain(Session& session, const po_call& call, Pass pass)
      : session_(session),
        call_(call),
        problem_(call, pass),
        x_(problem_.x),
        first_(3 - problem_.rank) {
    const i64 crops = problem_.crops;
    crop_ = {{}, session.workspace<Reach>(3 * crops), crops, x_[1], problem_.glimpses, first_, 1};
    CropWeights<T> pass_one{};
    CropNormalize<T> pass_two{};
    for (int d = 0; d < problem_.rank; ++d) {
      const crop::Orders orders(call, pass, d);
      crop_.sets = std::max(crop_.sets, orders.count);
      std::copy_n(orders.of, orders.count, pass_one.orders[first_ + d]);
      pass_two.applied[first_ + d] = orders.applied;
    }
    if (crops == 0) return;
    for (int d = 0; d < problem_.rank; ++d) crop_.bands[first_ + d] = make_band(d);
    const i64 rows = crops * *std::max_element(problem_.patch, problem_.patch + problem_.rank);
    pass_one.normalize = problem_.normalize;
    pass_one.crop = pass_two.crop = crop_;
    pass_one.location = session.input<T>(1), pass_one.scale = session.input<T>(2);
    if (problem_.windowed) {
      pass_one.start = session.input<i64>(3), pass_one.stop = session.input<i64>(4);
    }
    launch(session, blocks_for(rows * kWarp), pass_one);
    if (problem_.normalize) launch(session, blocks_for(rows), pass_two);
  }

  void crop() {
    Stage<T> stage = image();
    for (int d = first_; d < 3; ++d) {
      stage = gather(d, stage, d == 2 ? patch(session_.output<T>(0)) : new_stage(d + 1));
    }
  }

  void image_gradient() {
    Stage<T> dx{session_.output<T>(0), x_.product(1, x_.rank()), {x_.product(2, x_.rank())}};
    for (int d = first_; d < 3; ++d) dx.strides[d + 1] = x_.product(d - first_ + 3, x_.rank());
    launch(session_, blocks_for(x_.elements()),
           CropClear<T>{crop_, dx.data, x_[0], divisor<i64>(dx.sample)});
    if (crop_.batch == 0) return;
    Stage<T> upstream = patch(session_.input<T>(0));
    for (int d = 2; d > first_; --d) upstream = spread(d, new_stage(d), upstream);
    if (crop_.glimpses == 1) return void(spread(first_, dx, upstream));
    // Glimpses may overlap, so they are added one after another.
    for (i64 glimpse = 0; glimpse < crop_.glimpses; ++glimpse)
      spread(first_, dx, upstream, glimpse);
  }

  void geometry_gradient() {
    Stage<T> stages[3];
    stages[first_] = image();
    for (int d = first_; d < 2; ++d) stages[d + 1] = gather(d, stages[d], new_stage(d + 1));
    // From the shapes alone, since this fixes the order of the sums.
    const i64 parts = std::min(parts_for(4 * size_of(3)), kMostSumParts);
    const i64 results = crop_.batch * problem_.rank;
    CropCorrelate<T> correlate{};
    for (int i = 0; i < call_.n_outputs; ++i) {
      correlate.sums[i] = session_.workspace<T>(parts * results);
    }
    Stage<T> upstream = patch(session_.input<T>(call_.n_inputs - 1));
    for (int d = 2; d >= first_; --d) {
      correlate.step = {crop_, stages[d], upstream, parts, d, kAllGlimpses};
      launch(session_, crop_.batch * parts, correlate);
      // The stage has served, and takes its own gradient.
      if (d > first_) upstream = spread(d, stages[d], upstream);
    }
    for (int i = 0; i < call_.n_outputs; ++i) {
      sum_channels<T>(session_, correlate.sums[i], parts, results, 1, session_.output<T>(i));
    }
  }

 private:
  static constexpr i64 kMostSumParts = 256, kAllGlimpses = -1;

  // Where the scales can be read, workspace follows the area looked at, not the image's size.
  i64 bound_on_reach(int d) const {
    const i64 size = x_[d + 2];
    if (!session_.on_host()) return size;
    double widest = 0;
    for (i64 n = 0; n < crop_.batch; ++n) {
      const double scale = crop::element<T>(call_.inputs[2], n, d);
      if (scale > 0) widest = std::max(widest, (problem_.patch[d] + kSigmas<T>) / scale);
    }
    widest += kSigmas<T> + 2;
    return widest < size ? i64(widest) : size;
  }

  Band<T> make_band(int d) const {
    const i64 patch = problem_.patch[d], bound = bound_on_reach(d), pitch = std::max(patch, bound);
    return {x_[d + 2],
            patch,
            bound,
            pitch,
            session_.workspace<Row>(checked_product(crop_.batch, patch)),
            session_.workspace<i64>(checked_product(crop_.batch, bound)),
            session_.workspace<T>(checked_product(crop_.batch * crop_.sets * kSlots<T>, pitch))};
  }

  // The most that a sample of a stage can hold.
  i64 size_of(int stage) const {
    i64 size = x_[1];
    for (int d = first_; d < 3; ++d) {
      size = checked_product(size, d < stage ? crop_.bands[d].patch : crop_.bands[d].bound);
    }
    return size;
  }

  i64 parts_for(i64 elements) const {
    return std::clamp<i64>(blocks_for(elements), 1, ceil_div(4 * kEnoughBlocks, crop_.batch));
  }

  Stage<T> image() const {
    const Strided<T> view = session_.strided_input<T>(0);
    Stage<T> stage{const_cast<T*>(view.data), view.strides[0], {view.strides[1]}};
    for (int d = first_; d < 3; ++d) stage.strides[d + 1] = view.strides[d - first_ + 2];
    return stage;
  }

  Stage<T> patch(const T* data) const { return {const_cast<T*>(data), size_of(3), {}}; }

  Stage<T> new_stage(int d) const {
    return {session_.workspace<T>(checked_product(crop_.batch, size_of(d))), size_of(d), {}};
  }

  // These two return the stage that they write.
  Stage<T> gather(int d, const Stage<T>& from, const Stage<T>& to) const {
    const i64 parts = parts_for(size_of(d + 1));
    launch(session_, crop_.batch * parts, CropGather<T>{{crop_, from, to, parts, d, kAllGlimpses}});
    return to;
  }

  Stage<T> spread(int d, const Stage<T>& to, const Stage<T>& from,
                  i64 glimpse = kAllGlimpses) const {
    const i64 parts = parts_for(size_of(d)), samples = glimpse < 0 ? crop_.batch : x_[0];
    launch(session_, samples * parts, CropSpread<T>{{crop_, to, from, parts, d, glimpse}});
    return to;
  }

  Session& session_;
  const po_call& call_;
  const crop::Problem problem_;
  const Shape& x_;
  const int first_;
  Crop<T> crop_;
};

template <Pass pass>
void run(Session& session, const po_call& call) {
  if (launch_planar_crop(session, call, pass)) return;
  with_float_type(call.inputs[0], [&](auto zero) {
    Chain<decltype(zero)> chain(session, call, pass);
    if (pass == Pass::kPatch) chain.crop();
    if (pass == Pass::kImageGrad) chain.image_gradient();
    if (pass == Pass::kGeometryGrad) chain.geometry_gradient();
  });
}

void find_window(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const crop::CropWindowParams params(call);
    const i64 count = Shape(call.outputs[0]).elements(), rank = params.rank;
    CropWindow<T> window{session.input<T>(0),
                         session.input<T>(1),
                         session.input<i64>(2),
                         session.output<i64>(0),
                         session.output<i64>(1),
                         count,
                         rank,
                         count / call.outputs[0].shape[0],
                         Shape(call.inputs[2]).elements(),
                         {},
                         params.cutoff};
    std::copy_n(params.patch, rank, window.patch);
    launch(session, blocks_for(count), window);
  });
}

const Launcher launchers[] = {{"crop", run<Pass::kPatch>},
                              {"crop_grad_image", run<Pass::kImageGrad>},
                              {"crop_grad_geometry", run<Pass::kGeometryGrad>},
                              {"crop_window", find_window}};

}  // namespace
}  // namespace po::cuda
