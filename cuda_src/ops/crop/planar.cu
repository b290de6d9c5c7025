// The kernels of planar.h.
//
// A block finds the rows of weights that it needs, and applies both axes of a plane with the stage
// between them in shared memory. The host may not know the scales, so the block goes through
// whatever they reach in tiles.
#include "cuda_src/ops/crop/bells.cuh"
#include "cuda_src/ops/team_sum.cuh"

namespace po::cuda {

// One block's share of cropping. With `Slopes` there are three stages: for the weights of y, and
// for their derivatives by location and by scale.
template <bool Slopes>
struct Cropper {
  static constexpr int kSets = Slopes ? 3 : 1;

  // Fills `rows` with those of the lines and then of the columns, and `planes`.
  PO_DEVICE void find_rows() const {
    const Planar& crop = a.crop;
#pragma unroll 1
    for (int t = threadIdx.x; t < lines + columns; t += blockDim.x) {
      int plane = top + t;
      const int j = peel(plane, crop.patch[kY]), z = peel(plane, crop.size[kZ]);
      const bool is_line = t < lines;
      Bell row = Lens(crop, n, is_line ? kY : kX).bell<Slopes>(is_line ? j : first + t - lines);
      if (is_line) {
        planes[t] =
            n / crop.glimpses * a.image_stride + plane * a.channel_stride + z * a.plane_stride;
        if (lens.z.exists()) {
          const Edges<float> edge = lens.z.edges();
          if (z < edge(0, -1) || z >= edge(crop.patch[kZ].value - 1, 1)) row.end = row.begin;
        }
      }
      rows[t] = row;
    }
  }

  // Stages the image's columns [left, right). A thread takes a few of them in one line.
  PO_DEVICE void go_down(int left, int right) const {
    const int team = (right - left + kCropDown - 1) / kCropDown;
#pragma unroll 1
    for (int item = threadIdx.x; item < lines * team; item += blockDim.x) {
      const int line = unsigned(item) / team, lane = item - line * team;
      const Bell row = rows[line];
      const float* const image = a.x + planes[line] + i64{row.begin} * a.row_stride;
      float* const to = stage + line * a.width;
      if (a.packs) {
        sum_columns<4>(row, image + left, 1, lane, team, (right - left - 1) / 4, to);
      } else {
        sum_columns<1>(row, image + left * a.column_stride, a.column_stride, lane, team,
                       right - left - 1, to);
      }
    }
  }

  // For the packs lane, lane + team and so on. Past the `last`, loads repeat that one.
  template <int Width>
  PO_DEVICE void sum_columns(const Bell& row, const float* image, int stride, int lane, int team,
                             int last, float* to) const {
    constexpr int kPacks = kCropDown / Width;
    const float* from[kPacks];
    PO_EACH(p, kPacks) from[p] = image + lesser(lane + p * team, last) * Width * stride;
    float sums[kCropDown][kSets] = {}, k = row.begin - row.anchor;
#pragma unroll(Width > 1 ? 4 : 1)
    for (int y = row.begin; y < row.end; ++y, ++k) {
      float terms[kSets];
      lens.y.moments(row, k, terms);
      PO_EACH(p, kPacks) {
        const Pack<float, Width> pixels = load_pack<Width>(from[p]);
        from[p] += a.row_stride;
        PO_EACH(l, Width) PO_EACH(m, kSets) sums[p * Width + l][m] += terms[m] * pixels.at[l];
      }
    }
    PO_EACH(c, kCropDown) lens.y.convert(row, sums[c]);
    PO_EACH(p, kPacks) PO_EACH(m, kSets) {
      Pack<float, Width> values;
      PO_EACH(l, Width) values.at[l] = sums[p * Width + l][m];
      store_pack(to + m * a.lines * a.width + (lane + p * team) * Width, values);
    }
  }

  // Adds the staged columns to the patch, or to `slopes`, which is [axis][location, scale]. A
  // thread takes one of the patch's columns in a few lines.
  PO_DEVICE void go_across(int left, bool is_first, float (&slopes)[3][2]) const {
    const int patch_width = a.crop.patch[kX].value, each_stage = a.lines * a.width;
    const i64 corner =
        (i64{n} * a.crop.planes * a.crop.patch[kY].value + top) * patch_width + first;
    const int groups = (lines + kCropAcross - 1) / kCropAcross;
#pragma unroll 1
    for (int item = threadIdx.x; item < groups * columns; item += blockDim.x) {
      const int group = unsigned(item) / columns, i = item - group * columns;
      const Bell row = rows[lines + i];
      const int line = group * kCropAcross, begin = greater(row.begin, left);
      const unsigned taps = greater(lesser(row.end, left + a.width) - begin, 0);
      if (taps == 0 && (Slopes || !is_first)) continue;
      const float* const from = stage + line * a.width + (begin - left);
      float sums[kCropAcross][kSets] = {}, by_y[kCropAcross][2] = {}, k = begin - row.anchor;
      const auto add_taps = [&](bool has_y) {
#pragma unroll 4
        for (unsigned x = 0; x < taps; ++x, ++k) {
          float terms[kSets];
          lens.x.moments(row, k, terms);
          PO_EACH(l, kCropAcross) {
            const float* const value = from + l * a.width + x;
            PO_EACH(m, kSets) sums[l][m] += terms[m] * *value;
            if (has_y) PO_EACH(m, 2) by_y[l][m] += terms[0] * value[(m + 1) * each_stage];
          }
        }
      };
      Slopes&& lens.y.exists() ? add_taps(true) : add_taps(false);
      PO_EACH(l, kCropAcross) {
        if (line + l >= lines) break;
        const i64 at = corner + ((line + l) * patch_width + i);
        lens.x.convert(row, sums[l]);
        if constexpr (Slopes) {
          const float upstream = a.upstream[0][at];
          PO_EACH(m, 2) {
            if (lens.z.exists()) slopes[kZ][m] += a.upstream[m + 1][at] * sums[l][0];
            slopes[kY][m] += upstream * (row.gain * by_y[l][m]);
            slopes[kX][m] += upstream * sums[l][m + 1];
          }
        } else {
          a.y[at] = (is_first ? lens.blank() : a.y[at]) + sums[l][0];
        }
      }
    }
  }

  const CropPlanar<Slopes>& a;
  const Lenses lens;
  const int n, top, lines, first, columns;
  Bell* const rows;
  i64* const planes;   // Each line's offset in the image.
  float* const stage;  // [set][line][column]
};

template <bool Slopes>
__global__ void __launch_bounds__(kThreads, 2)
    crop_planar(const __grid_constant__ CropPlanar<Slopes> a) {
  __shared__ Bell rows[kCropLines + kCropRows];
  __shared__ i64 planes[kCropLines];
  __shared__ float warp_sums[3][2][kThreads / kWarp];
  const Planar& crop = a.crop;
  int n = blockIdx.x;
  const int across = peel(n, a.parts_across), down = peel(n, a.parts_down);
  const int top = down * a.lines, first = across * a.columns;
  const int lines = lesser(a.lines, crop.planes * crop.patch[kY].value - top);
  const int columns = lesser(a.columns, crop.patch[kX].value - first);
  const Cropper<Slopes> block{a,     Lenses(crop, n), n,    top,    lines,
                              first, columns,         rows, planes, dynamic_shared<float>()};
  float slopes[3][2] = {};

  // crop_depth reads no plane that is out of reach.
  if (block.lens.may_reach(top / crop.patch[kY], (top + lines - 1) / crop.patch[kY])) {
    block.find_rows();
    __syncthreads();
    const int begin = rows[lines].begin & -4, end = rows[lines + columns - 1].end;
    for (int left = begin;; left += a.width) {
      const int right = lesser(left + a.width, end);
      block.go_down(left, right);
      __syncthreads();
      block.go_across(left, left == begin, slopes);
      if (right == end) break;
      __syncthreads();
    }
  }

  if constexpr (Slopes) {
    PO_EACH(axis, 3) PO_EACH(m, 2) {
      if (axis + crop.rank < 3) continue;
      const float sum = sum_of_warp(slopes[axis][m]);
      if (threadIdx.x % kWarp == 0) warp_sums[axis][m][threadIdx.x / kWarp] = sum;
    }
    __syncthreads();
    const int d = threadIdx.x / 2, m = threadIdx.x % 2, part = down * a.parts_across.value + across;
    if (d >= crop.rank || !a.slopes[m]) return;
    float sum = block.lens.blank();
#pragma unroll 1
    for (unsigned w = 0; w < blockDim.x / kWarp; ++w) sum += warp_sums[3 - crop.rank + d][m][w];
    a.slopes[m][(i64{part} * crop.samples + n) * crop.rank + d] = sum;
  }
}

// A warp for each sample and axis.
__global__ void __launch_bounds__(kThreads)
    crop_slope_sums(const __grid_constant__ CropSlopeSums a) {
  for_each_index(i64{a.results} * kWarp, [&](i64 thread) {
    const int result = thread / kWarp, lane = threadIdx.x % kWarp;
    PO_EACH(m, 2) {
      if (!a.to[m]) continue;
      float sum = 0;
      for (i64 part = lane; part < a.parts; part += kWarp) {
        sum += a.from[m][part * a.results + result];
      }
      sum = sum_of_warp(sum);
      if (lane == 0) a.to[m][result] = sum;
    }
  });
}

// Some neighbouring rows of one axis's weights.
struct Table {
  // The pixels that they hold.
  PO_DEVICE int begin() const { return rows[0].begin; }
  PO_DEVICE int end() const { return rows[count - 1].end; }

  Bell* rows;
  int first, count;
};

// A rectangle of an image's gradient.
struct Tile {
  int top, lines, left, columns;
};

// One block's share of an image's gradient. It blanks its tile, and then goes over what each
// glimpse reaches of it. The cache absorbs the second write.
struct Paster {
  PO_DEVICE float* at(int line, int x) const {
    return a.dx + i64{first_line + line} * a.crop.size[kX].value + x;
  }

  template <int Width>
  PO_DEVICE void fill(const Tile& tile, float value) const {
    Pack<float, Width> values;
    PO_EACH(l, Width) values.at[l] = value;
    float* const corner = at(tile.top, tile.left);
#pragma unroll 2
    for (int item = threadIdx.x; item < tile.lines * a.stores.value; item += kPasteThreads) {
      int line = item;
      const int x = peel(line, a.stores) * Width;
      if (x < tile.columns) store_pack(corner + (line * a.crop.size[kX].value + x), values);
    }
  }

  PO_DEVICE void find_rows(int n, const Table& down, const Table& across) const {
    if (threadIdx.x == 0) down.rows[down.count] = across.rows[across.count] = last_bell();
#pragma unroll 1
    for (int t = threadIdx.x; t < down.count + across.count; t += kPasteThreads) {
      const bool is_y = t < down.count;
      const int j = is_y ? t : t - down.count;
      (is_y ? down.rows : across.rows)[j] =
          Lens(a.crop, n, is_y ? kY : kX).bell<false>(j + (is_y ? down.first : across.first));
    }
  }

  // A thread takes four of the patch's columns in one line.
  PO_DEVICE void go_down(int n, const Lens& lens, const Tile& tile, const Table& down,
                         const Table& across) const {
    const Planar& crop = a.crop;
    const int team = (across.count + 3) / 4, patch_width = crop.patch[kX].value;
#pragma unroll 1
    for (int item = threadIdx.x; item < tile.lines * team; item += kPasteThreads) {
      const int line = unsigned(item) / team, i = 4 * (item - line * team);
      int plane = tile.top + line;
      const int y = peel(plane, crop.size[kY]);
      const i64 row = (n * crop.planes + plane) * crop.patch[kY].value + down.first;
      const float* const patch = a.dy + row * patch_width + (across.first + i);
      float sums[4] = {};
      const auto add_holders = [&](const auto& load) {
        lens.for_each_holder(down.rows, down.first, down.count, y,
                             [&](int j, const Bell& bell, float k) {
                               const Pack<float, 4> values = load(patch + j * patch_width);
                               const float weight = lens.weight(bell, k);
                               PO_EACH(l, 4) sums[l] += weight * values.at[l];
                             });
      };
      if (a.packs) {
        add_holders([](const float* from) { return load_pack<4>(from); });
      } else {
        add_holders([&](const float* from) {
          Pack<float, 4> values{};
          PO_EACH(l, 4) if (i + l < across.count) values.at[l] = from[l];
          return values;
        });
      }
      PO_EACH(l, 4) stage[(i + l) * a.pitch + line] = sums[l];
    }
  }

  // A thread takes one of the image's columns in a few lines.
  PO_DEVICE void go_across(const Lens& lens, const Tile& tile, const Table& across,
                           bool adds) const {
    const int groups = (tile.lines + kPasteLines - 1) / kPasteLines;
#pragma unroll 1
    for (int item = threadIdx.x; item < groups * tile.columns; item += kPasteThreads) {
      const int group = unsigned(item) / tile.columns, x = tile.left + item - group * tile.columns;
      const int line = group * kPasteLines, count = tile.lines - line;
      const i64 step = a.crop.size[kX].value;
      float* const to = at(tile.top + line, x);
      float sums[kPasteLines] = {};
      if (adds) PO_EACH(l, kPasteLines) sums[l] = l < count ? to[l * step] : 0;
      lens.for_each_holder(across.rows, across.first, across.count, x,
                           [&](int i, const Bell& bell, float k) {
                             const float weight = lens.weight(bell, k);
                             const float* const from = stage + line + i * a.pitch;
                             PO_EACH(pack, kPasteLines / 4) {
                               const Pack<float, 4> values = load_pack<4>(from + 4 * pack);
                               PO_EACH(l, 4) sums[4 * pack + l] += weight * values.at[l];
                             }
                           });
      PO_EACH(l, kPasteLines) if (l < count) to[l * step] = sums[l];
    }
  }

  const PastePlanar& a;
  float* const stage;    // [patch's column][line]
  const int first_line;  // The image's.
};

__global__ void __launch_bounds__(kPasteThreads, 6)
    paste_planar(const __grid_constant__ PastePlanar a) {
  __shared__ Bell rows[2][kCropRows + 1];
  const Planar& crop = a.crop;
  const int height = crop.size[kY].value, glimpses = crop.glimpses.value;
  int image = blockIdx.x;
  const int left = peel(image, a.tiles_across) * a.width, top = peel(image, a.tiles_down) * a.lines;
  const Tile tile{top, lesser(a.lines, crop.planes * height - top), left,
                  lesser(a.width, crop.size[kX].value - left)};
  const Paster block{a, dynamic_shared<float>(), image * crop.planes * height};

  bool usable = true;
#pragma unroll 1
  for (int i = image * glimpses * crop.rank; i < (image + 1) * glimpses * crop.rank; ++i) {
    usable &= is_usable(crop.location[i], crop.scale[i]);
  }
  const float blank = usable ? 0 : not_a_number<float>();
  crop.size[kX].value % 4 ? block.fill<1>(tile, blank) : block.fill<4>(tile, blank);
  if (!usable) return;

  // The image's rows that the tile has: all of them, if it goes on into another plane.
  int first_plane = top, last_plane = top + tile.lines - 1;
  int upper = peel(first_plane, crop.size[kY]), lower = peel(last_plane, crop.size[kY]);
  if (first_plane != last_plane) upper = 0, lower = height - 1;
  // Glimpses may overlap, and are added in their order.
  bool adds = false;
  for (int n = image * glimpses; n < (image + 1) * glimpses; ++n) {
    const Lenses lens(crop, n);
    const int j_begin = lens.y.rows_from(upper), j_end = lens.y.rows_until(lower);
    if (j_begin >= j_end || !lens.may_reach(first_plane, last_plane)) continue;
    const int i_begin = lens.x.rows_from(left), i_end = lens.x.rows_until(left + tile.columns - 1);
    for (int j = j_begin; j < j_end && i_begin < i_end; j += kCropRows) {
      for (int i = i_begin & -4; i < i_end; i += kCropRows) {
        const Table down{rows[0], j, lesser(j_end - j, kCropRows)};
        const Table across{rows[1], i, lesser(i_end - i, kCropRows)};
        block.find_rows(n, down, across);
        __syncthreads();
        Tile reached = tile;
        // From a multiple of 8, so that a warp writes whole sectors.
        reached.left = greater(left, across.begin() & -8);
        reached.columns = greater(lesser(left + tile.columns, across.end()) - reached.left, 0);
        if (first_plane == last_plane) {
          const int begin = greater(upper, down.begin());
          reached.top += begin - upper;
          reached.lines = greater(lesser(lower + 1, down.end()) - begin, 0);
        }
        block.go_down(n, lens.y, reached, down, across);
        __syncthreads();
        block.go_across(lens.x, reached, across, adds);
        __syncthreads();
        adds = true;
      }
    }
  }
}

// A thread takes a few elements of one plane of the result.
__global__ void __launch_bounds__(kThreads) crop_depth(const __grid_constant__ CropDepth a) {
  __shared__ Bell rows[kCropRows + 1];
  const Planar& crop = a.crop;
  int n = blockIdx.x, channel = peel(n, a.parts) * kThreads + threadIdx.x;
  const Lenses lens(crop, n);
  const int depth = crop.size[kZ].value, count = crop.patch[kZ].value, t = threadIdx.x;
  if (t <= count) rows[t] = t < count ? lens.z.bell<true>(t) : last_bell();
  __syncthreads();

  const int lane = peel(channel, a.team), area = crop.patch[kY].value * crop.patch[kX].value;
  const int own = peel(channel, a.spreads ? crop.size[kZ] : crop.patch[kZ]);
  const int channels = crop.planes / crop.size[kZ];
  if (channel >= channels) return;
  const i64 stack = n * channels + channel;
  const float* from[kDepthEach];
  PO_EACH(l, kDepthEach) {
    from[l] = a.from + stack * (a.spreads ? count : depth) * area +
              lesser(lane + l * a.team.value, area - 1);
  }
  float sums[3][kDepthEach] = {};
  if (a.spreads) {
    lens.z.for_each_holder(rows, 0, count, own, [&](int j, const Bell& row, float k) {
      float weights[3];
      lens.z.moments(row, k, weights);
      lens.z.convert(row, weights);
      PO_EACH(l, kDepthEach) PO_EACH(m, 3) sums[m][l] += weights[m] * from[l][i64{j} * area];
    });
  } else {
    const Bell row = rows[own];
    PO_EACH(l, kDepthEach) sums[0][l] = lens.blank();
#pragma unroll 2
    for (int z = row.begin; z < row.end; ++z) {
      const float weight = lens.z.weight(row, z - row.anchor);
      PO_EACH(l, kDepthEach) sums[0][l] += weight * from[l][i64{z} * area];
    }
  }
  PO_EACH(m, 3) {
    if (!a.to[m]) break;
    float* const to = a.to[m] + (stack * (a.spreads ? depth : count) + own) * area;
    PO_EACH(l, kDepthEach) {
      if (const int at = lane + l * a.team.value; at < area) to[at] = sums[m][l];
    }
  }
}

}  // namespace po::cuda
