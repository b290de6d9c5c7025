// Weighing the ways to run a small convolution can take longer than running it, and a loop asks
// about the same few problems again and again.
#pragma once

#include <memory>
#include <vector>

#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/runtime/processor.h"

namespace po::conv {

// make(), or what it gave this thread for the same problem. Each Make has a table of its own.
template <class Make>
auto remembered(const Problem& p, Direction direction, const Make& make) {
  using Key = std::array<i64, 12 + 7 * kSpatialAxes>;
  struct Entry {
    Key key;
    decltype(make()) value;
  };
  constexpr int kBits = 8;
  thread_local std::vector<std::unique_ptr<Entry>> table(1 << kBits);

  const Forced& f = forced();
  Key key{p.batch,        p.groups,        p.in_channels,    p.out_channels,
          p.flip,         p.channels_last, i64(p.method),    i64(p.activation),
          i64(direction), f.cache_bytes,   f.transform_size, f.shared};
  static_assert(sizeof p.window == 7 * kSpatialAxes * sizeof(i64));
  std::memcpy(&key[12], &p.window, sizeof p.window);
  std::uint64_t hash = 0;
  for (const i64 part : key) hash = (hash + part) * 0x9e3779b97f4a7c15;
  std::unique_ptr<Entry>& entry = table[hash >> (64 - kBits)];
  if (!entry || entry->key != key) entry = std::make_unique<Entry>(Entry{key, make()});
  return entry->value;
}

}  // namespace po::conv
