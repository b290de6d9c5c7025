// Softmax and cross-entropy: how rows are divided among vectors and threads.
//
// The data is (outer, classes, inner). A long row fills vectors by itself. Otherwise each lane
// takes a row of its own. Many classes that lie far apart are first copied into a tile in
// [class][row] order: those of an image are often a power of two apart, and would all fall in one
// set of the cache.
#include "cpu_src/operation.h"
#include "cpu_src/ops/softmax/rows.h"
#include "cpu_src/runtime/processor.h"

namespace po::softmax {
namespace {

// A staged tile should fit in L1, but may grow towards L2 to read long stretches of memory.
constexpr i64 kTileBytes = 24 << 10, kMostTileBytes = 256 << 10, kStretchBytes = 1 << 10;
// Below this many vectors in a row, reducing across lanes costs more than transposing.
constexpr i64 kLeastVectorsAlong = 4;
// Classes need no staging if they are this few, this near each other, or this small together.
constexpr i64 kFewClasses = 8, kNearBytes = 256, kSmallBytes = 8 << 10;
// A label in a vector is a float, which counts exactly up to this.
constexpr i64 kMostClassesAcross = 1 << 24;

template <class T>
class Pass {
 public:
  Pass(const po_call& call, const Params& params)
      : formula_(params.formula),
        view_(params.view(call.inputs[0])),
        labelling_(params.labelling<T>(view_.channels)),
        first_(call, 0),
        second_(call, has_second(formula_) ? 1 : call.n_inputs),
        upstream_(call, 2),
        labels_(call, has_labels(formula_) ? 1 : call.n_inputs),
        result_(output_data<T>(call, 0)),
        loss_(gives_loss(formula_) ? result_
              : call.n_outputs > 1 ? output_data<T>(call, 1)
                                   : nullptr) {}

  void run() const {
    const i64 outer = view_.outer, classes = view_.channels, inner = view_.inner;
    if (classes == 0) return void(std::fill_n(loss_, outer * inner, 0));
    const bool long_rows = classes >= kLeastVectorsAlong * kLanes<T> && inner < kLanes<T>;
    const bool in_place = fills_vectors_in_place(long_rows);
    const bool along = !in_place && (long_rows || classes > kMostClassesAcross);
    // A tile is some of one `outer`'s rows, or all the rows of several.
    const i64 unit = along ? 1 : kLanes<T>;
    const i64 wanted = inner < kLanes<T> ? 0 : std::min(classes, kMostTileBytes) * kStretchBytes;
    const i64 bytes = std::clamp(wanted, kTileBytes, kMostTileBytes);
    const i64 most = std::max<i64>(bytes / sizeof(T) / classes / unit, 1) * unit;
    const i64 width = std::min(inner, most), height = std::min(outer, most / width);
    const i64 columns = ceil_div(inner, width), rows = round_up(width * height, unit);
    // An odd number of vectors, to spread the classes over the cache's sets.
    const i64 pitch = along ? rows : (rows / unit | 1) * unit;
    const bool staged = !along || inner > 1;
    // An output that no cache would keep is made a row at a time, and written past them.
    const double row_bytes = classes * sizeof(T);
    const bool streamed = !gives_loss(formula_) && outer * row_bytes > 20 * cache_bytes() &&
                          row_bytes >= 8192 && row_bytes <= cache_bytes() / 4;
    const int threads = threads_for(1.0 * outer * classes * inner);
    PerThread<Buffer<T>> workspaces(threads);
    parallel_for(ceil_div(outer, height) * columns, threads, [&](i64 task, int thread) {
      const Range some = piece(task / columns, height, outer);
      if (!staged) {
        T* const row = streamed ? workspaces.get(thread, classes).get() : nullptr;
        for (i64 o = some.begin; o < some.end; ++o) {
          Arrays<T> arrays = in_memory(o * classes);
          if (row) arrays.result = row;
          run_along(arrays, o);
          if (row) copy_past_cache(result_ + o * classes, row, classes);
        }
        return;
      }
      const Range part = piece(task % columns, width, inner);
      if (in_place) return run_in_place(some, part);
      run_tile(some, part, along, pitch, workspaces.get(thread, 2 * classes * pitch).get());
    });
  }

 private:
  Arrays<T> in_memory(i64 offset) const {
    return {first_.get() + offset, second_.get() ? second_.get() + offset : nullptr,
            gives_loss(formula_) ? nullptr : result_ + offset};
  }

  void run_along(const Arrays<T>& arrays, i64 row) const {
    const i64 label = labels_.get() ? labels_.get()[row] : 0;
    if (labelling_.ignores(label)) {
      if (loss_) loss_[row] = 0;
      if (!gives_loss(formula_)) std::fill_n(arrays.result, view_.channels, 0);
      return;
    }
    compute_row(formula_, Along<T>{{},
                                   arrays,
                                   view_.channels,
                                   label,
                                   labelling_,
                                   upstream_.get() ? upstream_.get() + row : nullptr,
                                   loss_ ? loss_ + row : nullptr});
  }

  bool fills_vectors_in_place(bool long_rows) const {
    const i64 classes = view_.channels, inner = view_.inner, apart = inner * sizeof(T);
    if (classes > kMostClassesAcross || inner == 1) return false;
    if (long_rows) return 2 * inner >= kLanes<T>;
    // A tile has no idle lanes, so is better where a last vector would have many.
    if (4 * inner < 3 * round_up(inner, kLanes<T>) && classes * apart <= kSmallBytes) return false;
    return classes <= kFewClasses || apart <= kNearBytes || classes * apart <= kSmallBytes;
  }

  // `ahead` is where the memory is asked for next, so that it is not idle meanwhile.
  void run_across(const Arrays<T>& arrays, i64 pitch, Range rows, const Arrays<T>& ahead) const {
    const i64 classes = view_.channels, inner = view_.inner;
    const auto at = [&](auto* pointer) { return pointer ? pointer + rows.begin : nullptr; };
    const Rows<T> all{arrays,     rows.size(),         classes,  pitch, at(labels_.get()),
                      labelling_, at(upstream_.get()), at(loss_)};
    compute_rows(formula_, all, [=](i64 r) {
      for (i64 c = 0; ahead.first && r * sizeof(T) % kCacheLine == 0 && c < classes; ++c) {
        __builtin_prefetch(ahead.first + c * inner + r, 0, 2);
        if (ahead.second) __builtin_prefetch(ahead.second + c * inner + r, 0, 2);
        if (ahead.result) __builtin_prefetch(ahead.result + c * inner + r, 1, 2);
      }
    });
  }

  void run_in_place(Range outer, Range inner) const {
    const i64 slab = view_.channels * view_.inner;
    const bool small = slab * i64{sizeof(T)} <= kSmallBytes;
    for (i64 o = outer.begin; o < outer.end; ++o) {
      const i64 row = o * view_.inner + inner.begin, offset = o * slab + inner.begin;
      run_across(in_memory(offset), view_.inner, {row, row + inner.size()},
                 small && o + 1 < view_.outer ? in_memory(offset + slab) : Arrays<T>{});
    }
  }

  void run_tile(Range outer, Range inner, bool along, i64 pitch, T* workspace) const {
    const i64 classes = view_.channels, rows = outer.size() * inner.size();
    const i64 first_row = outer.begin * view_.inner + inner.begin;
    const i64 row_step = along ? classes : 1, class_step = along ? 1 : pitch;
    const Arrays<T> whole = in_memory(outer.begin * classes * view_.inner + inner.begin);
    T *const first = workspace, *const second = first + classes * pitch;
    // No formula reads `first` at a place after it has written there.
    T* const result = first;
    const CopyAxis axes[] = {{outer.size(), inner.size() * row_step, classes * view_.inner},
                             {classes, class_step, view_.inner},
                             {inner.size(), row_step, 1}};
    copy_strided(first, whole.first, axes, 3);
    if (whole.second) copy_strided(second, whole.second, axes, 3);

    for (i64 r = 0; along && r < rows; ++r) {
      run_along({first + r * classes, second + r * classes, result + r * classes}, first_row + r);
    }
    if (!along) {
      // This tile's output, and the next one's inputs.
      const Arrays<T> ahead{whole.first + rows, whole.second ? whole.second + rows : nullptr,
                            whole.result};
      run_across({first, second, result}, pitch, {first_row, first_row + rows},
                 outer.size() == 1 ? ahead : Arrays<T>{});
    }
    if (whole.result) copy_back(result, whole.result, axes, 3);
  }

  const Formula formula_;
  const ChannelView view_;
  const Labelling<T> labelling_;
  const Contiguous<T> first_, second_, upstream_;
  const Contiguous<i64> labels_;
  T *const result_, *const loss_;
};

const CpuKernel kernel("softmax", [](const po_call& call) {
  with_float_type(call.inputs[0],
                  [&](auto zero) { Pass<decltype(zero)>(call, Params(call)).run(); });
});

}  // namespace
}  // namespace po::softmax
