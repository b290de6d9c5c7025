// The cropper's usual case: float32, with weights that are not differentiated twice.
//
// The kernels work on planes. A signal is a plane of one row. A volume is a stack of planes, and a
// second kernel applies its first axis to the patches of those.
#pragma once

#include "cuda_src/device/kernel.h"

#ifndef __CUDACC_RTC__
#include "common_src/ops/crop.h"
#endif

namespace po::cuda {

// The most rows of weights that a block holds for one axis.
inline constexpr int kCropRows = 128;
// For reading an image: a block's most lines, and the floats in each of its stages.
inline constexpr int kCropLines = 64, kCropStage = 3072;
// A thread has this many columns when it goes down the image, and lines when it goes across.
inline constexpr int kCropDown = 8, kCropAcross = 4;
// For writing an image: a block's threads, the lines of each, and the floats in its stage.
inline constexpr int kPasteThreads = 128, kPasteLines = 16, kPasteStage = 4608;
// The elements that a thread of crop_depth takes.
inline constexpr int kDepthEach = 4;

enum CropAxis { kZ, kY, kX };

// A sample is one glimpse of one image. The leading axes that a lower rank lacks have a size of 1.
struct Planar {
  const float *location, *scale;
  const i64 *start, *stop;
  Divisor<int> size[3], patch[3];
  Divisor<int> glimpses;
  int rank, planes, samples;  // `planes` counts all channels.
  bool normalize;
};

// A block takes some columns of some of a sample's lines, which are the patch's rows in all planes.
template <bool Slopes>
struct CropPlanar {
  PO_KERNEL("crop/planar.cu", crop_planar);
  Planar crop;
  const float* x;
  i64 image_stride, channel_stride, plane_stride;
  int row_stride, column_stride;
  bool packs;                 // Whether x can be loaded in packs.
  int lines, columns, width;  // Of a block. It goes through the image `width` pixels at a time.
  Divisor<int> parts_down, parts_across;
  float* y;
  // With `Slopes`: the upstream gradient as crop_depth spreads it, and the gradients by location
  // and by scale as [part][sample][axis], or null where one is not wanted.
  const float* upstream[3];
  float* slopes[2];
};

// Adds the parts of those gradients.
struct CropSlopeSums {
  PO_KERNEL("crop/planar.cu", crop_slope_sums);
  const float* from[2];
  float* to[2];
  int parts, results;
};

// A block writes one tile of an image's gradient, whose lines are the image's rows in all planes.
struct PastePlanar {
  PO_KERNEL("crop/planar.cu", paste_planar);
  Planar crop;
  const float* dy;
  bool packs;  // Whether dy can be loaded in packs.
  float* dx;
  int lines, width, pitch;  // A tile's size, and the floats for each column of the stage.
  Divisor<int> stores;      // That fill one of its lines.
  Divisor<int> tiles_down, tiles_across;
};

// Goes from a patch for each plane of a volume to the volume's patch, or with `spreads` back. Any
// further results of spreading have the weights' derivatives by location and by scale.
struct CropDepth {
  PO_KERNEL("crop/planar.cu", crop_depth);
  Planar crop;
  const float* from;
  float* to[3];
  bool spreads;
  Divisor<int> parts, team;  // A sample's blocks, and the threads for one plane.
};

#ifndef __CUDACC_RTC__
class Session;

// Returns false, having launched nothing, if these kernels do not suit the call.
bool launch_planar_crop(Session& session, const po_call& call, crop::Pass pass);
#endif

}  // namespace po::cuda
