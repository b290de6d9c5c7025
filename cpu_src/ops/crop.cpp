// The attention cropper, its gradients, and crop_window.
//
// A task takes some channels of one sample through the stages of crop/chain.h.
#include "cpu_src/ops/crop/chain.h"

namespace po::crop {
namespace {

// Where samples are few, their channels are divided too. The division fixes the order of
// the geometry gradient's sums, so it does not depend on the thread count.
constexpr i64 kEnoughTasks = 64;
constexpr double kLeastTaskValues = 1024;

template <Pass pass, class T>
void run_typed(const po_call& call) {
  const Params params(call);
  const Shape x = pass == Pass::kImageGrad ? Shape(call.outputs[0]) : Shape(call.inputs[0]);
  const int rank = params.rank;
  const i64 batch = x[0], channels = x[1];
  const i64 plane = x.product(2, rank + 2), patch = Shape(params.patch, rank).elements();
  const i64 least = std::ceil(kLeastTaskValues / patch);
  const i64 step = std::max(ceil_div(channels, ceil_div(kEnoughTasks, batch)), least);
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
  const Orders orders(call, pass);
  std::vector<double> totals(pass == Pass::kGeometryGrad ? batch * parts * rank * sets : 0);

  const double per_channel = 20.0 * patch + (pass == Pass::kImageGrad ? plane / 4 : 0);
  const int threads = threads_for(batch * (2000 + per_channel * channels));
  PerThread<Chain<T>> chains(threads);
  parallel_for(batch * parts, threads, [&](i64 task, int thread) {
    Chain<T>& chain = chains.get(thread, call, params, x);
    const i64 n = task / parts;
    const Range own = piece(task % parts, step, channels);
    const bool usable = chain.place(n), seen = usable && chain.reaches_image();
    const T blank = usable ? 0 : std::numeric_limits<T>::quiet_NaN();
    double* own_totals = pass == Pass::kGeometryGrad ? &totals[task * rank * sets] : nullptr;
    if (pass == Pass::kGeometryGrad) std::fill_n(own_totals, rank * sets, blank);
    if (seen && pass == Pass::kGeometryGrad) {
      chain.compute_weights(1 + sets, [&](int) { return orders.of; });
    } else if (seen) {
      chain.compute_weights(1, [&](int d) { return orders.of + d; });
    }
    const i64 at_once = seen ? chain.channels_at_once() : own.size();
    for (i64 c = own.begin; c < own.end; c += at_once) {
      const i64 count = std::min(at_once, own.end - c), index = n * channels + c;
      if constexpr (pass == Pass::kImageGrad) {
        T* dx = output_data<T>(call, 0) + index * plane;
        usable ? void(std::memset(dx, 0, count * plane * sizeof(T)))
               : void(std::fill_n(dx, count * plane, blank));
        if (seen) chain.spread_back(dy.get() + index * patch, count, dx, strides);
        continue;
      }
      const T* data = static_cast<const T*>(image.data) + n * (image.strides[0] / i64{sizeof(T)}) +
                      c * strides[0];
      if constexpr (pass == Pass::kPatch) {
        T* y = output_data<T>(call, 0) + index * patch;
        seen ? chain.crop(data, strides, count, y) : void(std::fill_n(y, count * patch, blank));
      } else if (seen && sets == 2) {
        chain.template add_geometry_gradient<2>(data, strides, dy.get() + index * patch, count,
                                                own_totals);
      } else if (seen) {
        chain.template add_geometry_gradient<1>(data, strides, dy.get() + index * patch, count,
                                                own_totals);
      }
    }
  });

  for (i64 i = 0; pass == Pass::kGeometryGrad && i < batch * rank * sets; ++i) {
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
    for (i64 i = 0; i < call.inputs[0].shape[0] * rank; ++i) {
      const i64 n = i / rank, d = i % rank, size = image_size(call.inputs[2], n, d);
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
