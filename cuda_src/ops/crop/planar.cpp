#include "cuda_src/ops/crop/planar.h"

#include "cuda_src/ops/team_sum.h"

namespace po::cuda {
namespace {

using crop::Pass;

// A float counts pixels exactly up to here.
constexpr i64 kMostSide = 1 << 23, kMostInt = (i64{1} << 31) - 1;

// Blocks. Each has fixed work on its weights, so fewer than usual will do.
constexpr i64 kEnough = kEnoughBlocks / 4;

bool suits(const po_call& call, const crop::Problem& problem, Pass pass) {
  if (call.inputs[0].dtype != kDtype<float> || overrides.wide) return false;
  const Shape& x = problem.x;
  if (problem.rank == 3 && problem.patch[0] > kCropRows) return false;
  // No count of lines, blocks or one sample's threads is more than this.
  double most = double(problem.crops) * x[1];
  for (int d = 0; d < problem.rank; ++d) {
    const crop::Orders orders(call, pass, d);
    const crop::Order order = orders.of[orders.applied];
    const i64 side = std::max(x[d + 2], problem.patch[d]);
    if (order.location + order.scale > 0 || x[d + 2] == 0 || side > kMostSide) return false;
    most *= d + 1 < problem.rank ? side : ceil_div(side, kDepthEach);
  }
  return most > 0 && most <= kMostInt / kDepthEach;
}

i64 round_up(i64 count, i64 step) { return ceil_div(count, step) * step; }

// The size of equal parts, none above `most`, which is a multiple of `step` as they are.
i64 even_part(i64 count, i64 most, i64 step) {
  return round_up(ceil_div(count, ceil_div(count, most)), step);
}

class Launches {
 public:
  Launches(Session& session, const po_call& call, const crop::Problem& problem)
      : session_(session), call_(call), images_(problem.x[0]), channels_(problem.x[1]) {
    crop_.location = session.input<float>(1), crop_.scale = session.input<float>(2);
    if (problem.windowed) crop_.start = session.input<i64>(3), crop_.stop = session.input<i64>(4);
    for (int axis = 0, d = problem.rank - 3; axis < 3; ++axis, ++d) {
      crop_.size[axis] = divisor<int>(d < 0 ? 1 : problem.x[d + 2]);
      crop_.patch[axis] = divisor<int>(d < 0 ? 1 : problem.patch[d]);
    }
    crop_.glimpses = divisor<int>(problem.glimpses);
    crop_.rank = problem.rank, crop_.samples = problem.crops, crop_.normalize = problem.normalize;
    crop_.planes = channels_ * crop_.size[kZ].value;
  }

  // False if the offsets within one of the image's rows are too large.
  bool take_image() {
    x_ = session_.strided_input<float>(0);
    const i64 across = std::abs(stride(kX)) * (crop_.size[kX].value + 4);
    return std::max(across, std::abs(stride(kY))) <= kMostInt;
  }

  void crop() {
    CropPlanar<false> a = reading<false>();
    float* const y = session_.output<float>(0);
    a.y = is_volume() ? plane_patches() : y;
    start(a);
    if (is_volume()) apply_depth(a.y, {y}, false);
  }

  void geometry_gradient() {
    CropPlanar<true> a = reading<true>();
    a.upstream[0] = session_.input<float>(call_.n_inputs - 1);
    if (is_volume()) {
      float* const spread[3] = {plane_patches(), plane_patches(), plane_patches()};
      apply_depth(a.upstream[0], spread, true);
      std::copy_n(spread, 3, a.upstream);
    }
    CropSlopeSums sums{
        {}, {}, a.parts_down.value * a.parts_across.value, crop_.samples * crop_.rank};
    for (int i = 0, m = !Options(call_).flag("by_location"); i < call_.n_outputs; ++i, ++m) {
      sums.to[m] = session_.output<float>(i);
      sums.from[m] = a.slopes[m] =
          sums.parts > 1 ? session_.workspace<float>(i64{sums.parts} * sums.results) : sums.to[m];
    }
    start(a);
    if (sums.parts > 1) launch(session_, blocks_for(i64{sums.results} * kWarp), sums);
  }

  void image_gradient() {
    const float* dy = session_.input<float>(0);
    if (is_volume()) {
      float* const spread = plane_patches();
      apply_depth(dy, {spread}, true);
      dy = spread;
    }
    const i64 lines = crop_.planes * crop_.size[kY].value, width = crop_.size[kX].value;
    // The padding spreads the stage's neighbouring columns over the banks.
    const i64 padding = 4, columns = std::min<i64>(round_up(crop_.patch[kX].value, 4), kCropRows);
    PastePlanar a{};
    a.crop = crop_, a.dy = dy, a.dx = session_.output<float>(0);
    a.packs = crop_.patch[kX].value % 4 == 0 && are_aligned(dy);
    // Large tiles share the work on the weights, but there must be enough of them.
    const i64 size = std::clamp<i64>(images_ * lines * width / kEnough, kPasteThreads * kPasteLines,
                                     8 * kPasteThreads * kPasteLines);
    a.width = even_part(width, size / std::min<i64>(lines, kPasteLines) / 8 * 8, 8);
    const i64 most = std::min(kPasteStage / columns - padding, size / a.width);
    a.lines = even_part(lines, std::max<i64>(most / kPasteLines, 1) * kPasteLines, kPasteLines);
    a.pitch = a.lines + padding, a.stores = divisor<int>(width % 4 ? a.width : a.width / 4);
    a.tiles_down = divisor<int>(ceil_div(lines, a.lines));
    a.tiles_across = divisor<int>(ceil_div(width, a.width));
    start(images_ * a.tiles_down.value * a.tiles_across.value, kPasteThreads, columns * a.pitch, a);
  }

 private:
  bool is_volume() const { return crop_.rank == 3; }
  i64 stride(int axis) const {
    return axis + crop_.rank < 3 ? 0 : x_.strides[axis + crop_.rank - 1];
  }
  i64 area() const { return i64{crop_.patch[kY].value} * crop_.patch[kX].value; }

  float* plane_patches() const {
    return session_.workspace<float>(area() * crop_.planes * crop_.samples);
  }

  template <class Argument>
  void start(i64 blocks, int threads, i64 stage_floats, const Argument& a) const {
    Launch how = one_block_each(session_, blocks);
    how.block.x = threads, how.shared_bytes = stage_floats * sizeof(float);
    launch(session_, how, a);
  }

  template <bool Slopes>
  CropPlanar<Slopes> reading() const {
    CropPlanar<Slopes> a{};
    a.crop = crop_, a.x = x_.data;
    a.image_stride = x_.strides[0], a.channel_stride = x_.strides[1], a.plane_stride = stride(kZ);
    a.row_stride = stride(kY), a.column_stride = stride(kX);
    const i64 steps = a.image_stride | a.channel_stride | a.plane_stride | a.row_stride;
    a.packs = stride(kX) == 1 && (steps | crop_.size[kX].value) % 4 == 0 && are_aligned(a.x);

    // More lines share more of the image. So a block has as many as fit its stage, unless that
    // leaves too few blocks, and always enough for its threads.
    const i64 lines = crop_.planes * crop_.patch[kY].value, columns = crop_.patch[kX].value;
    const i64 width = round_up(crop_.size[kX].value, kCropDown);
    const i64 fit = std::clamp<i64>(kCropStage / width, 2 * kCropAcross, kCropLines);
    const i64 wanted = std::max(lines * crop_.samples / kEnough, kThreads * kCropDown / width);
    const i64 most = std::clamp<i64>(wanted, kCropAcross, fit) / kCropAcross * kCropAcross;
    a.lines = even_part(lines, most, kCropAcross);
    a.parts_down = divisor<int>(ceil_div(lines, a.lines));
    a.width = std::min<i64>(width, kCropStage / a.lines / kCropDown * kCropDown);
    const bool few = a.parts_down.value * crop_.samples < kEnough && a.width < width;
    a.columns = even_part(columns, few ? kWarp : kCropRows, 1);
    a.parts_across = divisor<int>(ceil_div(columns, a.columns));
    return a;
  }

  template <bool Slopes>
  void start(const CropPlanar<Slopes>& a) const {
    const int stage = a.lines * a.width;
    start(crop_.samples * a.parts_down.value * a.parts_across.value,
          stage > kThreads * kCropDown && crop_.rank > 1 ? kThreads : kThreads / 2,
          (Slopes ? 3 : 1) * stage, a);
  }

  void apply_depth(const float* from, float* const (&to)[3], bool spreads) const {
    const i64 team = ceil_div(area(), kDepthEach);
    const i64 parts = blocks_for(channels_ * (spreads ? crop_.size : crop_.patch)[kZ].value * team);
    start(
        crop_.samples * parts, kThreads, 0,
        CropDepth{
            crop_, from, {to[0], to[1], to[2]}, spreads, divisor<int>(parts), divisor<int>(team)});
  }

  Session& session_;
  const po_call& call_;
  const i64 images_, channels_;
  Planar crop_{};
  Strided<float> x_{};
};

}  // namespace

bool launch_planar_crop(Session& session, const po_call& call, Pass pass) {
  const crop::Problem problem(call, pass);
  if (!suits(call, problem, pass)) return false;
  Launches launches(session, call, problem);
  if (pass != Pass::kImageGrad && !launches.take_image()) return false;
  if (pass == Pass::kPatch) launches.crop();
  if (pass == Pass::kImageGrad) launches.image_gradient();
  if (pass == Pass::kGeometryGrad) launches.geometry_gradient();
  return true;
}

}  // namespace po::cuda
