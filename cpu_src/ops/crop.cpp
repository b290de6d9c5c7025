// The attention cropper, its gradients, and crop_window.
//
// A task takes some channels of one crop through the stages of crop/chain.h. For the image's
// gradient it takes all of an image's glimpses in turn, so that it alone writes those channels.
#include "cpu_src/ops/crop/chain.h"

namespace po::crop {
namespace {

// Where samples are few, their channels are divided too. The division fixes the order of
// the geometry gradient's sums, so it does not depend on the thread count.
constexpr i64 kEnoughTasks = 64;
constexpr double kLeastTaskValues = 1024;

template <Pass pass, class T>
void run_typed(const po_call& call) {
  const Problem problem(call, pass);
  const Shape& x = problem.x;
  const int rank = problem.rank;
  const i64 units = pass == Pass::kImageGrad ? x[0] : problem.crops, channels = x[1];
  const i64 plane = x.product(2, rank + 2), patch = Shape(problem.patch, rank).elements();
  const i64 least = std::ceil(kLeastTaskValues / patch);
  const i64 step = std::max(ceil_div(channels, ceil_div(kEnoughTasks, units)), least);
  const i64 parts = std::max<i64>(ceil_div(channels, step), 1);

  const po_tensor& image = call.inputs[0];
  Strides strides{};
  for (int d = 0; d <= rank; ++d) {
    strides[d] = pass == Pass::kImageGrad ? x.product(d + 2, rank + 2)
                                          : image.strides[d + 1] / i64{sizeof(T)};
  }
  const Contiguous<T> dy(
      call, pass == Pass::kImageGrad ? 0 : call.n_inputs - (pass == Pass::kGeometryGrad));
  const int sets = call.n_outputs;
  Orders orders[kMostRank];
  for (int d = 0; d < rank; ++d) orders[d] = Orders(call, pass, d);
  std::vector<double> totals(pass == Pass::kGeometryGrad ? units * parts * rank * sets : 0);
  constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

  // Calls body(first, count) for groups of the channels, unless the crop lies off the image.
  const auto for_each_group = [&](Chain<T>& chain, Range own, const auto& body) {
    if (!chain.reaches_image()) return;
    chain.compute_weights(orders);
    const i64 at_once = chain.channels_at_once();
    for (i64 c = own.begin; c < own.end; c += at_once) body(c, std::min(at_once, own.end - c));
  };
  const auto pixels = [&](i64 crop, i64 c) {
    return static_cast<const T*>(image.data) +
           crop / problem.glimpses * (image.strides[0] / i64{sizeof(T)}) + c * strides[0];
  };

  const double cleared = pass == Pass::kImageGrad ? x.elements() / 4 : 0;
  const int threads = threads_for(problem.crops * (2000 + 20.0 * patch * channels) + cleared);
  PerThread<Chain<T>> chains(threads);
  parallel_for(units * parts, threads, [&](i64 task, int thread) {
    Chain<T>& chain = chains.get(thread, call, problem);
    const i64 n = task / parts;
    const Range own = piece(task % parts, step, channels);
    if constexpr (pass == Pass::kPatch) {
      T* const y = output_data<T>(call, 0) + n * channels * patch;
      const bool usable = chain.place(n);
      if (!usable || !chain.reaches_image()) {
        return void(std::fill_n(y + own.begin * patch, own.size() * patch, usable ? 0 : kNaN));
      }
      for_each_group(chain, own, [&](i64 c, i64 count) {
        chain.crop(pixels(n, c), strides, count, y + c * patch);
      });
    } else if constexpr (pass == Pass::kImageGrad) {
      T* const dx = output_data<T>(call, 0) + n * channels * plane;
      std::memset(dx + own.begin * plane, 0, own.size() * plane * sizeof(T));
      for (i64 glimpse = 0; glimpse < problem.glimpses; ++glimpse) {
        const i64 crop = n * problem.glimpses + glimpse;
        if (!chain.place(crop))
          return void(std::fill_n(dx + own.begin * plane, own.size() * plane, kNaN));
        for_each_group(chain, own, [&](i64 c, i64 count) {
          const T* const upstream = dy.get() + (crop * channels + c) * patch;
          glimpse ? chain.add_back(upstream, count, dx + c * plane, strides)
                  : chain.spread_back(upstream, count, dx + c * plane, strides);
        });
      }
    } else {
      double* const sums = &totals[task * rank * sets];
      if (!chain.place(n)) return void(std::fill_n(sums, rank * sets, kNaN));
      for_each_group(chain, own, [&](i64 c, i64 count) {
        const T* const upstream = dy.get() + (n * channels + c) * patch;
        sets == 2
            ? chain.template add_geometry_gradient<2>(pixels(n, c), strides, upstream, count, sums)
            : chain.template add_geometry_gradient<1>(pixels(n, c), strides, upstream, count, sums);
      });
    }
  });

  for (i64 i = 0; pass == Pass::kGeometryGrad && i < units * rank * sets; ++i) {
    const i64 n = i / (rank * sets), within = i % (rank * sets);
    double total = 0;
    for (i64 part = 0; part < parts; ++part)
      total += totals[(n * parts + part) * rank * sets + within];
    output_data<T>(call, i % sets)[i / sets] = total;
  }
}

template <Pass pass>
void run(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run_typed<pass, decltype(zero)>(call); });
}

void run_window(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const CropWindowParams params(call);
    const i64 rank = params.rank;
    const i64 count = Shape(call.inputs[0]).elements(), per_image = count / call.inputs[0].shape[0];
    for (i64 i = 0; i < count; ++i) {
      const i64 n = i / rank, d = i % rank, size = image_size(call.inputs[2], i / per_image, d);
      const double location = element<T>(call.inputs[0], n, d),
                   scale = element<T>(call.inputs[1], n, d);
      Range window{0, size};
      if (usable(location, scale)) {
        const double half =
            params.patch[d] / 2.0 / scale + params.cutoff * 0.5 / std::min(scale, 1.0);
        const auto clamp = [](double value, i64 low, i64 high) {
          return value >= static_cast<double>(high) ? high
                 : value > low                      ? static_cast<i64>(value)
                                                    : low;
        };
        window.begin = clamp(std::floor(location - half), 0, size - 1);
        window.end = clamp(std::ceil(location + half), window.begin + 1, size);
      }
      output_data<i64>(call, 0)[i] = window.begin;
      output_data<i64>(call, 1)[i] = window.end;
    }
  });
}

const CpuKernel kernels[] = {
    {"crop", run<Pass::kPatch>},
    {"crop_grad_image", run<Pass::kImageGrad>},
    {"crop_grad_geometry", run<Pass::kGeometryGrad>},
    {"crop_window", run_window},
};

}  // namespace
}  // namespace po::crop
