#pragma once

#include "cuda_src/device/kernel.h"

#ifndef __CUDACC_RTC__
#include "common_src/ops/crop.h"
#endif

namespace po::cuda {

// The longest side of a patch, and of the tile of an image whose weights a block holds at once.
inline constexpr int kCropSide = 128;
// The image's elements that a thread has of a tile: when it reads them, and when it writes them.
inline constexpr int kCropReads = 4, kCropWrites = 16;

// Axis 0 is y, and axis 1 is x. A sample is one glimpse of one image.
struct Planar {
  const float *location, *scale;
  const i64 *start, *stop;
  Divisor<int> size[2], patch[2];
  Divisor<int> glimpses;
  int channels;
  int width_log2;  // Of a tile, which is no narrower than the patch.
};

// A block takes some of a sample's lines, which are the patch's rows in all channels.
template <bool Slopes>
struct CropPlanar {
  PO_KERNEL("crop/planar.cu", crop_planar);
  Planar crop;
  const float* x;
  i64 strides[4];
  bool packs;  // Whether x can be loaded in packs.
  float* y;
  // With `Slopes`, y is the upstream gradient. These are then the gradients by location and by
  // scale, as [part][sample][axis], or null where one is not wanted.
  float* slopes[2];
  Divisor<int> parts;
  int samples;
};

// A block writes one tile of an image's gradient, whose lines are the image's rows in all channels.
struct PastePlanar {
  PO_KERNEL("crop/planar.cu", paste_planar);
  Planar crop;
  const float* dy;
  float* dx;
  Divisor<int> tiles_down, tiles_across;
  int tiles;
};

#ifndef __CUDACC_RTC__
class Session;

// Returns false, having done nothing, if these kernels do not suit the call.
bool launch_planar_crop(Session& session, const po_call& call, crop::Pass pass);
#endif

}  // namespace po::cuda
