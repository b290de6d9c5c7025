// The gradient of max pooling, and its adjoint: values move between the outputs and the
// places of their maxima. A task of the gradient owns a band of the input, clears it, and
// adds those outputs that fall into it while it is still in cache.
#include <cstring>

#include "cpu_src/operation.h"
#include "cpu_src/ops/pool/problem.h"

namespace po::pool {
namespace {

// Of a task's input: within L1 if whole planes allow, and enough to hide the task's setup.
constexpr i64 kTaskElements = 8 << 10;

// Tasks take whole planes if they are small, and otherwise bands of the outermost axis.
// Offsets within a plane are unsigned, as a window's start may wrap under enormous padding.
class Router {
 public:
  Router(const Problem& problem, Positions positions)
      : problem_(problem),
        positions_(positions),
        in_(problem, &WindowAxis::in),
        out_(problem, &WindowAxis::out) {
    const Window& w = problem.window;
    while (d_ + 1 < kSpatialAxes && w[d_].in == 1 && w[d_].out == 1 && w[d_].before == 0) ++d_;
    const i64 plane = volume(w, &WindowAxis::in);
    planes_ = problem.channels_last ? problem.planes() : std::max<i64>(kTaskElements / plane, 1);
    // Windows across a border are read by both bands, so a band is several windows long.
    const i64 fitting = 2 * kTaskElements / (plane / axis().in * planes_);
    rows_ = even_piece(axis().in, std::max(fitting, 8 * axis().span()));
    bands_ = ceil_div(axis().in, rows_);
    row_outputs_ = volume(w, &WindowAxis::out) / axis().out;
    if (positions.taps) list_offsets();
  }

  template <class T>
  void scatter(const T* dy, T* dx) const {
    const bool overlap = std::any_of(problem_.window.begin(), problem_.window.end(),
                                     [](auto& axis) { return axis.span() > axis.stride; });
    for_each_task([&](i64 sample, Range planes, i64 band) {
      const Range rows = piece(band, rows_, axis().in);
      const size_t first = rows.begin * in_.strides[d_ + 1],
                   size = rows.size() * in_.strides[d_ + 1];
      // A task has several planes only if it has all their rows, so this is one stretch.
      const size_t cleared = problem_.channels_last || bands_ > 1 ? size : size * planes.size();
      std::memset(dx + sample * in_.strides[0] + planes.begin * in_.plane + first, 0,
                  cleared * sizeof(T));
      const Range outputs = axis().outputs_of(rows) & Range{0, axis().out};
      const auto add = [=](i64 o, i64 plane, size_t offset) {
        if (offset - first < size) dx[plane + offset] += dy[o];
      };
      const auto set = [=](i64 o, i64 plane, size_t offset) {
        if (offset - first < size) dx[plane + offset] = dy[o];
      };
      overlap ? visit(sample, planes, outputs, add) : visit(sample, planes, outputs, set);
    });
  }

  template <class T>
  void gather(const T* x, T* y) const {
    const size_t size = in_.strides[0];
    for_each_task([&](i64 sample, Range planes, i64 band) {
      visit(sample, planes, piece(band, ceil_div(axis().out, bands_), axis().out),
            [=](i64 o, i64 plane, size_t offset) { y[o] = offset < size ? x[plane + offset] : 0; });
    });
  }

 private:
  const WindowAxis& axis() const { return problem_.window[d_]; }

  // Of each tap from its window's start, and of the windows of a band from its first row.
  void list_offsets() {
    const Window& w = problem_.window;
    const auto offset = [&](i64 z, i64 y, i64 x) {
      return size_t(z) * in_.strides[1] + size_t(y) * in_.strides[2] + size_t(x) * in_.strides[3];
    };
    size_t* tap = taps_;
    for_each_in({{{0, w[0].kernel}, {0, w[1].kernel}, {0, w[2].kernel}}}, [&](const i64* t) {
      *tap++ = offset(t[0] * w[0].dilation, t[1] * w[1].dilation, t[2] * w[2].dilation);
    });
    Box box{{{0, w[0].out}, {0, w[1].out}, {0, w[2].out}}};
    box[d_].end = listed_rows_ = std::clamp<i64>(kTaskElements / row_outputs_, 1, axis().out);
    starts_.reserve(listed_rows_ * row_outputs_);
    for_each_in(box, [&](const i64* o) {
      starts_.push_back(offset(w[0].start(o[0]), w[1].start(o[1]), w[2].start(o[2])));
    });
  }

  template <class Body>
  void for_each_task(const Body& body) const {
    const Window& w = problem_.window;
    const double per_plane = 2.0 * volume(w, &WindowAxis::out) + volume(w, &WindowAxis::in) / 4.0;
    const i64 blocks = ceil_div(problem_.planes(), planes_);
    parallel_for(problem_.samples() * blocks * bands_,
                 threads_for(per_plane * problem_.batch * problem_.channels), [&](i64 task, int) {
                   body(task / bands_ / blocks,
                        piece(task / bands_ % blocks, planes_, problem_.planes()), task % bands_);
                 });
  }

  // Calls body(output, start of its plane, offset of its maximum in that plane).
  template <class Body>
  void visit(i64 sample, Range planes, Range rows, const Body& body) const {
    const std::uint8_t* taps = positions_.taps;
    if (!taps) {
      const i64 *indices = positions_.indices, pitch = in_.strides[3];
      return walk(sample, planes, rows,
                  [=](i64 o, i64 plane, i64) { body(o, plane, size_t(indices[o]) * pitch); });
    }
    for (i64 row = rows.begin; row < rows.end; row += listed_rows_) {
      const size_t shift = size_t(row * axis().stride) * in_.strides[d_ + 1];
      const size_t *starts = starts_.data(), *offsets = taps_;
      walk(sample, planes, rows & Range{row, row + listed_rows_},
           [=](i64 o, i64 plane, i64 window) {
             body(o, plane, shift + starts[window] + offsets[taps[o]]);
           });
    }
  }

  template <class Body>
  PO_INLINE void walk(i64 sample, Range planes, Range rows, const Body body) const {
    const i64 windows = rows.size() * row_outputs_, channels = planes.size();
    const i64 base = sample * in_.strides[0], in_plane = in_.plane, out_plane = out_.plane;
    const i64 first = sample * out_.strides[0] + rows.begin * out_.strides[d_ + 1];
    if (problem_.channels_last) {
      for (i64 i = 0; i < windows; ++i) {
        for (i64 c = 0; c < channels; ++c) body(first + i * channels + c, base + c, i);
      }
      return;
    }
    // Neighbouring windows often share a maximum, so two planes take turns: neither's sum
    // then waits for its own last store.
    i64 p = planes.begin;
    for (; p + 2 <= planes.end; p += 2) {
      for (i64 i = 0; i < windows; ++i) {
        body(first + p * out_plane + i, p * in_plane, i);
        body(first + (p + 1) * out_plane + i, (p + 1) * in_plane, i);
      }
    }
    for (i64 i = 0; p < planes.end && i < windows; ++i)
      body(first + p * out_plane + i, p * in_plane, i);
  }

  const Problem& problem_;
  const Positions positions_;
  const Layout in_, out_;
  int d_ = 0;  // The axis of the bands.
  i64 planes_, rows_, bands_, row_outputs_, listed_rows_ = 0;
  size_t taps_[256] = {};
  std::vector<size_t> starts_;
};

}  // namespace

template <class T>
void scatter(const Problem& problem, Positions positions, const T* dy, T* dx) {
  Router(problem, positions).scatter(dy, dx);
}

template <class T>
void gather(const Problem& problem, Positions positions, const T* x, T* y) {
  Router(problem, positions).gather(x, y);
}

template void scatter(const Problem&, Positions, const float*, float*);
template void scatter(const Problem&, Positions, const double*, double*);
template void gather(const Problem&, Positions, const float*, float*);
template void gather(const Problem&, Positions, const double*, double*);

}  // namespace po::pool
