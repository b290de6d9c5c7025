// Weighing the ways to run a small convolution can take longer than running it, and a loop asks
// about the same few problems again and again.
#pragma once

#include <memory>
#include <vector>

#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/runtime/prepared.h"
#include "cpu_src/runtime/processor.h"

namespace po::conv {

using Key = std::array<i64, 13 + 7 * kSpatialAxes>;

inline Key key_of(const Problem& p, Direction direction) {
  const Forced& f = forced();
  Key key{p.batch,          p.groups,      p.in_channels,     p.out_channels, p.flip,
          p.channels_last,  i64(p.method), i64(p.activation), i64(direction), f.cache_bytes,
          f.transform_size, f.shared,      p.constant_weights};
  static_assert(sizeof p.window == 7 * kSpatialAxes * sizeof(i64));
  std::memcpy(&key[13], &p.window, sizeof p.window);
  return key;
}

// For the weights as one method prepares them. `layout` has whatever else decides their places.
template <class T>
Recipe recipe_of(const Problem& p, Direction direction, Method method, Recipe layout = {}) {
  const Key key = key_of(p, direction);
  layout.insert(layout.end(), key.begin(), key.end());
  layout.insert(layout.end(), {i64(method), kVectorBytes, sizeof(T)});
  return layout;
}

// make(), or what it gave this thread for the same problem. Each Make has a table of its own.
template <class Make>
auto remembered(const Problem& p, Direction direction, const Make& make) {
  struct Entry {
    Key key;
    decltype(make()) value;
  };
  constexpr int kBits = 8;
  thread_local std::vector<std::unique_ptr<Entry>> table(1 << kBits);

  const Key key = key_of(p, direction);
  std::uint64_t hash = 0;
  for (const i64 part : key) hash = (hash + part) * 0x9e3779b97f4a7c15;
  std::unique_ptr<Entry>& entry = table[hash >> (64 - kBits)];
  if (!entry || entry->key != key) entry = std::make_unique<Entry>(Entry{key, make()});
  return entry->value;
}

}  // namespace po::conv
