// The attention cropper, its gradients, and crop_window.
//
// A task takes some channels of one sample through the stages of crop/chain.h.
#include "cpu_src/ops/crop/chain.h"

namespace po::crop {
namespace {

// Checks a (batch, rank) matrix, and learns the batch size from it.
void require_per_axis(const po_tensor& matrix, const char* name, i64 dtype, i64& batch, i64 rank) {
  require_type(matrix, name, dtype, 2);
  batch = require_shape(matrix, name, {batch, rank})[0];
}

void require_window(const po_tensor& start, const po_tensor& stop, const Shape& x) {
  if (!start.data || !stop.data) return;
  for (i64 n = 0; n < start.shape[0]; ++n) {
    for (int d = 0; d < start.shape[1]; ++d) {
      const i64 begin = element<i64>(start, n, d), end = element<i64>(stop, n, d), size = x[d + 2];
      if (0 <= begin && begin <= end && (!known(size) || end <= size)) continue;
      fail(PO_VALUE_ERROR, "window must satisfy 0 <= start <= stop <= size, got start ", begin,
           " and stop ", end, " for sample ", n, " on spatial axis ", d, " of x with shape ", x);
    }
  }
}

struct Validated {
  Shape x, y;
};

Validated validate(const po_call& call, Pass pass) {
  const Options options(call);
  const po_tensor &first = call.inputs[0], &last = call.inputs[call.n_inputs - 1];
  require_type(first, "x", first.dtype, options.rank + 2);
  Shape x = pass == Pass::kImageGrad ? shape_of_gradient(last, first) : Shape(first);
  require_per_axis(call.inputs[1], "location", first.dtype, x[0], options.rank);
  require_per_axis(call.inputs[2], "scale", first.dtype, x[0], options.rank);
  if (options.windowed) {
    require_per_axis(call.inputs[3], "window's start", kDtype<i64>, x[0], options.rank);
    require_per_axis(call.inputs[4], "window's stop", kDtype<i64>, x[0], options.rank);
    require_window(call.inputs[3], call.inputs[4], x);
  }
  Shape y{x[0], x[1]};
  for (int d = 0; d < options.rank; ++d) y.append(options.patch[d]);
  if (pass != Pass::kPatch) {
    const po_tensor& dy = pass == Pass::kImageGrad ? first : last;
    require_type(dy, "the output's gradient", first.dtype, first.ndim);
    require_shape(dy, "the output's gradient", y);
  }
  return {x, y};
}

template <Pass pass>
void infer(const po_call& call) {
  const auto [x, y] = validate(call, pass);
  const Shape result = pass == Pass::kPatch       ? y
                       : pass == Pass::kImageGrad ? x
                                                  : Shape{x[0], x.rank() - 2};
  for (int i = 0; i < call.n_outputs; ++i) set_output(call, i, call.inputs[0].dtype, result);
}

// Where samples are few, their channels are divided too. The division fixes the order of
// the geometry gradient's sums, so it does not depend on the thread count.
constexpr i64 kEnoughTasks = 64;
constexpr double kLeastTaskValues = 1024;

template <Pass pass, class T>
void run_typed(const po_call& call) {
  const Validated valid = validate(call, pass);
  const Options options(call);
  const Shape& x = valid.x;
  const int rank = options.rank;
  const i64 batch = x[0], channels = x[1];
  const i64 plane = x.product(2, rank + 2), patch = valid.y.product(2, rank + 2);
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
  Order orders[kMostRank] = {{0, 0}, {options.extra[0], !options.extra[0]}, {0, 1}};
  for (int d = 0; pass != Pass::kGeometryGrad && d < rank; ++d)
    orders[d] = {options.extra[2 * d], options.extra[2 * d + 1]};
  std::vector<double> totals(pass == Pass::kGeometryGrad ? batch * parts * rank * sets : 0);

  const double per_channel = 20.0 * patch + (pass == Pass::kImageGrad ? plane / 4 : 0);
  const int threads = threads_for(batch * (2000 + per_channel * channels));
  PerThread<Chain<T>> chains(threads);
  parallel_for(batch * parts, threads, [&](i64 task, int thread) {
    Chain<T>& chain = chains.get(thread, call, x);
    const i64 n = task / parts;
    const Range own = piece(task % parts, step, channels);
    const bool usable = chain.place(n), seen = usable && chain.reaches_image();
    const T blank = usable ? 0 : std::numeric_limits<T>::quiet_NaN();
    double* own_totals = pass == Pass::kGeometryGrad ? &totals[task * rank * sets] : nullptr;
    if (pass == Pass::kGeometryGrad) std::fill_n(own_totals, rank * sets, blank);
    if (seen && pass == Pass::kGeometryGrad) {
      chain.compute_weights(1 + sets, [&](int) { return orders; });
    } else if (seen) {
      chain.compute_weights(1, [&](int d) { return orders + d; });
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

// crop_window. Integers: the rank and the patch shape. Reals: the cutoff.
// Inputs: location, scale, and the image's shape as a (rank,) or (batch, rank) array.
i64 image_size(const po_tensor& sizes, i64 n, i64 d) {
  const i64 offset =
      (sizes.ndim == 2 ? n * sizes.strides[0] : 0) + d * sizes.strides[sizes.ndim - 1];
  return *reinterpret_cast<const i64*>(static_cast<const char*>(sizes.data) + offset);
}

void infer_window(const po_call& call) {
  const i64 rank = call.integers[0];
  const po_tensor &location = call.inputs[0], &sizes = call.inputs[2];
  i64 batch = kUnknown;
  require_per_axis(location, "location", location.dtype, batch, rank);
  require_per_axis(call.inputs[1], "scale", location.dtype, batch, rank);
  if (sizes.ndim == 1) {
    require_type(sizes, "image_shape", kDtype<i64>, 1);
    require_shape(sizes, "image_shape", {rank});
  } else {
    require_per_axis(sizes, "image_shape", kDtype<i64>, batch, rank);
  }
  for (i64 i = 0; sizes.data && i < Shape(sizes).elements(); ++i) {
    const i64 size = image_size(sizes, i / rank, i % rank);
    require(size > 0, "image_shape must be positive, got ", size, " on spatial axis ", i % rank);
  }
  for (int i = 0; i < 2; ++i) set_output(call, i, kDtype<i64>, {batch, rank});
}

void run_window(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 rank = call.integers[0];
    for (i64 i = 0; i < call.inputs[0].shape[0] * rank; ++i) {
      const i64 n = i / rank, d = i % rank, size = image_size(call.inputs[2], n, d);
      const double location = element<T>(call.inputs[0], n, d),
                   scale = element<T>(call.inputs[1], n, d);
      Range window{0, size};
      if (usable(location, scale)) {
        const double half =
            call.integers[1 + d] / 2.0 / scale + call.reals[0] * 0.5 / std::min(scale, 1.0);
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

const Registration kernels[] = {
    {"crop", infer<Pass::kPatch>, run<Pass::kPatch>},
    {"crop_grad_image", infer<Pass::kImageGrad>, run<Pass::kImageGrad>},
    {"crop_grad_geometry", infer<Pass::kGeometryGrad>, run<Pass::kGeometryGrad>},
    {"crop_window", infer_window, run_window},
};

}  // namespace
}  // namespace po::crop
