// The sizes of attention's tiles.
#pragma once

namespace po::cuda::attention_tile {

// A thread has kOwn x kOwn elements of a tile, which are kDown rows and kAcross columns apart.
inline constexpr int kOwn = 4, kDown = 8, kAcross = 16;
inline constexpr int kRows = kOwn * kDown, kColumns = kOwn * kAcross, kTeam = kDown * kAcross;

}  // namespace po::cuda::attention_tile
