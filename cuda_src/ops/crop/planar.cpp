#include "cuda_src/ops/crop/planar.h"

#include "cuda_src/host/window.h"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {
namespace {

using crop::Pass;

bool suits(const po_call& call, const crop::Problem& problem, Pass pass) {
  if (call.inputs[0].dtype != kDtype<float> || problem.rank != 2 || problem.normalize) return false;
  const Shape& x = problem.x;
  for (int d = 0; d < 2; ++d) {
    const crop::Order order = crop::Orders(call, pass, d).of[0];
    if (order.location + order.scale > 0 || problem.patch[d] > kCropSide) return false;
    if (x[d + 2] == 0 || x[d + 2] > kMostIntLength) return false;
  }
  // Lines and tiles are counted in an int.
  const double lines = double(problem.crops) * x[1] * std::max(x[2], problem.patch[0]);
  return lines > 0 && lines * ceil_div(x[3], kCropSide) <= kMostIntLength && !overrides.wide;
}

Planar describe(Session& session, const crop::Problem& problem) {
  const Shape& x = problem.x;
  int width_log2 = 5;
  while ((1 << width_log2) < std::clamp<i64>(x[3], problem.patch[1], kCropSide)) ++width_log2;
  return {session.input<float>(1),
          session.input<float>(2),
          problem.windowed ? session.input<i64>(3) : nullptr,
          problem.windowed ? session.input<i64>(4) : nullptr,
          {divisor<int>(x[2]), divisor<int>(x[3])},
          {divisor<int>(problem.patch[0]), divisor<int>(problem.patch[1])},
          divisor<int>(problem.glimpses),
          int(x[1]),
          width_log2};
}

template <bool Slopes>
CropPlanar<Slopes> reading(Session& session, const Planar& crop, i64 samples) {
  const auto [x, s] = session.strided_input<float>(0);
  const bool packs =
      s[3] == 1 && (s[0] | s[1] | s[2] | crop.size[1].value) % 4 == 0 && are_aligned(x);
  const i64 parts =
      ceil_div(crop.channels * crop.patch[0].value, kThreads * kCropReads >> crop.width_log2);
  return {crop, x, {s[0], s[1], s[2], s[3]}, packs, nullptr, {}, divisor<int>(parts), int(samples)};
}

void crop_patches(Session& session, const Planar& crop, i64 samples) {
  CropPlanar<false> a = reading<false>(session, crop, samples);
  a.y = session.output<float>(0);
  launch(session, samples * a.parts.value, a);
}

void geometry_gradient(Session& session, const po_call& call, const Planar& crop, i64 samples) {
  CropPlanar<true> a = reading<true>(session, crop, samples);
  a.y = const_cast<float*>(session.input<float>(call.n_inputs - 1));
  const i64 parts = a.parts.value;
  float** const wanted = a.slopes + !Options(call).flag("by_location");
  for (int i = 0; i < call.n_outputs; ++i) {
    wanted[i] =
        parts > 1 ? session.workspace<float>(parts * samples * 2) : session.output<float>(i);
  }
  launch(session, samples * parts, a);
  for (int i = 0; parts > 1 && i < call.n_outputs; ++i) {
    sum_channels<float>(session, wanted[i], parts, samples * 2, 1, session.output<float>(i));
  }
}

void image_gradient(Session& session, const Planar& crop, i64 images) {
  const i64 down =
      ceil_div(crop.channels * crop.size[0].value, kThreads * kCropWrites >> crop.width_log2);
  const i64 across = ceil_div(crop.size[1].value, 1 << crop.width_log2),
            tiles = images * down * across;
  launch(session, tiles,
         PastePlanar{crop, session.input<float>(0), session.output<float>(0), divisor<int>(down),
                     divisor<int>(across), int(tiles)});
}

}  // namespace

bool launch_planar_crop(Session& session, const po_call& call, Pass pass) {
  const crop::Problem problem(call, pass);
  if (!suits(call, problem, pass)) return false;
  const Planar crop = describe(session, problem);
  if (pass == Pass::kPatch) crop_patches(session, crop, problem.crops);
  if (pass == Pass::kImageGrad) image_gradient(session, crop, problem.x[0]);
  if (pass == Pass::kGeometryGrad) geometry_gradient(session, call, crop, problem.crops);
  return true;
}

}  // namespace po::cuda
