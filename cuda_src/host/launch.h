// What a launcher needs.
#pragma once

#include <typeinfo>

#include "cuda_src/device/kernel.h"
#include "cuda_src/host/session.h"

namespace po::cuda {

// A sum is split until there are about this many blocks. A constant, not the card's size, so
// that the order of the sums depends on the shapes alone.
inline constexpr i64 kEnoughBlocks = 1024;

template <class Argument>
inline DeviceKernel kernel_of{Argument::kFile, Argument::kFunction, typeid(Argument).name(),
                              sizeof(Argument)};

// Starts the kernel that takes this struct.
template <class Argument>
void launch(Session& session, const Launch& how, const Argument& argument) {
  static_assert(sizeof(Argument) <= 4096, "more than every card takes");
  session.launch(kernel_of<Argument>, how, &argument);
}

// The same for a kernel that loops over at most `blocks` blocks of kThreads threads.
template <class Argument>
void launch(Session& session, i64 blocks, const Argument& argument) {
  launch(session, session.looping(blocks), argument);
}

inline i64 blocks_for(i64 threads) { return ceil_div(threads, kThreads); }

// Whether a full Pack can be loaded at each of these addresses. A null pointer passes.
template <class... T>
bool are_aligned(const T*... pointers) {
  return ((reinterpret_cast<size_t>(pointers) | ...) % 16) == 0;
}

// A `width` for column_sum, when neighbouring channels are neighbours in memory.
inline int columns_for(i64 channels) {
  int width = 1;
  while (width < kWarp && width < channels) width *= 2;
  return width;
}

// Granlund and Montgomery's method. Nothing is divided by the size of an empty axis.
template <class I>
Divisor<I> divisor(i64 value) {
  using Wide = unsigned __int128;
  const Wide d = std::max<i64>(value, 1);
  int shift = 0;
  while ((Wide{1} << shift) < d) ++shift;
  const Wide multiplier = (((Wide{1} << shift) - d) << (8 * sizeof(I))) / d + 1;
  return {static_cast<I>(value), static_cast<Unsigned<I>>(multiplier), shift};
}

}  // namespace po::cuda
