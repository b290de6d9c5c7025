// A thread loads the patch of inputs under its strip into registers, with zeros for the padding,
// and uses each of them for several outputs. Patches overlap, and shuffles or L1 serve what they
// share.
#include "cuda_src/ops/conv/epilogue.cuh"
#include "cuda_src/ops/conv/strips.h"
#include "cuda_src/ops/conv/unrolled.cuh"

namespace po::cuda {

// Far above the image: for a lane that has no strip, but must take part in its warp's shuffles.
inline constexpr int kOutside = -16;

// A strip's place among the strips.
struct StripPlace {
  int sample, channel, down, across;
};

// A strip's part of an array, in registers. The next strip's part is StepDown rows or StepAcross
// columns further on. In kColumns, StepAcross columns from `Lead` on are a pack in memory.
template <int Form, int Rows, int Columns, int StepDown, int StepAcross, int Lead = 0>
class StripPatch {
 public:
  static constexpr int kDepth = Form == kChannels ? 4 : 1;

  PO_DEVICE StripPatch(const StripImages& images, const StripPlace& place)
      : images_(images),
        top_(images.top + place.down * StepDown),
        left_(images.left + place.across * StepAcross),
        // Unsigned, since it may wrap outside the image.
        first_(unsigned(place.sample * images.sample + place.channel * images.channel) +
               unsigned(top_) * images.row + unsigned(left_) * column_stride()) {}

  PO_DEVICE float& operator()(int r, int c, int k) {
    return values[(r * Columns + c) * kDepth + k];
  }

  PO_DEVICE bool has_row(int r) const { return unsigned(top_ + r) < unsigned(images_.height); }
  PO_DEVICE bool has_column(int c) const { return unsigned(left_ + c) < unsigned(images_.width); }

  // In kColumns, the whole warp must call this, with neighbouring lanes on neighbouring strips.
  PO_DEVICE void load(const float* array) {
    for_each_pack(array, [](const float* from, float* to, auto pack) {
      pack = load_pack<sizeof pack / sizeof(float)>(from);
      PO_UNROLLED(i, int(sizeof pack / sizeof(float))) to[i] = pack.at[i];
    });
    if constexpr (Form == kColumns) {
      PO_UNROLLED(r, Rows) PO_UNROLLED(c, Columns) {
        if (c >= Lead && c < Lead + StepAcross) continue;
        const float lent = c < Lead ? __shfl_up_sync(kAllLanes, (*this)(r, c + StepAcross, 0), 1)
                                    : __shfl_down_sync(kAllLanes, (*this)(r, c - StepAcross, 0), 1);
        if (has_column(c) && is_in_next_lane(c)) (*this)(r, c, 0) = lent;
      }
    }
  }

  PO_DEVICE void store(float* array) {
    for_each_pack(array, [](float* to, const float* from, auto pack) {
      PO_UNROLLED(i, int(sizeof pack / sizeof(float))) pack.at[i] = from[i];
      store_pack(to, pack);
    });
  }

  float values[Rows * Columns * kDepth] = {};

 private:
  PO_DEVICE int column_stride() const { return Form == kChannels ? images_.column : 1; }

  // Whether a column is beside this thread's pack, in that of a neighbour in the warp.
  PO_DEVICE bool is_in_next_lane(int c) const {
    const int lane = threadIdx.x % kWarp;
    return Form == kColumns && (c < Lead ? lane > 0 : c >= Lead + StepAcross && lane < kWarp - 1);
  }

  // Calls body(its place in the array, its place in `values`, a Pack of its size) for each pack
  // that is inside the image, and that no neighbour lends.
  template <class Value, class Body>
  PO_DEVICE void for_each_pack(Value* array, const Body& body) {
    constexpr int kJoined = Form == kColumns ? StepAcross : 1;
    PO_UNROLLED(r, Rows) {
      Value* const row = array + int(first_ + unsigned(r) * images_.row);
      PO_UNROLLED(c, Columns) {
        if (c > Lead && c < Lead + kJoined) continue;
        if (!has_row(r) || !has_column(c) || is_in_next_lane(c)) continue;
        Value* const at = row + c * column_stride();
        c == Lead ? body(at, &(*this)(r, c, 0), Pack<float, kJoined * kDepth>{})
                  : body(at, &(*this)(r, c, 0), Pack<float, kDepth>{});
      }
    }
  }

  const StripImages& images_;
  const int top_, left_;
  const unsigned first_;
};

template <int Form, int Taps, int Stride>
struct StripShape {
  static constexpr StripSize kSize = strip_size(Form, Stride);
  static constexpr int R = kSize.rows, C = kSize.columns, kDepth = kSize.channels;
  using Outputs = StripPatch<Form, R, C, R, C>;
  using Inputs = StripPatch<Form, (R - 1) * Stride + Taps, (C - 1) * Stride + Taps, R * Stride,
                            C * Stride, Taps / 2>;
  // For a strided input gradient: the inputs after the first of each axis of `Inputs`, and the
  // outputs that read them.
  using OwnInputs = StripPatch<Form, R * Stride, C * Stride, R * Stride, C * Stride>;
  using Readers = StripPatch<Form, R + 1, C + 1, R, C>;
};

template <class Patch>
PO_DEVICE void finish_strip(const StripConv& p, const StripPlace& place, Patch& sums,
                            bool has_only_bias) {
  constexpr int kDepth = Patch::kDepth, kCount = sizeof sums.values / sizeof(float);
  if (p.epilogue.bias) {
    const auto bias = load_pack<kDepth>(p.epilogue.bias + place.channel);
    PO_UNROLLED(i, kCount) sums.values[i] += bias.at[i % kDepth];
  }
  if (!has_only_bias) {
    if (p.epilogue.added) {
      Patch added(p.to, place);
      added.load(p.epilogue.added);
      PO_UNROLLED(i, kCount) sums.values[i] += added.values[i];
    }
    activate_all(p.epilogue.activation, sums.values);
  }
  sums.store(p.result);
}

template <int Form, int Taps, int Stride, bool Backward>
__global__ void __launch_bounds__(kThreads)
    depthwise_strips(const __grid_constant__ StripData<Form, Taps, Stride, Backward> a) {
  using Shape = StripShape<Form, Taps, Stride>;
  constexpr int R = Shape::R, C = Shape::C, kDepth = Shape::kDepth;
  const StripConv& p = a.conv;
  for_each_index((a.strips + kWarp - 1) / kWarp * kWarp, [&](int strip) {
    int index = lesser(strip, a.strips - 1);
    StripPlace place;
    if (Form == kChannels) place.channel = peel(index, p.deep) * kDepth;
    place.across = peel(index, p.across), place.down = peel(index, p.down);
    if (Form != kChannels) place.channel = peel(index, p.deep);
    place.sample = index;
    if (strip >= a.strips) place.down = kOutside;

    Pack<float, kDepth> w[Taps * Taps];
    const int first = p.w_origin + place.channel * p.w_channel;
    PO_UNROLLED(t, Taps * Taps) w[t] = load_pack<kDepth>(p.other + (first + t * p.w_tap));

    if constexpr (Backward) {
      typename Shape::Readers dy(p.from, place);
      typename Shape::OwnInputs dx(p.to, place);
      dy.load(p.source);
      PO_UNROLLED(r, R + 1) PO_UNROLLED(c, C + 1) PO_UNROLLED(t, Taps * Taps) {
        const int i = r * Stride + t / Taps - 1, j = c * Stride + t % Taps - 1;
        if (i < 0 || i >= R * Stride || j < 0 || j >= C * Stride) continue;
        PO_UNROLLED(k, kDepth) dx(i, j, k) += w[t].at[k] * dy(r, c, k);
      }
      finish_strip(p, place, dx, true);
    } else {
      typename Shape::Inputs x(p.from, place);
      typename Shape::Outputs y(p.to, place);
      x.load(p.source);
      PO_UNROLLED(r, R) PO_UNROLLED(c, C) PO_UNROLLED(t, Taps * Taps) PO_UNROLLED(k, kDepth) {
        y(r, c, k) += w[t].at[k] * x(r * Stride + t / Taps, c * Stride + t % Taps, k);
      }
      finish_strip(p, place, y, false);
    }
  });
}

template <int Form, int Taps, int Stride>
__global__ void __launch_bounds__(kThreads)
    depthwise_strips_weight(const __grid_constant__ StripWeight<Form, Taps, Stride> a) {
  using Shape = StripShape<Form, Taps, Stride>;
  constexpr int R = Shape::R, C = Shape::C, kDepth = Shape::kDepth;
  const StripConv& p = a.conv;
  for_each_index(i64{a.warps} * kWarp, [&](i64 index) {
    int part = index / kWarp, lane = threadIdx.x % kWarp;
    const int width = Form == kChannels ? a.width.value : 1;
    const int deep = peel(part, a.teams) * width + (Form == kChannels ? peel(lane, a.width) : 0);
    const int end = deep < p.deep.value ? lesser((part + 1) * a.part_size, a.strips) : 0;
    const int step = Form == kChannels ? kWarp / a.width : kWarp;

    Pack<float, kDepth> sums[Taps * Taps] = {};
#pragma unroll 1
    for (int first = part * a.part_size; first < end; first += step) {
      StripPlace place{lesser(first + lane, end - 1), deep * kDepth};
      place.across = peel(place.sample, p.across), place.down = peel(place.sample, p.down);
      if (first + lane >= end) place.down = kOutside;
      typename Shape::Inputs x(p.from, place);
      typename Shape::Outputs dy(p.to, place);
      x.load(p.source), dy.load(p.other);
      PO_UNROLLED(r, R) PO_UNROLLED(c, C) {
        // A place past the end must not meet the inputs before it, which may be infinite.
        if (!dy.has_row(r) || (Form == kColumn && c > 0 && !dy.has_column(c))) continue;
        PO_UNROLLED(t, Taps * Taps) PO_UNROLLED(k, kDepth) {
          sums[t].at[k] += dy(r, c, k) * x(r * Stride + t / Taps, c * Stride + t % Taps, k);
        }
      }
    }

#pragma unroll 1
    for (int apart = kWarp / 2; apart >= width; apart /= 2) {
      PO_UNROLLED(t, Taps * Taps) PO_UNROLLED(k, kDepth) {
        sums[t].at[k] += __shfl_down_sync(kAllLanes, sums[t].at[k], apart);
      }
    }
    if (lane != 0 || deep >= p.deep.value) return;
    float* const dw = p.result + i64{part} * p.deep.value * (kDepth * Taps * Taps) +
                      (p.w_origin + deep * kDepth * p.w_channel);
    PO_UNROLLED(t, Taps * Taps) store_pack(dw + t * p.w_tap, sums[t]);
  });
}

}  // namespace po::cuda
