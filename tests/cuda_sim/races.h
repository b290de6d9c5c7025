// Finds two threads that touch one byte with no barrier between them, where either writes.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace sim::races {

// `shared` lists the kernel's __shared__ arrays, of which each block has its own.
void start_launch(const std::vector<std::pair<char*, size_t>>& shared);

// The first race since the launch began, or null.
const char* found();

}  // namespace sim::races
