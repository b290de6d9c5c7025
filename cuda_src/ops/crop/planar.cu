// The cropper's usual case: two axes in float32, with plain weights.
//
// Each direction is one kernel. A block computes the few weights that it needs, and applies both
// axes with the stage between them in shared memory. The host may not know the scales, so the
// block goes through whatever they reach in tiles. crop.cu has the formulas.
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/crop/edges.cuh"
#include "cuda_src/ops/crop/planar.h"

namespace po::cuda {

// One row of weights. `u` is that of the pixel `anchor`, which is near the bell's centre so that
// float32 is precise enough from there on.
struct __align__(16) Bell {
  int begin, end, anchor;
  float u;
};

// The weight itself, then its derivatives by location and by scale.
inline constexpr int kPlanarSets = 3;

// One axis of one sample. Its rows are in shared memory.
struct Lens {
  PO_DEVICE Lens(const Planar& crop, int n, int axis, const Bell* rows)
      : rows(rows), count(crop.patch[axis].value) {
    const float scale = crop.scale[2 * n + axis];
    usable = isfinite(crop.location[2 * n + axis]) && isfinite(scale) && scale > 0;
    zoomed_out = scale <= 1, m = lesser(scale, 1.f), zoom = 1 / greater(scale, 1.f);
  }

  PO_DEVICE float weight(int set, int j, const Bell& row, int pixel) const {
    const float u = fma(2 * m, float(pixel - row.anchor), row.u);
    const float g = 0.79788456f * exp(-0.5f * u * u), twice_offset = 2 * j - (count - 1);
    if (set == 0) return m * g;
    if (set == 1) return 2 * m * m * u * g;
    return zoomed_out ? g - u * g * (u + twice_offset) : -u * g * (twice_offset * zoom * zoom);
  }

  // The first row that ends after a pixel.
  PO_DEVICE int first_holder(int pixel) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = (low + high) >> 1;
      rows[middle].end > pixel ? high = middle : low = middle + 1;
    }
    return low;
  }

  // Calls body(row, its weight) for the rows that hold a pixel.
  template <class Body>
  PO_DEVICE void for_each_holder(int first, int pixel, const Body& body) const {
#pragma unroll 1
    for (int j = first; j < count; ++j) {
      const Bell row = rows[j];
      if (row.begin > pixel) break;
      body(j, weight(0, j, row, pixel));
    }
  }

  // Where a row's weight for pixel p is among a tile's, less p. As in crop.cu, the band is stored
  // along its longer side.
  PO_DEVICE int origin(int j, int tile_begin) const {
    return zoomed_out ? j % kSlots<float> * kCropSide - tile_begin
                      : j * kSlots<float> - rows[j].begin;
  }

  // The block stores the weights of rows [first, last] for the pixels [begin, end).
  template <int Sets, int Size>
  PO_DEVICE void fill(float (&weights)[Sets][Size], int first, int last, int begin, int end) const {
    constexpr int kTeam = 8;
#pragma unroll 1
    for (int j = first + threadIdx.x / kTeam; j <= last; j += kThreads / kTeam) {
      const Bell row = rows[j];
      const int at = origin(j, begin), stop = lesser(row.end, end);
#pragma unroll 1
      for (int p = greater(row.begin, begin) + threadIdx.x % kTeam; p < stop; p += kTeam) {
        PO_EACH(set, Sets) weights[set][at + p] = weight(set, j, row, p);
      }
    }
  }

  const Bell* rows;
  int count;
  bool usable, zoomed_out;
  float m, zoom;
};

// The block finds the rows of both axes, a thread for each.
PO_DEVICE void find_rows(const Planar& crop, int n, Bell (&rows)[2][kCropSide]) {
  static_assert(kThreads == 2 * kCropSide);
  const int axis = threadIdx.x / kCropSide, j = threadIdx.x % kCropSide;
  __syncthreads();
  if (j < crop.patch[axis].value) {
    const Edges<float> edge(crop.location, crop.scale, crop.start, crop.stop, 2 * n + axis,
                            crop.size[axis].value, crop.patch[axis].value);
    const int begin = edge(j, -1), end = edge(j, 1);
    const double offset = j - edge.middle, centre = edge.location + offset * edge.step;
    const int anchor = centre > end ? end : centre > begin ? int(centre + 0.5) : begin;
    const double distance = anchor - edge.location;
    const double half_u =
        edge.scale <= 1 ? edge.scale * distance - offset : distance - offset * edge.step;
    rows[axis][j] = {begin, end, anchor, float(2 * half_u)};
  }
  __syncthreads();
}

template <bool Slopes>
__global__ void __launch_bounds__(kThreads, 3)
    crop_planar(const __grid_constant__ CropPlanar<Slopes> a) {
  constexpr int kSets = Slopes ? kPlanarSets : 1, kTile = kThreads * kCropReads;
  __shared__ Bell rows[2][kCropSide];
  __shared__ float weights[2][kSets][kSlots<float> * kCropSide];
  __shared__ __align__(16) float stage[kSets][kTile];  // [line][column]
  const Planar& crop = a.crop;
  const int width = 1 << crop.width_log2, team = width / kCropReads, lines = kTile / width;
  const int own_line = threadIdx.x * kCropReads >> crop.width_log2, lane = threadIdx.x & (team - 1);

  for (int task = blockIdx.x; task < a.samples * a.parts.value; task += gridDim.x) {
    int n = task;
    const int part = peel(n, a.parts);
    find_rows(crop, n, rows);
    const Lens down(crop, n, 0, rows[0]), across(crop, n, 1, rows[1]);
    const int top = part * lines, count = lesser(lines, crop.channels * down.count - top);
    int channel = top + lesser(own_line, count - 1);
    const int j = peel(channel, crop.patch[0]);
    // The rows that the block's lines have: all of them, if it goes on into another channel.
    int first = top - top / crop.patch[0] * down.count, last = first + count - 1;
    if (last >= down.count) first = 0, last = down.count - 1;
    const float* const plane = a.x + n / crop.glimpses * a.strides[0] + channel * a.strides[1];
    float* const patch = a.y + (i64{n} * crop.channels * down.count + top) * across.count;
    const int right = rows[1][across.count - 1].end, bottom = rows[0][last].end;
    // The thread's elements of the patch, or with `Slopes` its sums as [kind][axis].
    float results[4] = {};

    for (int left = rows[1][0].begin & -kCropReads; left < right; left += width) {
      // Down the image, for the thread's columns of one line.
      const int column = a.packs ? kCropReads * lane : lane;
      const bool active = own_line < count && left + column < right;
      float sums[kSets][kCropReads] = {};
      for (int upper = rows[0][first].begin; upper < bottom; upper += kCropSide) {
        down.fill(weights[0], first, last, upper, upper + kCropSide);
        __syncthreads();
        const int begin = greater(rows[0][j].begin, upper), at = down.origin(j, upper);
        const int end = active ? lesser(rows[0][j].end, upper + kCropSide) : begin;
        const float* pixels = plane + begin * a.strides[2] + (left + column) * a.strides[3];
        const auto add = [&](int y, const Pack<float, kCropReads>& values) {
          PO_EACH(set, kSets) PO_EACH(l, kCropReads) {
            sums[set][l] = fma(weights[0][set][at + y], values.at[l], sums[set][l]);
          }
          pixels += a.strides[2];
        };
        if (a.packs) {
#pragma unroll 4
          for (int y = begin; y < end; ++y) add(y, load_pack<kCropReads>(pixels));
        } else {
#pragma unroll 1
          for (int y = begin; y < end; ++y) {
            Pack<float, kCropReads> values{};
            PO_EACH(l, kCropReads) {
              if (left + column + l * team < right) values.at[l] = pixels[l * team * a.strides[3]];
            }
            add(y, values);
          }
        }
        __syncthreads();
      }
      PO_EACH(set, kSets) PO_EACH(l, kCropReads) {
        stage[set][own_line * width + column + (a.packs ? l : l * team)] = sums[set][l];
      }
      across.fill(weights[1], 0, across.count - 1, left, left + width);
      __syncthreads();

      // Across the stage, for the thread's elements of the patch.
      PO_EACH(k, kCropReads) {
        const int element = k * kThreads + threadIdx.x;
        if (element >= count * across.count) break;
        int line = element;
        const int i = peel(line, crop.patch[1]), at = across.origin(i, left);
        const int in_stage = line * width - left, end = lesser(rows[1][i].end, left + width);
        const int begin = greater(rows[1][i].begin, left);
        float slopes[4] = {};
#pragma unroll 2
        for (int x = begin; x < end; ++x) {
          const float weight = weights[1][0][at + x], value = stage[0][in_stage + x];
          if constexpr (!Slopes) results[k] += weight * value;
          PO_EACH(kind, kSets - 1) {
            slopes[2 * kind] += weight * stage[kind + 1][in_stage + x];
            slopes[2 * kind + 1] += weights[1][kind + 1][at + x] * value;
          }
        }
        if (Slopes && begin < end) PO_EACH(s, 4) results[s] += patch[element] * slopes[s];
      }
      __syncthreads();
    }

    const float blank = down.usable && across.usable ? 0 : not_a_number<float>();
    PO_EACH(k, 4) {
      if constexpr (Slopes) {
        const float sum = column_sum(results[k], 1, stage[0]);
        float* const slopes = a.slopes[k / 2];
        if (slopes && threadIdx.x == 0) slopes[(part * a.samples + n) * 2 + k % 2] = sum + blank;
      } else if (const int element = k * kThreads + threadIdx.x; element < count * across.count) {
        patch[element] = results[k] + blank;
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, 4) paste_planar(const __grid_constant__ PastePlanar a) {
  // The stage is [patch's column][line]. Its padding spreads neighbouring columns over the banks.
  constexpr int kTile = kThreads * kCropWrites, kPadding = 4;
  __shared__ Bell rows[2][kCropSide];
  __shared__ __align__(16) float stage[kTile + kPadding * kCropSide];
  const Planar& crop = a.crop;
  const int height = crop.size[0].value, image_width = crop.size[1].value;
  const int width = 1 << crop.width_log2, lines = kTile >> crop.width_log2,
            pitch = lines + kPadding;
  const int own_lines = (threadIdx.x >> crop.width_log2) * kCropWrites;

  for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    int image = tile;
    const int left = peel(image, a.tiles_across) * width, top = peel(image, a.tiles_down) * lines;
    const int count = lesser(lines, crop.channels * height - top);
    const int x = left + (threadIdx.x & (width - 1)), upper = top - top / crop.size[0] * height;
    float sums[kCropWrites] = {};

    // Glimpses may overlap, and are added in their order.
    for (int n = image * crop.glimpses.value; n < (image + 1) * crop.glimpses.value; ++n) {
      find_rows(crop, n, rows);
      const Lens down(crop, n, 0, rows[0]), across(crop, n, 1, rows[1]);
      if (!down.usable || !across.usable) PO_EACH(l, kCropWrites) sums[l] = not_a_number<float>();
      const auto misses = [](const Lens& lens, int begin, int end) {
        return end <= lens.rows[0].begin || lens.rows[lens.count - 1].end <= begin;
      };
      if (misses(across, left, left + width)) continue;
      if (upper + count <= height && misses(down, upper, upper + count)) continue;

      // Down the patch: a thread takes one line, and a few of the patch's columns at a time.
      constexpr int kColumns = 4;
      const int line = threadIdx.x & (lines - 1), teams = width / kCropWrites;
      int channel = top + lesser(line, count - 1);
      const int y = peel(channel, crop.size[0]), first = down.first_holder(y);
      const float* const patch =
          a.dy + (i64{n} * crop.channels + channel) * down.count * across.count;
      for (int i = across.first_holder(left) + threadIdx.x * width / kTile * kColumns;
           i < across.count && rows[1][i].begin < left + width; i += teams * kColumns) {
        float spread[kColumns] = {};
        down.for_each_holder(first, y, [&](int j, float weight) {
          const float* const values = patch + (j * across.count + i);
          PO_EACH(l, kColumns) spread[l] += i + l < across.count ? weight * values[l] : 0;
        });
        PO_EACH(l, kColumns) {
          if (i + l < across.count) stage[(i + l) * pitch + line] = spread[l];
        }
      }
      __syncthreads();

      across.for_each_holder(across.first_holder(x), x, [&](int i, float weight) {
        PO_EACH(pack, kCropWrites / 4) {
          const Pack<float, 4> values = load_pack<4>(stage + i * pitch + own_lines + 4 * pack);
          PO_EACH(l, 4) sums[4 * pack + l] += weight * values.at[l];
        }
      });
    }

    if (x >= image_width) continue;
    float* to = a.dx + (i64{image} * crop.channels * height + top + own_lines) * image_width + x;
    PO_EACH(l, kCropWrites) {
      if (own_lines + l < count) *to = sums[l];
      to += image_width;
    }
  }
}

}  // namespace po::cuda
