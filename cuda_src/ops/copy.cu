// Makes an array with any strides contiguous.
#include "cuda_src/operation.h"

namespace po::cuda {

// What a thread moves.
enum class CopyPiece {
  kItem,    // One item, of up to 16 bytes.
  kSpread,  // Four words that are `from_apart` apart, to one pack.
  kSquare   // Four packs `from_apart` apart, transposed, to four `to_apart` apart.
};

struct Gather {
  PO_KERNEL("copy.cu", gather_elements);
  char* to;
  const char* from;
  i64 pieces, from_apart, to_apart;  // Distances are in bytes.
  CopyPiece piece;
  int item_size, rank;
  // From the axis that neighbouring threads go along, for as many as NumPy allows.
  Divisor<i64> sizes[64];
  i64 from_strides[64], to_strides[64];
  // Where an int can number the pieces, these divide in fewer instructions.
  bool is_narrow;
  Divisor<int> narrow_sizes[64];
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/unroll.cuh"

namespace po::cuda {

PO_DEVICE void move_piece(const Gather& a, char* to, const char* from) {
  const auto source = [&](int k) { return reinterpret_cast<const int*>(from + k * a.from_apart); };
  const auto move = [&](auto item) {
    using T = decltype(item);
    *reinterpret_cast<T*>(to) = *reinterpret_cast<const T*>(from);
  };
  Pack<int, 4> words, square[4];
  if (a.piece == CopyPiece::kSquare) {
    PO_EACH(k, 4) square[k] = load_pack<4>(source(k));
    PO_EACH(line, 4) {
      PO_EACH(k, 4) words.at[k] = square[k].at[line];
      store_pack(reinterpret_cast<int*>(to + line * a.to_apart), words);
    }
  } else if (a.piece == CopyPiece::kSpread) {
    PO_EACH(k, 4) words.at[k] = *source(k);
    store_pack(reinterpret_cast<int*>(to), words);
  } else if (a.item_size == 16) {
    store_pack(reinterpret_cast<int*>(to), load_pack<4>(source(0)));
  } else {
    a.item_size == 4   ? move(0)
    : a.item_size == 8 ? move(i64{})
    : a.item_size == 2 ? move(short{})
                       : move(char{});
  }
}

template <class I>
PO_DEVICE void move_pieces(const Gather& a, const Divisor<I>* sizes) {
  for_each_index(I(a.pieces), [&](I rest) {
    i64 to = 0, from = 0;
    const auto advance = [&](int d, Unsigned<I> by) {
      to += by * a.to_strides[d], from += by * a.from_strides[d];
    };
#pragma unroll 1
    for (int d = 0; d < a.rank - 1; ++d) advance(d, peel(rest, sizes[d]));
    advance(a.rank - 1, rest);
    move_piece(a, a.to + to, a.from + from);
  });
}

__global__ void __launch_bounds__(kThreads) gather_elements(const __grid_constant__ Gather a) {
  a.is_narrow ? move_pieces(a, a.narrow_sizes) : move_pieces(a, a.sizes);
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

using Axes = std::vector<CopyAxis>;

// At least one axis, from the innermost, with strides in bytes.
Axes merged(const CopyAxis* given, int count, int item_size) {
  Axes axes;
  i64 bytes = item_size;
  for (int d = count - 1; d >= 0; bytes *= given[d--].size) {
    const i64 size = given[d].size, stride = given[d].from_stride * item_size;
    if (size == 1) continue;
    if (!axes.empty() && stride == axes.back().size * axes.back().from_stride) {
      axes.back().size *= size;
    } else {
      axes.push_back({size, bytes, stride});
    }
  }
  return axes.empty() ? Axes{{1, item_size, item_size}} : axes;
}

// Leaves an axis the steps between groups of `count` elements.
void group(CopyAxis& axis, int count) {
  axis = {axis.size / count, axis.to_stride * count, axis.from_stride * count};
}

// The axis along which the source can be loaded in packs, if there is one.
Axes::iterator packed_axis(Axes& axes, const Gather& a) {
  const auto is_ragged = [](const CopyAxis& axis) { return axis.from_stride % 16 != 0; };
  const auto axis = std::find_if(axes.begin(), axes.end(), is_ragged);
  const bool fits = axis != axes.end() && axis->from_stride == a.item_size &&
                    axis->size * a.item_size % 16 == 0 && are_aligned(a.from);
  return fits && std::none_of(axis + 1, axes.end(), is_ragged) ? axis : axes.end();
}

// Chooses the largest piece that the layout allows, and leaves `axes` the steps between pieces.
void choose_piece(Axes& axes, Gather& a) {
  if (!are_aligned(a.to) || axes[0].size * a.item_size % 16) return;
  const auto packed = packed_axis(axes, a);
  if (packed == axes.begin()) {
    group(axes[0], 16 / a.item_size);
    a.item_size = 16;
    return;
  }
  if (a.item_size != 4) return;
  a.piece = CopyPiece::kSpread, a.from_apart = axes[0].from_stride;
  group(axes[0], 4);
  if (packed == axes.end()) return;
  a.piece = CopyPiece::kSquare, a.to_apart = packed->to_stride;
  group(*packed, 4);
  if (packed->size % 2) return;
  // Two neighbouring threads then load the halves of one sector.
  const CopyAxis pair{2, packed->to_stride, packed->from_stride};
  group(*packed, 2);
  axes.insert(axes.begin(), pair);
}

}  // namespace

void gather(Session& session, void* to, const void* from, int item_size, const CopyAxis* given,
            int count) {
  Gather a{};
  a.to = static_cast<char*>(to), a.from = static_cast<const char*>(from);
  a.pieces = 1, a.item_size = item_size;
  Axes axes = merged(given, count, item_size);
  choose_piece(axes, a);
  for (const CopyAxis& axis : axes) {
    a.pieces *= axis.size;
    a.sizes[a.rank] = divisor<i64>(axis.size), a.narrow_sizes[a.rank] = divisor<int>(axis.size);
    a.from_strides[a.rank] = axis.from_stride, a.to_strides[a.rank++] = axis.to_stride;
  }
  a.is_narrow = a.pieces < 1 << 30 && !overrides.wide;
  launch(session, blocks_for(a.pieces), a);
}

}  // namespace po::cuda
#endif
