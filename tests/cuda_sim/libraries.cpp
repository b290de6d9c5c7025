// Stand-ins for the calls that we make of cuBLAS and cuDNN, each computed by its definition.
//
// As on a card, cuBLAS rounds to TF32 if asked to, and cuDNN unless forbidden. cuDNN also
// offers first the algorithms that we must not take. CUDA_SIM_WRONG_LIBRARIES=1 spoils the results,
// and CUDA_SIM_CUDNN_REFUSES leaves no algorithm for a stride (1), or for any layer (2).
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "state.h"
#include "streams.h"

namespace {

using i64 = std::int64_t;
constexpr int kBadValue = 7, kNotReady = 1, kNotSupported = 3000;
constexpr int kTf32Math = 3, kTensorMath = 1, kFmaMath = 3, kChannelsLast = 1;
long products = 0, convolutions = 0;
int last_algorithm = -1;

template <class T>
T rounded(T value, bool exact) {
  if (exact || sizeof(T) == 8) return value;
  std::uint32_t bits;
  std::memcpy(&bits, &value, 4);
  bits &= ~0x1fffu;
  std::memcpy(&value, &bits, 4);
  return value;
}

struct Handle {
  int math = 0;
  CUstream stream = nullptr;
};

// `body` runs later, so it must hold copies of what it needs from the host.
template <class Body>
int on_device(const Handle* handle, long& count, const Body& body) {
  const sim::Call call;
  const double error = sim::setting("WRONG_LIBRARIES", 0) ? 1.001 : 1.0;
  if (call.status || sim::enqueue(handle->stream, [=] { body(error); })) return kNotReady;
  return ++count, 0;
}

template <class T>
int gemm(const Handle* handle, int turn_a, int turn_b, i64 m, i64 n, i64 k, const T* alpha,
         const T* a, i64 lda, i64 next_a, const T* b, i64 ldb, i64 next_b, const T* beta, T* c,
         i64 ldc, i64 next_c, i64 batches) {
  if (lda < std::max<i64>(1, turn_a ? k : m) || ldb < std::max<i64>(1, turn_b ? n : k) ||
      ldc < std::max<i64>(1, m) || *beta != 0) {
    return kBadValue;
  }
  const bool exact = handle->math != kTf32Math;
  return on_device(handle, products, [=, factor = *alpha](double error) {
    for (i64 e = 0; e < batches * m * n; ++e) {
      const i64 i = e % m, j = e / m % n, batch = e / m / n;
      double sum = 0;
      for (i64 l = 0; l < k; ++l) {
        sum += 1.0 * rounded(a[batch * next_a + (turn_a ? l + i * lda : i + l * lda)], exact) *
               rounded(b[batch * next_b + (turn_b ? j + l * ldb : l + j * ldb)], exact);
      }
      c[batch * next_c + i + j * ldc] = factor * sum * error;
    }
  });
}

// Of a tensor or a filter, with three spatial axes.
struct Array {
  bool is_double;
  int rank;
  i64 sizes[5], strides[5];

  void set(int type, int count, const int* given, const int* steps) {
    is_double = type, rank = count;
    std::fill_n(sizes, 5, 1), std::fill_n(strides, 5, 0);
    std::copy_n(given, count, sizes), std::copy_n(steps, count, strides);
  }
};

struct Window {
  int padding[3] = {}, stride[3] = {1, 1, 1}, dilation[3] = {1, 1, 1};
  int correlates, groups = 1, math = 0;
};

struct Offer {
  int algorithm, status;
  float time;
  size_t memory;
  int deterministic, math, reserved[3];
};

constexpr size_t kWorkspace = 48;

// `target` is 0 for y, 1 for x and 2 for w.
template <class T>
void convolve(int target, const Array (&arrays)[3], void* const (&data)[3], const Window& c,
              double error) {
  const Array &y = arrays[0], &x = arrays[1], &w = arrays[2];
  const i64 taps = w.sizes[2] * w.sizes[3] * w.sizes[4];
  const i64 places = y.sizes[2] * y.sizes[3] * y.sizes[4];
  const i64* own = arrays[target].sizes;
  std::vector<double> sums(own[0] * own[1] * own[2] * own[3] * own[4]);
  for (i64 e = 0; e < places * taps; ++e) {
    i64 at[3] = {}, place = e / taps, tap = e % taps;
    bool real = true;
    for (int d = 4; d >= 2; place /= y.sizes[d], tap /= w.sizes[d--]) {
      const i64 o = place % y.sizes[d], t = tap % w.sizes[d];
      const i64 i = o * c.stride[d - 2] + t * c.dilation[d - 2] - c.padding[d - 2];
      real &= 0 <= i && i < x.sizes[d];
      at[0] += o * y.strides[d], at[1] += i * x.strides[d];
      at[2] += (c.correlates ? t : w.sizes[d] - 1 - t) * w.strides[d];
    }
    for (i64 f = 0; real && f < y.sizes[0] * y.sizes[1] * w.sizes[1]; ++f) {
      const i64 j = f % w.sizes[1], k = f / w.sizes[1] % y.sizes[1],
                n = f / w.sizes[1] / y.sizes[1];
      const i64 channel = k / (y.sizes[1] / c.groups) * w.sizes[1] + j;
      const i64 index[] = {at[0] + n * y.strides[0] + k * y.strides[1],
                           at[1] + n * x.strides[0] + channel * x.strides[1],
                           at[2] + k * w.strides[0] + j * w.strides[1]};
      const auto factor = [&](int a) -> double {
        return rounded(static_cast<T*>(data[a % 3])[index[a % 3]], c.math == kFmaMath);
      };
      sums.at(index[target]) += factor(target + 1) * factor(target + 2) * error;
    }
  }
  std::copy(sums.begin(), sums.end(), static_cast<T*>(data[target]));
}

int run(const Handle* handle, int target, const Array* y, void* dy, const Array* x, void* dx,
        const Array* w, void* dw, const Window* c, int algorithm, void* workspace, size_t bytes) {
  const Array arrays[] = {*y, *x, *w};
  void* data[] = {dy, dx, dw};
  const auto aligned = [](void* p) { return p && reinterpret_cast<size_t>(p) % 16 == 0; };
  if (!std::all_of(data, data + 3, aligned) || !workspace || bytes < kWorkspace) return kBadValue;
  last_algorithm = algorithm;
  return on_device(handle, convolutions, [=, window = *c](double error) {
    (arrays[0].is_double ? convolve<double> : convolve<float>)(target, arrays, data, window, error);
  });
}

int offer(const Window* c, int fft, int* count, Offer* offers) {
  const long refuses = sim::setting("CUDNN_REFUSES", 0);
  const int status = refuses == 2 || (refuses && c->stride[1] > 1) ? kNotSupported : 0;
  const Offer all[] = {{fft + 1, kNotSupported, -1, 0, 1, kFmaMath, {}},
                       {fft + 1, status, -1, 0, 1, kTensorMath, {}},
                       {0, status, -1, 0, 0, kFmaMath, {}},
                       {fft, status, -1, 0, 1, kFmaMath, {}},
                       {1, status, -1, 0, 1, kFmaMath, {}}};
  return std::copy_n(all, *count = 5, offers), 0;
}

}  // namespace

extern "C" {

long sim_cublas_count() { return products; }
long sim_cudnn_count() { return convolutions; }
int sim_cudnn_algorithm() { return last_algorithm; }

int cublasCreate_v2(Handle** handle) { return *handle = new Handle, sim::Call().status != 0; }
int cublasSetMathMode(Handle* handle, int mode) { return handle->math = mode, 0; }
int cublasSetStream_v2(Handle* handle, CUstream stream) { return handle->stream = stream, 0; }

#define GEMM(S, T)                                                                               \
  int cublas##S##gemm_v2_64(Handle* h, int ta, int tb, i64 m, i64 n, i64 k, T* alpha, T* a,      \
                            i64 lda, T* b, i64 ldb, T* beta, T* c, i64 ldc) {                    \
    return gemm(h, ta, tb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);            \
  }                                                                                              \
  int cublas##S##gemmStridedBatched_64(Handle* h, int ta, int tb, i64 m, i64 n, i64 k, T* alpha, \
                                       T* a, i64 lda, i64 sa, T* b, i64 ldb, i64 sb, T* beta,    \
                                       T* c, i64 ldc, i64 sc, i64 count) {                       \
    return gemm(h, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, count);     \
  }
GEMM(S, float)
GEMM(D, double)

int cudnnCreate(Handle** handle) { return cublasCreate_v2(handle); }
int cudnnSetStream(Handle* handle, CUstream stream) { return handle->stream = stream, 0; }

#define DESCRIPTOR(Name, Type)                                             \
  int cudnnCreate##Name##Descriptor(Type** d) { return *d = new Type, 0; } \
  int cudnnDestroy##Name##Descriptor(Type* d) { return delete d, 0; }
DESCRIPTOR(Tensor, Array)
DESCRIPTOR(Filter, Array)
DESCRIPTOR(Convolution, Window)

int cudnnSetTensorNdDescriptor(Array* a, int type, int rank, const int* sizes, const int* strides) {
  if (rank < 4 || *std::min_element(sizes, sizes + rank) < 1) return kBadValue;
  return a->set(type, rank, sizes, strides), 0;
}

int cudnnSetFilterNdDescriptor(Array* a, int type, int format, int rank, const int* sizes) {
  int strides[5], step = format == kChannelsLast ? sizes[1] : 1;
  for (int d = rank - 1; d >= 2; step *= sizes[d--]) strides[d] = step;
  strides[1] = format == kChannelsLast ? 1 : step;
  strides[0] = format == kChannelsLast ? step : step * sizes[1];
  return cudnnSetTensorNdDescriptor(a, type, rank, sizes, strides);
}

int cudnnSetConvolutionNdDescriptor(Window* c, int rank, const int* padding, const int* stride,
                                    const int* dilation, int mode, int) {
  std::copy_n(padding, rank, c->padding), std::copy_n(stride, rank, c->stride);
  return std::copy_n(dilation, rank, c->dilation), c->correlates = mode, 0;
}

int cudnnSetConvolutionGroupCount(Window* c, int groups) { return c->groups = groups, 0; }
int cudnnSetConvolutionMathType(Window* c, int math) { return c->math = math, 0; }

int cudnnGetConvolutionNdForwardOutputDim(Window* c, Array* x, Array* w, int rank, int* y) {
  y[0] = x->sizes[0], y[1] = w->sizes[0];
  for (int d = 2; d < rank; ++d) {
    const i64 room = x->sizes[d] + 2 * c->padding[d - 2] - c->dilation[d - 2] * (w->sizes[d] - 1);
    y[d] = room < 1 ? 0 : (room - 1) / c->stride[d - 2] + 1;
  }
  return x->sizes[1] == w->sizes[1] * c->groups ? 0 : kBadValue;
}

#define DIRECTION(Name, fft, ...)                                                                 \
  int cudnnGetConvolution##Name##Algorithm_v7(void*, void*, void*, Window* c, void*, int, int* n, \
                                              Offer* offers) {                                    \
    return offer(c, fft, n, offers);                                                              \
  }                                                                                               \
  int cudnnGetConvolution##Name##WorkspaceSize(void*, void*, void*, void*, void*, int,            \
                                               size_t* n) {                                       \
    return *n = kWorkspace, 0;                                                                    \
  }                                                                                               \
  int cudnnConvolution##Name(Handle* h, void*, Array* a, void* da, Array* b, void* db, Window* c, \
                             int algorithm, void* space, size_t bytes, void*, Array* r,           \
                             void* dr) {                                                          \
    return run(h, __VA_ARGS__, c, algorithm, space, bytes);                                       \
  }
DIRECTION(Forward, 4, 0, r, dr, a, da, b, db)
DIRECTION(BackwardData, 2, 1, b, db, r, dr, a, da)
DIRECTION(BackwardFilter, 2, 2, b, db, a, da, r, dr)
}
