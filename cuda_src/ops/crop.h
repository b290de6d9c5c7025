#pragma once

#include "common_src/ops/crop/normalized.h"
#include "cuda_src/device/kernel.h"

namespace po::cuda {

// Beyond this, a weight and its first two derivatives vanish beside the largest in T.
template <class T>
inline constexpr double kSigmas = sizeof(T) == 4 ? 6.5 : 9.5;
// Zoomed out, a pixel lies in fewer rows than this. Zoomed in, a row holds fewer pixels.
template <class T>
inline constexpr int kSlots = sizeof(T) == 4 ? 8 : 11;

// The pixels that one sample's weights reach on one axis.
struct Reach {
  i64 begin, size;
  bool usable, zoomed_out;
};

// The pixels of one row of weights, counted from the start of the reach.
struct Row {
  i64 begin, end;
};

// One axis's banded weight matrices. A lower rank leaves the leading axes with a size of 1.
template <class T>
struct Band {
  i64 size, patch;
  i64 bound;        // On any sample's reach.
  i64 pitch;        // The larger of `bound` and `patch`.
  Row* rows;        // [sample][patch]
  i64* first_rows;  // [sample][bound]: the first row that holds each pixel.
  T* weights;       // [sample][set][slot][pitch]
};

template <class T>
struct Crop {
  Band<T> bands[3];
  Reach* reaches;       // [sample][3]
  i64 batch, channels;  // A sample is one glimpse of one image.
  i64 glimpses;
  int first_axis;
  int sets;  // Of weights: the ones to apply, and any derivatives to correlate with.
};

template <class T>
struct CropWeights {
  PO_KERNEL("crop.cu", crop_weights);
  Crop<T> crop;
  const T *location, *scale;
  const i64 *start, *stop;
  crop::Order orders[3][crop::kMostOrders];  // [axis][set]
  bool normalize;
};

template <class T>
struct CropNormalize {
  PO_KERNEL("crop.cu", crop_normalize);
  Crop<T> crop;
  int applied[3];  // On each axis, the set that becomes set 0.
};

// Stage d is (sample, channel, the patch's axes before d, the reach's from d on). It is dense
// within a sample, except for the first, which is the image and has `strides`.
template <class T>
struct Stage {
  T* data;
  i64 sample;
  i64 strides[4];  // Channel, z, y, x.
};

// Joins stage `axis` to the next. Each sample has `parts` blocks.
template <class T>
struct CropStep {
  Crop<T> crop;
  Stage<T> region, patch;
  i64 parts;
  int axis;
  i64 glimpse;  // If it is not negative, the step takes only this one of each image.
};

template <class T>
struct CropGather {
  PO_KERNEL("crop.cu", crop_gather);
  CropStep<T> step;
};

template <class T>
struct CropSpread {
  PO_KERNEL("crop.cu", crop_spread);
  CropStep<T> step;
};

template <class T>
struct CropCorrelate {
  PO_KERNEL("crop.cu", crop_correlate);
  CropStep<T> step;
  T* sums[2];  // For each set after the first: [part][sample][axis].
};

template <class T>
struct CropClear {
  PO_KERNEL("crop.cu", crop_clear);
  Crop<T> crop;
  T* dx;
  i64 images;
  Divisor<i64> sample;
};

template <class T>
struct CropWindow {
  PO_KERNEL("crop.cu", crop_window);
  const T *location, *scale;
  const i64* sizes;
  i64 *start, *stop;
  i64 count, rank, per_image, size_count, patch[3];
  double cutoff;
};

}  // namespace po::cuda
