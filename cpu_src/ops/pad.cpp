// Padding and its gradient, a row at a time: the middle is one copy, and the ends follow a table.
// Short rows are not worth that, so a small plane is shuffled as a whole.
#include "common_src/ops/pad.h"

#include "cpu_src/ops/resample/recent.h"
#include "cpu_src/ops/resample/shuffles.h"

namespace po::pad {
namespace {

using resample::kAhead;
using resample::kTaskElements;

// The bounds of a plane that is shuffled.
constexpr i64 kShortRowBytes = 3 * kVectorBytes / 2 + 32, kSmallPlaneBytes = 16 << 10;

template <class T>
PO_INLINE void copy(T* to, const T* from, i64 size) {
  for_each_vector<T>(size, [=](i64 i, auto count) {
    __builtin_prefetch(from + i + kAhead<T>), __builtin_prefetch(to + i + kAhead<T>);
    store(to + i, load(from + i, count), count);
  });
}

template <class T>
PO_INLINE void add(T* to, const T* from, i64 size) {
  for_each_vector<T>(size, [=](i64 i, auto count) {
    store(to + i, load(to + i, count) + load(from + i, count), count);
  });
}

template <class T>
PO_INLINE void clear(T* to, i64 size) {
  for_each_vector<T>(size, [=](i64 i, auto count) { store(to + i, Vec<T>{}, count); });
}

// Where a position of a row's padding is, and where the position that it copies is.
struct End {
  i64 padded, source;
};

template <class T>
class Rows {
 public:
  Rows(const Axis<i64>& x, i64 inner)
      : inner_(inner), before_(x.before * inner), size_(x.in * inner), padded_(x.out * inner) {
    for (i64 e = 0; x.mode != Mode::kZeros && e < x.out - x.in; ++e) {
      const i64 o = e < x.before ? e : e + x.in;
      ends_.push_back({o * inner, x.source(o) * inner});
    }
  }

  PO_INLINE void pad(T* to, const T* from) const {
    copy(to + before_, from, size_);
    if (ends_.empty()) {
      clear(to, before_), clear(to + before_ + size_, padded_ - before_ - size_);
    } else if (inner_ == 1) {
      for (const End& end : ends_) to[end.padded] = from[end.source];
    } else {
      for (const End& end : ends_) copy(to + end.padded, from + end.source, inner_);
    }
  }

  // The gradient. It adds to `to`, unless this is the `first` padded row that copies it.
  PO_INLINE void fold(T* to, const T* from, bool first) const {
    first ? copy(to, from + before_, size_) : add(to, from + before_, size_);
    if (inner_ == 1) {
      for (const End& end : ends_) to[end.source] += from[end.padded];
    } else {
      for (const End& end : ends_) add(to + end.source, from + end.padded, inner_);
    }
  }

 private:
  i64 inner_, before_, size_, padded_;
  std::vector<End> ends_;
};

// For each row of a plane of the output, the rows of the input's plane that it is made of.
struct Sources {
  Sources(const Axis<i64>& z, const Axis<i64>& y, bool transposed) {
    for (i64 k = 0; k < (transposed ? z.in : z.out); ++k) {
      for (i64 j = 0; j < (transposed ? y.in : y.out); ++j) {
        if (transposed) {
          z.for_each_copy(
              k, [&](i64 a) { y.for_each_copy(j, [&](i64 b) { rows.push_back(a * y.out + b); }); });
        } else if (z.source(k) >= 0 && y.source(j) >= 0) {
          rows.push_back(z.source(k) * y.in + y.source(j));
        }
        starts.push_back(rows.size());
      }
    }
  }

  std::vector<i64> starts{0}, rows;
};

template <class T>
auto shuffles_of(const Axis<i64>& z, const Axis<i64>& y, const Axis<i64>& x, i64 inner,
                 bool transposed) {
  const std::array<i64, 12> key{z.in, z.out, z.before, y.in,        y.out, y.before,
                                x.in, x.out, x.before, i64(x.mode), inner, transposed};
  const auto describe = [&](i64 o, const auto& add) {
    const i64 k = z.source(o / x.out / y.out), j = y.source(o / x.out % y.out),
              i = x.source(o % x.out);
    if (k >= 0 && j >= 0 && i >= 0) add((k * y.in + j) * x.in + i, 1);
  };
  return resample::recent(key, [&] {
    const resample::Taps<T> taps(z.in * y.in * x.in, z.out * y.out * x.out, transposed, describe);
    return resample::Shuffles<T>(taps, inner);
  });
}

template <class T>
void run(const po_call& call) {
  const Params params(call);
  const SpatialMap map(call);
  const Contiguous<T> data(call, 0);
  T* const result = output_data<T>(call, 0);
  const Axis<i64> z = params.axis(map, 0), y = params.axis(map, 1), x = params.axis(map, 2);
  const i64 from_width = map.from(2) * map.inner, to_width = map.to(2) * map.inner;
  const i64 from_plane = map.from(0) * map.from(1) * from_width, height = map.to(0) * map.to(1);
  const i64 row_bytes = x.out * map.inner * sizeof(T);
  if (from_plane > 0 && row_bytes <= kShortRowBytes &&
      z.out * y.out * row_bytes <= kSmallPlaneBytes) {
    return shuffles_of<T>(z, y, x, map.inner, map.transposed)->run(result, data.get(), map.planes);
  }

  const Sources sources(z, y, map.transposed);
  const Rows<T> rows(x, map.inner);
  const i64 total = map.planes * height, each = ceil_div(kTaskElements, to_width);
  parallel_for(ceil_div(total, each), threads_for(1.0 * total * to_width), [&](i64 task, int) {
    const Range some = piece(task, each, total);
    const T* plane = data.get() + some.begin / height * from_plane;
    for (i64 r = some.begin, own = r % height; r < some.end; ++r) {
      T* const to = result + r * to_width;
      const i64 first = sources.starts[own], end = sources.starts[own + 1];
      if (first == end) clear(to, to_width);
      for (i64 s = first; s < end; ++s) {
        const T* const from = plane + sources.rows[s] * from_width;
        map.transposed ? rows.fold(to, from, s == first) : rows.pad(to, from);
      }
      if (++own == height) own = 0, plane += from_plane;
    }
  });
}

const CpuKernel kernel("pad", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::pad
