// A block copies a few whole planes of float32 to shared memory, and works on them there. They are
// one stretch of memory, so the loads are 16 bytes wide whatever the length of a row.
#pragma once

#include "cuda_src/device/kernel.h"

namespace po::cuda {

// Few threads with many elements each, since finding its place costs a thread about as much as
// several elements.
inline constexpr int kPlaneThreads = 64;

struct StagedPlanes {
  i64 count;
  int per_block;
  int from_size, to_size;  // Of a plane that is read, and of one that is written.
  int staged_words;        // The start of shared memory, which holds those that are read.
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/common.cuh"

namespace po::cuda {

template <int kUnroll = 1, class Body>
PO_DEVICE void for_each_in_block(int count, const Body& body) {
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < count; i += kPlaneThreads) body(i);
}

// How many elements an address lies past the start of a pack.
template <class T>
PO_DEVICE int phase_of(const T* address) {
  return reinterpret_cast<unsigned long>(address) / sizeof(T) % kPack<T>;
}

// The whole block copies between two addresses that have this phase.
template <class T>
PO_DEVICE void copy_in_packs(T* to, const T* from, int count, int phase) {
  constexpr unsigned N = kPack<T>, kInFlight = 8;
  const int t = threadIdx.x, head = lesser<int>((N - phase) % N, count), packs = (count - head) / N;
  const int loose = t < head ? t : t + packs * N;
  if (loose < count) to[loose] = from[loose];
#pragma unroll 1
  for (int first = t; first < packs; first += kInFlight * kPlaneThreads) {
    Pack<T, N> values[kInFlight];
    const unsigned at = head + first * N;
#pragma unroll
    for (int k = 0; k < int(kInFlight); ++k) {
      if (k * kPlaneThreads < packs - first)
        values[k] = load_pack<N>(from + at + k * kPlaneThreads * N);
    }
#pragma unroll
    for (int k = 0; k < int(kInFlight); ++k) {
      if (k * kPlaneThreads < packs - first) store_pack(to + at + k * kPlaneThreads * N, values[k]);
    }
  }
}

// Copies to aligned `room`, and returns where the values start. They are ready after a barrier.
template <class T>
PO_DEVICE T* stage(T* room, const T* from, int count) {
  T* const staged = room + phase_of(from);
  copy_in_packs(staged, from, count, phase_of(from));
  return staged;
}

// This block's planes.
struct BlockPlanes {
  PO_DEVICE explicit BlockPlanes(const StagedPlanes& all)
      : all(all),
        first(i64(blockIdx.x) * all.per_block),
        count(lesser<i64>(all.count - first, all.per_block)) {}

  PO_DEVICE float* stage(const float* array) const {
    return cuda::stage(dynamic_shared<float>(), array + first * all.from_size,
                       count * all.from_size);
  }

  template <class T>
  PO_DEVICE T* after_staged() const {
    return reinterpret_cast<T*>(dynamic_shared<float>() + all.staged_words);
  }

  const StagedPlanes& all;
  i64 first;
  int count;
};

}  // namespace po::cuda
#endif

#ifndef __CUDACC_RTC__
#include "common_src/ops/spatial_map.h"
#include "cuda_src/ops/team_sum.h"

namespace po::cuda {

// Every card gives a block 48 KB.
inline constexpr int kMostStagedWords = 12 * 1024;

// With room for any phase, and rounded to whole packs.
inline int words_to_stage(int words) { return ceil_div(words + 3, 4) * 4; }

// Whether the planes are of float32, and one of either side fits in shared memory.
inline bool may_be_staged(const po_call& call, const SpatialMap& map) {
  const auto fits = [](const i64(&sizes)[kSpatialAxes]) {
    const i64 size = sizes[0] * sizes[1] * sizes[2];
    return size > 0 && size <= kMostStagedWords - kPack<float>;
  };
  return call.inputs[0].dtype == kDtype<float> && map.inner == 1 && fits(map.in) && fits(map.out) &&
         !overrides.wide;
}

// A block takes about 4096 elements, and if they fit a multiple of `at_once` planes.
inline StagedPlanes staged_planes(const SpatialMap& map, int at_once = 1) {
  const int from = map.from(0) * map.from(1) * map.from(2), to = map.to(0) * map.to(1) * map.to(2);
  const int wanted = std::max(4096 / std::max(from, to) / at_once, 1) * at_once;
  const int per_block = std::min(wanted, (kMostStagedWords - kPack<float>) / from);
  return {map.planes, per_block, from, to, words_to_stage(per_block * from)};
}

// How many threads should take turns at each of some positions, so that few of a block's are idle.
inline int groups_for(int positions) {
  int groups = 1;
  while (8 * positions * groups < 7 * kPlaneThreads * ceil_div(positions * groups, kPlaneThreads)) {
    ++groups;
  }
  return groups;
}

// For a team that goes through a staged plane. Single threads would all start in a few banks.
inline int team_bits_for(int size) {
  return std::max(bits_for(size / 4, 4), bits_for(size / 64, kWarp));
}

template <class Argument>
void launch_staged(Session& session, int shared_words, const Argument& argument) {
  Launch how = one_block_each(session, ceil_div(argument.planes.count, argument.planes.per_block));
  how.block.x = kPlaneThreads, how.shared_bytes = shared_words * sizeof(float);
  launch(session, how, argument);
}

}  // namespace po::cuda
#endif
