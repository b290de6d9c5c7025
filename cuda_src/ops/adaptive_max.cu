// Adaptive max pooling and its routings. In general a thread makes each element of the result.
// Small planes of float32 go through shared memory instead.
#include "common_src/ops/adaptive_max.h"
#include "cuda_src/operation.h"
#include "cuda_src/ops/staged_planes.h"

namespace po::cuda {

// The sizes of a result, which is (planes, z, y, x, inner), and of the array that it is made from.
struct AdaptiveSizes {
  Divisor<i64> own[3], inner;
  i64 other[3], elements;
};

template <class T>
struct AdaptiveMax {
  PO_KERNEL("adaptive_max.cu", adaptive_maxima);
  const T* x;
  T* y;
  i64* indices;
  AdaptiveSizes sizes;
};

template <class T>
struct AdaptiveRouting {
  PO_KERNEL("adaptive_max.cu", adaptive_routing);
  const T* from;
  const i64* indices;
  T* to;
  AdaptiveSizes sizes;
  bool transposed;
};

// The two axes of a plane of x, and of its maxima.
struct AdaptivePlane {
  int height, width;
  Divisor<int> rows, columns, outputs;
};

// If a plane has one maximum, 2^team_bits threads of a warp look for it. Otherwise a thread keeps a
// window, and `groups` such threads take turns at the planes.
struct AdaptiveMaxPlanes {
  PO_KERNEL("adaptive_max.cu", adaptive_maxima_of_planes);
  const float* x;
  float* y;
  i64* indices;
  StagedPlanes planes;
  AdaptivePlane plane;
  int team_bits, groups;
};

// The gradient. Shared memory holds dy, then the indices, then dx.
struct AdaptiveScatterPlanes {
  PO_KERNEL("adaptive_max.cu", adaptive_scatter_to_planes);
  const float* dy;
  const i64* indices;
  float* dx;
  StagedPlanes planes;
  AdaptivePlane plane;
  int index_words;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

// What an element of the result sees of the other array.
struct AdaptiveView {
  i64 position;           // Its own, in its plane.
  i64 origin;             // The offset of its plane and channel in the other array.
  adaptive_max::Box box;  // The positions there that it overlaps.
};

// An input is in an output's window just if the two overlap, so one rule serves both directions.
PO_DEVICE AdaptiveView view_from(const AdaptiveSizes& s, i64 index) {
  const i64 channel = peel(index, s.inner), i = peel(index, s.own[2]);
  const i64 j = peel(index, s.own[1]), k = peel(index, s.own[0]);
  const auto window = [&](int d, i64 at) {
    return resample::adaptive_window(at, s.other[d], s.own[d].value);
  };
  return {(k * s.own[1].value + j) * s.own[2].value + i,
          index * s.other[0] * s.other[1] * s.other[2] * s.inner.value + channel,
          {window(0, k), window(1, j), window(2, i), s.other[1], s.other[2]}};
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    adaptive_maxima(const __grid_constant__ AdaptiveMax<T> a) {
  for_each_index(a.sizes.elements, [&](i64 index) {
    const AdaptiveView view = view_from(a.sizes, index);
    const i64 found = a.indices[index] = view.box.winner(a.x + view.origin, a.sizes.inner.value);
    a.y[index] = a.x[view.origin + found * a.sizes.inner.value];
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    adaptive_routing(const __grid_constant__ AdaptiveRouting<T> a) {
  for_each_index(a.sizes.elements, [&](i64 index) {
    const AdaptiveView view = view_from(a.sizes, index);
    const auto offset = [&](i64 position) { return view.origin + position * a.sizes.inner.value; };
    if (!a.transposed) return void(a.to[index] = a.from[offset(a.indices[index])]);
    T sum = 0;
    view.box.for_each([&](i64 o) {
      if (a.indices[offset(o)] == view.position) sum += a.from[offset(o)];
    });
    a.to[index] = sum;
  });
}

// Positions must be offered in increasing order.
struct Leader {
  PO_DEVICE void offer(float other, int other_position) {
    if (adaptive_max::beats(other, value)) value = other, position = other_position;
  }
  float value;
  int position;
};

PO_DEVICE void find_in_teams(const AdaptiveMaxPlanes& a, const BlockPlanes& block, const float* x) {
  const int team = 1 << a.team_bits, member = threadIdx.x & (team - 1), size = a.planes.from_size;
#pragma unroll 1
  for (int first = 0; first < block.count; first += kPlaneThreads >> a.team_bits) {
    const int plane = first + (threadIdx.x >> a.team_bits);
    const float* const own = x + lesser(plane, block.count - 1) * size;
    Leader best{own[0], 0};
#pragma unroll 4
    for (int at = member; plane < block.count && at < size; at += team) best.offer(own[at], at);
#pragma unroll 1
    for (int apart = team / 2; apart > 0; apart /= 2) {
      Leader later{__shfl_xor_sync(kAllLanes, best.value, apart),
                   __shfl_xor_sync(kAllLanes, best.position, apart)};
      const Leader held = best;
      if (later.position < held.position) best = later, later = held;
      best.offer(later.value, later.position);
    }
    if (member > 0 || plane >= block.count) continue;
    a.y[block.first + plane] = best.value, a.indices[block.first + plane] = best.position;
  }
}

PO_DEVICE void find_in_windows(const AdaptiveMaxPlanes& a, const BlockPlanes& block,
                               const float* x) {
  const AdaptivePlane& p = a.plane;
  const int outputs = p.outputs.value;
  float* const y = a.y + block.first * outputs;
  i64* const indices = a.indices + block.first * outputs;
  for_each_in_block(outputs * a.groups, [&](int group) {
    const int o = peel(group, p.outputs), j = o / p.columns, i = o - j * p.columns.value;
    const int top = j * p.height / p.rows, bottom = ceil_div((j + 1) * p.height, p.rows);
    const int left = i * p.width / p.columns, right = ceil_div((i + 1) * p.width, p.columns);
    // Several planes at once share the loops. Past the last one, a thread repeats it.
#pragma unroll 1
    for (int first = group; first < block.count; first += kRepeats * a.groups) {
      const float* own[kRepeats];
      Leader best[kRepeats];
      PO_EACH_REPEAT(r) {
        own[r] = x + lesser(first + r * a.groups, block.count - 1) * a.planes.from_size;
        best[r] = {-infinity<float>(), top * p.width + left};
      }
#pragma unroll 1
      for (int row = top * p.width; row < bottom * p.width; row += p.width) {
#pragma unroll 1
        for (int at = row + left; at < row + right; ++at) {
          PO_EACH_REPEAT(r) best[r].offer(own[r][at], at);
        }
      }
      PO_EACH_REPEAT(r) {
        const int plane = first + r * a.groups, at = plane * outputs + o;
        if (plane < block.count) y[at] = best[r].value, indices[at] = best[r].position;
      }
    }
  });
}

__global__ void __launch_bounds__(kPlaneThreads)
    adaptive_maxima_of_planes(const __grid_constant__ AdaptiveMaxPlanes a) {
  const BlockPlanes block(a.planes);
  const float* const x = block.stage(a.x);
  __syncthreads();
  a.planes.to_size == 1 ? find_in_teams(a, block, x) : find_in_windows(a, block, x);
}

// Windows that are two apart do not overlap. So the outputs go in four rounds, by whether their row
// and column are odd, and in one round no two have the same index.
__global__ void __launch_bounds__(kPlaneThreads)
    adaptive_scatter_to_planes(const __grid_constant__ AdaptiveScatterPlanes a) {
  const AdaptivePlane& p = a.plane;
  const BlockPlanes block(a.planes);
  const int size = a.planes.to_size, outputs = block.count * p.outputs.value;
  const float* const dy = block.stage(a.dy);
  i64* const indices =
      stage(block.after_staged<i64>(), a.indices + block.first * p.outputs.value, outputs);
  float *const room = block.after_staged<float>() + a.index_words, *const to =
                                                                       a.dx + block.first * size;
  float* const dx = room + phase_of(to);
  for_each_in_block((phase_of(to) + block.count * size + 3) / 4,
                    [&](int i) { store_pack(room + 4 * i, Pack<float, 4>{}); });
  __syncthreads();
  // An index becomes a place in dx, above the bits of its round. Only one thread ever reads it.
  for_each_in_block(outputs, [&](int o) {
    int plane = o, row = peel(plane, p.outputs);
    const int column = peel(row, p.columns);
    indices[o] = (plane * size + int(indices[o])) << 2 | (row & 1) << 1 | (column & 1);
  });
#pragma unroll 1
  for (int round = 0; round < (p.outputs.value > 1 ? 4 : 1); ++round) {
    for_each_in_block(outputs, [&](int o) {
      const int code = indices[o];
      if ((code & 3) == round) dx[code >> 2] += dy[o];
    });
    __syncthreads();
  }
  copy_in_packs(to, dx, block.count * size, phase_of(to));
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

AdaptiveSizes sizes_of(const po_call& call) {
  const SpatialMap map(call);
  AdaptiveSizes sizes{{}, divisor<i64>(map.inner), {}, Shape(call.outputs[0]).elements()};
  for (int d = 0; d < kSpatialAxes; ++d) {
    sizes.own[d] = divisor<i64>(map.to(d)), sizes.other[d] = map.from(d);
  }
  return sizes;
}

// The planes' kernels have two axes, and no window that lies within another.
bool shrinks_small_planes(const po_call& call, const SpatialMap& map) {
  return may_be_staged(call, map) && map.in[0] == 1 && map.out[0] == 1 && map.out[1] <= map.in[1] &&
         map.out[2] <= map.in[2];
}

AdaptivePlane plane_of(const SpatialMap& map) {
  return {int(map.in[1]), int(map.in[2]), divisor<int>(map.out[1]), divisor<int>(map.out[2]),
          divisor<int>(map.out[1] * map.out[2])};
}

bool pool_planes(Session& session, const po_call& call) {
  const SpatialMap map(call);
  if (!shrinks_small_planes(call, map)) return false;
  const int size = map.in[1] * map.in[2], outputs = map.out[1] * map.out[2];
  const int team_bits = team_bits_for(size), groups = groups_for(outputs);
  const StagedPlanes planes =
      staged_planes(map, outputs == 1 ? kPlaneThreads >> team_bits : kRepeats * groups);
  launch_staged(
      session, planes.staged_words,
      AdaptiveMaxPlanes{session.input<float>(0), session.output<float>(0), session.output<i64>(1),
                        planes, plane_of(map), team_bits, groups});
  return true;
}

bool scatter_to_planes(Session& session, const po_call& call) {
  const SpatialMap map(call);
  if (!map.transposed || !shrinks_small_planes(call, map)) return false;
  const StagedPlanes planes = staged_planes(map);
  const int index_words = words_to_stage(2 * planes.per_block * planes.from_size);
  const int words =
      planes.staged_words + index_words + words_to_stage(planes.per_block * planes.to_size);
  if (words > kMostStagedWords) return false;
  launch_staged(
      session, words,
      AdaptiveScatterPlanes{session.input<float>(0), session.input<i64>(1),
                            session.output<float>(0), planes, plane_of(map), index_words});
  return true;
}

void launch_pooling(Session& session, const po_call& call) {
  if (pool_planes(session, call)) return;
  const AdaptiveSizes sizes = sizes_of(call);
  pool::with_compared_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    launch(
        session, blocks_for(sizes.elements),
        AdaptiveMax<T>{session.input<T>(0), session.output<T>(0), session.output<i64>(1), sizes});
  });
}

void launch_routing(Session& session, const po_call& call) {
  if (scatter_to_planes(session, call)) return;
  const AdaptiveSizes sizes = sizes_of(call);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    launch(session, blocks_for(sizes.elements),
           AdaptiveRouting<T>{session.input<T>(0), session.input<i64>(1), session.output<T>(0),
                              sizes, SpatialMap(call).transposed});
  });
}

const Launcher launchers[] = {{"adaptive_max", launch_pooling},
                              {"adaptive_max_routing", launch_routing}};

}  // namespace
}  // namespace po::cuda
#endif
