// The attention cropper, its gradients, and crop_window.
//
// A task takes some channels of one sample. It computes a banded weight matrix per axis
// (crop/band.h) and applies them one axis at a time to the region that they reach. Stage d
// of that chain is [channel][patch axes before d][region axes from d on]; the last axis is
// transposed to the front first, so that vectors always run across the axis being summed.
// The image's gradient runs the chain backwards. The gradient of the geometry runs it both
// ways, and meets the two at each axis with the weights' derivatives.
#include "common/operation.h"
#include "crop/band_product.h"

namespace po::crop {
namespace {

constexpr int kMostRank = 3;
// The second stage of a task's chain, which is its largest.
constexpr double kStageBytes = 32 << 10;

enum class Pass { kPatch, kImageGrad, kGeometryGrad };

// Integers: the rank, whether there is a window, the patch shape, then for the geometry's
// gradient which of location and scale are wanted, and otherwise an Order per axis.
// Inputs: x (dy for the image's gradient), location, scale, any start and stop, and for the
// gradients x's shape or dy.
struct Options {
  explicit Options(const po_call& call)
      : rank(call.integers[0]),
        windowed(call.integers[1]),
        patch(call.integers + 2),
        extra(patch + rank) {}

  int rank;
  bool windowed;
  const i64 *patch, *extra;
};

template <class T>
T element(const po_tensor& matrix, i64 row, i64 column) {
  const char* data = static_cast<const char*>(matrix.data);
  return *reinterpret_cast<const T*>(data + row * matrix.strides[0] + column * matrix.strides[1]);
}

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

bool usable(double location, double scale) {
  return std::isfinite(location) && std::isfinite(scale) && scale > 0;
}

// Memory that grows to the largest size asked of it.
template <class T>
class Scratch {
 public:
  T* get(i64 count) {
    if (count > capacity_) buffer_ = Buffer<T>(count), capacity_ = count;
    return buffer_.get();
  }

 private:
  Buffer<T> buffer_;
  i64 capacity_ = 0;
};

// Strides of (channel, *spatial), in elements.
using Strides = std::array<i64, kMostRank + 1>;

// One thread's chain of stages.
template <class T>
class Chain {
 public:
  Chain(const po_call& call, const Shape& x)
      : call_(call), options_(call), x_(x), last_(options_.rank - 1) {}

  // Places the bands for a sample. False if its geometry is not usable.
  bool place(i64 n) {
    for (int d = 0; d <= last_; ++d) {
      const double location = element<T>(call_.inputs[1], n, d),
                   scale = element<T>(call_.inputs[2], n, d);
      if (!usable(location, scale)) return false;
      Range window{0, x_[d + 2]};
      if (options_.windowed) {
        window = {element<i64>(call_.inputs[3], n, d), element<i64>(call_.inputs[4], n, d)};
      }
      bands_[d].place(location, scale, options_.patch[d], window);
    }
    return true;
  }

  bool reaches_image() const {
    return std::all_of(bands_, bands_ + last_ + 1,
                       [](auto& band) { return band.reach().size() > 0; });
  }

  // `orders(d)` points to `count` orders for axis d. The chain applies the first.
  template <class Orders>
  void compute_weights(int count, const Orders& orders) {
    for (int d = 0; d <= last_; ++d) {
      T* weights = weight_memory_[d].get(checked_product(count, bands_[d].size()));
      bands_[d].fill(weights, orders(d), count);
      weights_[d] = weights;
    }
  }

  // As many as keep the stages in cache.
  i64 channels_at_once() const {
    return std::max(1.0, kStageBytes / sizeof(T) / (options_.patch[0] * inner(0)));
  }

  void crop(const T* x, const Strides& strides, i64 channels, T* y) {
    forward(x, strides, channels);
    const i64 width = outer(last_), patch = options_.patch[last_];
    T* result = patch_.get(patch * padded(width));
    gather<T>(bands_[last_], weights_[last_], {stages_[last_], padded(width)},
              {result, padded(width)}, width);
    transpose(y, patch, result, padded(width), patch, width);
  }

  // Writes only the region that the bands reach.
  void spread_back(const T* dy, i64 channels, T* dx, const Strides& strides) {
    channels_ = channels;
    dx += corner(strides);
    const T* upstream = back_through_last(stage_patch(dy), dx, strides[0]);
    for (int d = last_ - 1; d >= 0; --d) upstream = back_through(d, upstream, dx, strides);
  }

  // Adds each axis's gradients, for the `Sets` orders after the first, to totals[axis][set].
  template <int Sets>
  void add_geometry_gradient(const T* x, const Strides& strides, const T* dy, i64 channels,
                             double* totals) {
    forward(x, strides, channels);
    const T* upstream = stage_patch(dy);
    for (int d = last_; d >= 0; --d) {
      const T* weights[Sets];
      for (int s = 0; s < Sets; ++s) weights[s] = weights_[d] + (s + 1) * bands_[d].size();
      if (d == last_) {
        const i64 pitch = padded(outer(d));
        correlate<Sets>(bands_[d], weights, {stages_[d], pitch}, {upstream, pitch}, outer(d),
                        totals + d * Sets);
        if (d > 0) upstream = back_through_last(upstream, nullptr, 0);
        continue;
      }
      for_each_slab(d, strides_, [&](i64 image, i64 pitch, i64 patch, i64 width) {
        correlate<Sets>(bands_[d], weights, {stages_[d] + image, pitch},
                        {upstream + patch, inner(d)}, width, totals + d * Sets);
      });
      if (d > 0) upstream = back_through(d, upstream, nullptr, strides_);
    }
  }

 private:
  static i64 padded(i64 width) { return round_up(width, kLanes<T>); }
  i64 size(int d) const { return bands_[d].reach().size(); }

  // Stage d is (outer, size, inner), and stage d + 1 is (outer, patch, inner).
  i64 outer(int d) const {
    return d == 0 ? channels_ : checked_product(outer(d - 1), options_.patch[d - 1]);
  }
  i64 inner(int d) const { return d == last_ ? 1 : size(d + 1) * inner(d + 1); }

  i64 corner(const Strides& strides) const {
    i64 offset = 0;
    for (int d = 0; d <= last_; ++d) offset += bands_[d].reach().begin * strides[d + 1];
    return offset;
  }

  // Calls body(offset in stage d, its pitch, offset in stage d + 1, width) for the matrices
  // that make up an axis other than the last. Stage 0 is the image, with its own strides.
  template <class Body>
  void for_each_slab(int d, const Strides& strides, const Body& body) const {
    const i64 count = outer(d), width = inner(d), patch = options_.patch[d];
    for (i64 o = 0; o < count; ++o) {
      if (d > 0) {
        body(o * size(d) * width, width, o * patch * width, width);
        continue;
      }
      for (i64 row = 0; row * size(last_) < width; ++row) {
        body(o * strides[0] + row * strides[last_], strides[1],
             o * patch * width + row * size(last_), size(last_));
      }
    }
  }

  // Fills stages_, with the last one transposed.
  void forward(const T* x, const Strides& strides, i64 channels) {
    channels_ = channels;
    stages_[0] = x + corner(strides), strides_ = strides;
    if (strides[last_ + 1] != 1) {
      CopyAxis axes[kMostRank + 1] = {{channels, size(0) * inner(0), strides[0]}};
      for (int d = 0; d <= last_; ++d) axes[d + 1] = {size(d), inner(d), strides[d + 1]};
      T* region = region_.get(checked_product(channels, axes[0].to_stride));
      copy_strided(region, stages_[0], axes, last_ + 2);
      stages_[0] = region;
      for (int d = 0; d <= last_ + 1; ++d) strides_[d] = axes[d].to_stride;
    }
    for (int d = 0; d < last_; ++d) {
      T* next = stage_memory_[d].get(checked_product(outer(d + 1), inner(d)));
      for_each_slab(d, strides_, [&](i64 image, i64 pitch, i64 patch, i64 width) {
        gather<T>(bands_[d], weights_[d], {stages_[d] + image, pitch}, {next + patch, inner(d)},
                  width);
      });
      stages_[d + 1] = next;
    }
    const i64 width = outer(last_);
    T* turned = stage_memory_[last_].get(checked_product(size(last_), padded(width)));
    transpose(turned, padded(width), stages_[last_], last_ == 0 ? strides_[0] : size(last_), width,
              size(last_));
    stages_[last_] = turned;
  }

  const T* stage_patch(const T* dy) {
    const i64 width = outer(last_), patch = options_.patch[last_];
    T* turned = patch_.get(patch * padded(width));
    transpose(turned, padded(width), dy, patch, width, patch);
    return turned;
  }

  // These two return the gradient of the stage before, which for stage 0 they write to dx.
  const T* back_through_last(const T* upstream, T* dx, i64 channel_stride) {
    const i64 width = outer(last_), pitch = padded(width),
              count = checked_product(size(last_), pitch);
    T* turned = turned_gradient_.get(count);
    spread<T>(bands_[last_], weights_[last_], {turned, pitch}, {upstream, pitch}, width);
    T* result = last_ == 0 ? dx : gradient_memory_[last_].get(count);
    transpose(result, last_ == 0 ? channel_stride : size(last_), turned, pitch, size(last_), width);
    return result;
  }

  const T* back_through(int d, const T* upstream, T* dx, const Strides& strides) {
    T* result =
        d == 0 ? dx : gradient_memory_[d].get(checked_product(outer(d), size(d) * inner(d)));
    for_each_slab(d, strides, [&](i64 image, i64 pitch, i64 patch, i64 width) {
      spread<T>(bands_[d], weights_[d], {result + image, pitch}, {upstream + patch, inner(d)},
                width);
    });
    return result;
  }

  const po_call& call_;
  const Options options_;
  const Shape& x_;
  const int last_;
  Band<T> bands_[kMostRank];
  const T *weights_[kMostRank], *stages_[kMostRank];
  Strides strides_;  // Of stage 0.
  i64 channels_;
  Scratch<T> weight_memory_[kMostRank], stage_memory_[kMostRank];
  Scratch<T> gradient_memory_[kMostRank], region_, patch_, turned_gradient_;
};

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
