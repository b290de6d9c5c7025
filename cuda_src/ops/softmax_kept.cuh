// A float32 row that its team keeps in registers.
//
// The row is cut into stripes, of four classes for each member. A thread's last slot holds its
// share of the last stripe, the only one that may be short, so that no other needs a bounds check.
#pragma once

#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/softmax_team.cuh"
#include "cuda_src/ops/whole_packs.cuh"

namespace po::cuda {

struct KeptRow : TeamRow<float, kThreads, KeptRow> {
  using Slots = Pack<float, 4>[kKeptPacks];
  static constexpr int kLast = kKeptPacks - 1;
  // With kAcross, the tile has a line for each of a thread's values. The padding puts the lines
  // that a quarter of a warp writes in different banks.
  static constexpr int kLine = kThreads + 8, kTile = 4 * kKeptPacks * kLine;

  PO_DEVICE KeptRow(const TeamRow& base, RowLayout layout, float* tile)
      : TeamRow(base),
        layout(layout),
        tile(tile),
        classes(work.classes),
        full((classes - 1) >> (work.team_bits + 2)),
        in_last(classes - 4 * (full * team.size + team.member)) {
    const int pack = int(label) >> 2, stripe = pack >> work.team_bits;
    const int slot = stripe == full ? kLast : stripe;
    label_at = (pack & (team.size - 1)) == team.member ? 4 * slot + (int(label) & 3) : -1;
  }

  PO_DEVICE float first(int at) const { return firsts[at / 4].at[at % 4]; }
  PO_DEVICE float second(int at) const { return seconds[at / 4].at[at % 4]; }
  PO_DEVICE float written(int at) const { return results[at / 4].at[at % 4]; }
  PO_DEVICE void write(int at, float value) const { results[at / 4].at[at % 4] = value; }
  PO_DEVICE bool is_label(int at) const { return at == label_at; }

  template <class F>
  PO_DEVICE void each(const F& f) const {
    each_slot([&](int slot, int) {
      PO_EACH(k, 4) {
        if (slot == kLast && k >= in_last) break;
        f(4 * slot + k);
      }
    });
  }

  PO_DEVICE void load() {
    with_route([&](const auto& route) {
      read(route, work.first, firsts);
      if (work.second) read(route, work.second, seconds);
    });
  }

  PO_DEVICE void store() {
    with_route([&](const auto& route) { write_out(route); });
  }

 private:
  // The packs that a thread moves between memory and the tile. With kWholePacks they are its own
  // values, and need no tile.
  template <RowLayout kLayout>
  struct Route {
    i64 start;  // In memory.
    int step, packs;
    int in_tile, tile_step;
    // Where its own values are in the tile: the first, the next stripe's, and the next class's.
    int own, own_step, own_apart;
    // With kRagged, the array may end within a pack. Its elements then go one to a thread.
    int loose = -1;
  };

  template <class F>
  PO_DEVICE void with_route(const F& f) const {
    const int thread = threadIdx.x, stripe = 4 * team.size;
    if (layout == RowLayout::kWholePacks) {
      f(Route<RowLayout::kWholePacks>{origin + 4 * team.member, stripe,
                                      real ? full + (in_last > 0) : 0});
    } else if (layout == RowLayout::kRagged) {
      const int first_row = blockIdx.x * team.teams;
      const int size = lesser(team.teams, int(work.rows) - first_row) * classes;
      const int packs = unsigned(size / 4 - thread + kThreads - 1) / kThreads;
      f(Route<RowLayout::kRagged>{i64(first_row) * classes + 4 * thread, 4 * kThreads, packs,
                                  4 * thread, 4 * kThreads, team.own * classes + 4 * team.member,
                                  stripe, 1, thread < (size & 3) ? (size & ~3) + thread : -1});
    } else {
      // Four threads with neighbouring rows each move one class of all four.
      const int k = thread & 3;
      f(Route<RowLayout::kAcross>{origin - k + i64(4 * team.member + k) * int(stride),
                                  stripe * int(stride), real ? full + (in_last > k) : 0,
                                  k * kLine + thread - k, 4 * kLine, thread, 4 * kLine, kLine});
    }
  }

  // Calls f(slot, stripe).
  template <class F>
  PO_DEVICE void each_slot(const F& f) const {
#pragma unroll
    for (int slot = 0; slot < kLast; ++slot) {
      if (slot == full) break;
      f(slot, slot);
    }
    f(kLast, full);
  }

  // Calls f(slot, address) for the packs that this thread moves.
  template <RowLayout kLayout, class T, class F>
  PO_DEVICE void each_pack(const Route<kLayout>& route, T* array, const F& f) const {
    const int before_last = lesser(route.packs, full);
    T* const first = array + route.start;
#pragma unroll
    for (int slot = 0; slot < kLast; ++slot) {
      if (slot < before_last) f(slot, first + i64(slot) * route.step);
    }
    if (full < route.packs) f(kLast, first + i64(full) * route.step);
  }

  template <RowLayout kLayout>
  PO_DEVICE void read(const Route<kLayout>& route, const float* array, Slots& slots) const {
    each_pack(route, array, [&](int slot, const float* from) { slots[slot] = load_pack<4>(from); });
    if constexpr (kLayout != RowLayout::kWholePacks) {
      each_slot([&](int slot, int stripe) {
        store_pack(tile + route.in_tile + stripe * route.tile_step, slots[slot]);
      });
      if constexpr (kLayout == RowLayout::kRagged) {
        __syncthreads();
        if (route.loose >= 0) tile[route.loose] = array[route.start - route.in_tile + route.loose];
      }
      __syncthreads();
      each_slot([&](int slot, int stripe) {
        const float* own = tile + route.own + stripe * route.own_step;
        PO_EACH(k, 4) slots[slot].at[k] = own[k * route.own_apart];
      });
      __syncthreads();
    }
  }

  template <RowLayout kLayout>
  PO_DEVICE void write_out(const Route<kLayout>& route) {
    if constexpr (kLayout != RowLayout::kWholePacks) {
      each_slot([&](int slot, int stripe) {
        float* own = tile + route.own + stripe * route.own_step;
        PO_EACH(k, 4) {
          if (slot < kLast || k < in_last) own[k * route.own_apart] = results[slot].at[k];
        }
      });
      __syncthreads();
      if (route.loose >= 0)
        work.result[route.start - route.in_tile + route.loose] = tile[route.loose];
      each_slot([&](int slot, int stripe) {
        results[slot] = load_pack<4>(tile + route.in_tile + stripe * route.tile_step);
      });
    }
    each_pack(route, work.result, [&](int slot, float* to) { store_output(to, results[slot]); });
  }

  const RowLayout layout;
  float* const tile;
  const int classes;
  const int full;     // The stripes before the last.
  const int in_last;  // The classes from this thread's first in the last stripe to the row's end.
  int label_at;
  Slots firsts, seconds;
  mutable Slots results;
};

}  // namespace po::cuda
