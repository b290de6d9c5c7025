#include "cpu_src/ops/pool/plan.h"

#include "cpu_src/ops/pool/folds.h"

namespace po::pool {
namespace {

// A tile of the input: in L2, with rows long enough for the prefetcher.
constexpr double kTileBytes = 128 << 10;
// Small planes are transposed in larger numbers, to share the setting up of each sweep.
constexpr i64 kSmallTileBytes = 64 << 10;
constexpr i64 kLeastTasks = 16;
// The most that a transposed window may take.
constexpr double kMostWindowBytes = 256 << 10;
// The most of a position's channels that one tile has.
constexpr i64 kChannelBytes = 1 << 10;

// The same windows, described so that they have long rows. Taps keep their numbers, and
// inputs their offsets.
Window simplified(Window window) {
  constexpr i64 kSafe = i64{1} << 30;  // A product of two cannot overflow.
  for (WindowAxis& axis : window) {
    if (axis.kernel == 1) axis.dilation = 1;
    if (axis.out == 1) axis.stride = axis.span();
  }
  // If every window spans all of x, then y and x are one axis.
  for (int round = 1; round < kSpatialAxes; ++round) {
    const WindowAxis y = window[1], x = window[2];
    if (x.out != 1 || x.kernel != x.in || x.before || x.dilation > 1 || y.dilation > 1) break;
    if (std::max({x.in, y.kernel, y.stride, y.before, y.after}) > kSafe) break;
    const i64 n = x.in;
    window = {WindowAxis{},
              window[0],
              {y.in * n, y.out, y.kernel * n, y.stride * n, 1, y.before * n, y.after * n}};
  }
  return window;
}

// Whether vectors are better filled with planes than with neighbours in a row.
bool transposing_pays(const Window& window, i64 planes, bool gradient, int lanes) {
  double window_bytes = kVectorBytes;
  for (const WindowAxis& axis : window) window_bytes *= std::min(axis.span(), axis.in);
  if (lanes == 1 || 3 * planes < lanes || window_bytes > kMostWindowBytes) return false;
  const WindowAxis& x = window[2];
  if (x.stride == 1 && x.out >= 3 * lanes / 2 && x.in - x.span() >= 4 * x.before) return false;
  // A long window fills vectors by itself, but each of its rows then has their lanes to combine.
  const i64 neighbours = std::min(gradient ? x.stride : x.kernel - x.before, x.in);
  const bool several_rows = window[0].kernel > 1 || window[1].kernel > 1;
  return x.dilation > 1 || neighbours < (several_rows && !gradient ? 8 : 2) * lanes;
}

Strides strides_of(const Window& w, i64 WindowAxis::* size, i64 channels, bool transposed) {
  const Extent extent{1, w[0].*size, w[1].*size, w[2].*size};
  const Extent outer = dense_strides(extent, transposed ? 1 : channels);
  return {outer, transposed ? outer[0] : 1};
}

}  // namespace

Plan::Plan(const Problem& problem, bool gradient, int lanes, i64 element_bytes)
    : window(simplified(problem.window)), gradient_(gradient), lanes_(lanes) {
  // Planes are samples of one channel, or when transposed the channels of one sample.
  const i64 planes = problem.batch * problem.channels;
  const bool planar = !problem.channels_last || problem.channels == 1;
  transposed = planar && transposing_pays(window, planes, gradient, lanes);
  channels_ = !planar ? problem.channels : transposed ? planes : 1;
  samples_ = planes / channels_;
  in = strides_of(window, &WindowAxis::in, channels_, transposed);
  out = strides_of(window, &WindowAxis::out, channels_, transposed);
  choose_steps();
  choose_tiles(element_bytes);
}

double Plan::taps(int d) const {
  const WindowAxis& axis = window[d];
  if (!gradient_) return std::min(axis.kernel, axis.in);
  return std::min({ceil_div(axis.span(), axis.stride), axis.kernel, axis.out});
}

// One step visits a whole window. A step for each axis shares work between windows that overlap,
// but stores what lies between. Either way x comes first, so the first of equal maxima wins.
void Plan::choose_steps() {
  constexpr double kStore = 2;  // In taps.
  // Axes of one tap need no step of their own.
  Axes step{};
  for (int d = 0; d < kSpatialAxes; ++d) step[d] = window[d].kernel == 1;
  double all_taps = 1, apart = 0;
  for (int d = kSpatialAxes - 1; d >= 0; --d) {
    if (window[d].kernel == 1) continue;
    step[d] = true;
    steps.push_back(std::exchange(step, {}));
    // From the cost for each source of this step, to the cost for each of its results.
    const double shrinks = static_cast<double>(window[d].in) / window[d].out;
    apart = (gradient_ ? apart / shrinks : apart * shrinks) + taps(d) + kStore;
    all_taps *= taps(d);
  }
  // Spreading along x takes one value at a time, so is best done for few rows.
  const bool spreads = gradient_ && channels_ == 1 && window[2].stride > 1;
  if (steps.empty() || (all_taps <= Taps::kListed && all_taps + kStore <= apart && !spreads)) {
    steps = {{true, true, true}};
  }
}

void Plan::choose_tiles(i64 element_bytes) {
  i64 vectors = ceil_div(even_piece(channels_, kChannelBytes / element_bytes), lanes_);
  if (transposed) {
    const i64 fitting = kSmallTileBytes / kVectorBytes / std::max(in.outer[0], out.outer[0]);
    // An odd number, to spread the positions over the cache's sets.
    vectors = std::min(fitting, std::max(vectors, channels_ / lanes_ / kLeastTasks)) | 1;
  }
  block_ = std::min(vectors * lanes_, channels_);
  Extent whole{samples_}, halo{};
  for (int d = 0; d < kSpatialAxes; ++d) {
    const WindowAxis& axis = window[d];
    const i64 overlap = std::max<i64>(axis.span() - axis.stride, 0);
    whole[d + 1] = gradient_ ? axis.in : axis.out;
    halo[d + 1] = 2 * (gradient_ ? overlap : overlap / axis.stride);
  }
  // Rows that are read in place cost nothing more for being read by two tiles.
  const bool in_place = !transposed && !gradient_;
  if (in_place) halo[3] = 0;
  const auto fits = [&](Extent size) {
    for (int d = 0; !gradient_ && d < kSpatialAxes; ++d) {
      const WindowAxis& axis = window[d];
      const i64 reach =
          in_place && d == 2 ? size[3] * axis.stride : axis.inputs_of({0, size[d + 1]}).size();
      size[d + 1] = std::max(size[d + 1], std::min(reach, axis.in));
    }
    return elements(size) * block_ * element_bytes <= kTileBytes;
  };
  grid_ = TileGrid(whole, choose_tile(whole, halo, fits));
}

Tile Plan::tile(i64 task) const {
  const auto [samples, z, y, x] = grid_[task % grid_.count()];
  return {samples, piece(task / grid_.count(), block_, channels_), {z, y, x}};
}

double Plan::cycles() const {
  const double inputs = volume(window, &WindowAxis::in), outputs = volume(window, &WindowAxis::out);
  const double folded = (gradient_ ? inputs : outputs) * (taps(0) + taps(1) + taps(2));
  return (8 * (inputs + outputs) + 2 * folded) / lanes_ * samples_ * channels_;
}

}  // namespace po::pool
