// Making a table of taps can take longer than applying it, and a loop needs the same few again.
#pragma once

#include <map>
#include <memory>

#include "common_src/error.h"

namespace po::resample {

// make(), or what it gave this thread for the same key. Each Make has a store of its own, which
// starts afresh when the tables' bytes() pass a bound.
template <class Key, class Make>
auto recent(const Key& key, const Make& make) {
  using Table = decltype(make());
  constexpr i64 kMostBytes = 8 << 20;
  thread_local std::map<Key, std::shared_ptr<const Table>> tables;
  thread_local i64 held = 0;
  if (const auto found = tables.find(key); found != tables.end()) return found->second;
  const auto table = std::make_shared<const Table>(make());
  const i64 bytes = sizeof(Table) + table->bytes();
  if (bytes > kMostBytes) return table;
  if (held + bytes > kMostBytes) tables.clear(), held = 0;
  tables[key] = table, held += bytes;
  return table;
}

}  // namespace po::resample
