// Takes a block of the source or the target to its spectrum, and back.
//
// One vector of channels at a time is staged, and then transformed along z, y and x in turn. A tile
// has n points on an axis, and the next tile starts m positions further on.
//
//   staged_                planes_               rows_              spectrum
//   [sample][z][y][x] -z-> [n_z][y][x]     -y->  [n_y][x]     -x->  [n_z][n_y][n_x][tile]
//   the whole block        a layer of tiles      a row of tiles     the whole block
//
// The passes along z and y run over whole planes and rows, so tiles that overlap share that work.
// The way back makes the same passes in the opposite order. An axis with one point needs no pass.
#pragma once

#include "cpu_src/ops/conv/staging.h"
#include "cpu_src/ops/conv/winograd/plan.h"
#include "cpu_src/ops/conv/winograd/transforms.h"

namespace po::conv::winograd_parts {

// Each thread has its own.
template <class T>
class DataSpectra {
 public:
  DataSpectra(const Plan& plan, Kind kind)
      : plan_(plan),
        is_source_(kind == Kind::kInterpolate),
        layout_(is_source_ ? plan.source : plan.target),
        slabs_(is_source_ ? plan.sources : plan.targets),
        grid_(plan.tiles, plan.block),
        step_(plan.point_step(plan.block_rows(), slabs_.width)) {
    Extent most;
    for (int d = 0; d < 4; ++d) {
      most[d] = plan.block[d] * plan.m[d] + halo(d);
      real_[d] = is_source_ ? plan.used(d) : Range{0, layout_.size[d]};
      passes_[d] = pass_for<T>(kind, plan.n[d], plan.m[d]);
    }
    staged_ = Buffer<T>(elements(most) * lanes);
    planes_ = Buffer<T>(plan.n[1] * most[2] * most[3] * lanes);
    rows_ = Buffer<T>(plan.n[2] * most[3] * lanes);
  }

  i64 rows(i64 block) const {
    const Box box = grid_[block];
    return box[0].size() * box[1].size() * box[2].size() * box[3].size();
  }

  // Chooses the block for the calls below. Returns its rows, which are its tiles.
  i64 aim(i64 block) {
    const Box box = box_of(block);
    for (int d = 0; d < 4; ++d) count_[d] = (box[d].size() - halo(d)) / plan_.m[d];
    staging_.aim(layout_, box, real_);
    staging_.pad(staged_.get());
    return rows(block);
  }

  void make(T* spectrum, const T* array, i64 group, i64 slab) {
    const Range channels = slabs_[slab];
    for (i64 c = channels.begin; c < channels.end; c += lanes, spectrum += lanes) {
      staging_.read(staged_.get(), array + group * layout_.group + c * layout_.channel,
                    std::min<i64>(lanes, channels.end - c));
      transform<Way::kToSpectrum>(spectrum);
    }
  }

  void recover(T* spectrum, T* array, const T* bias, i64 group, i64 slab) {
    const Range channels = slabs_[slab];
    for (i64 c = channels.begin; c < channels.end; c += lanes, spectrum += lanes) {
      const int count = std::min<i64>(lanes, channels.end - c);
      const Vec<T> offset = bias ? load(bias + group * slabs_.channels + c, count) : Vec<T>{};
      transform<Way::kBack>(spectrum);
      staging_.write(
          staged_.get(), array + group * layout_.group + c * layout_.channel, count,
          [=, kind = plan_.activation](Vec<T> v) { return activate<T>(v + offset, kind); });
    }
  }

 private:
  static constexpr i64 lanes = kLanes<T>;

  i64 halo(int d) const { return is_source_ ? plan_.kernel[d] - 1 : 0; }

  Box box_of(i64 block) const {
    Box box = grid_[block];
    for (int d = 0; d < 4; ++d) {
      const i64 first = box[d].begin * plan_.m[d] - (is_source_ ? plan_.before[d] : 0);
      box[d] = {first, first + box[d].size() * plan_.m[d] + halo(d)};
    }
    return box;
  }

  template <Way kWay>
  void transform(T* spectrum) {
    const Extent& strides = staging_.strides();
    const i64 layer_size = count_[2] * count_[3] * slabs_.width;
    for (i64 sample = 0; sample < count_[0]; ++sample) {
      for (i64 z = 0; z < count_[1]; ++z, spectrum += layer_size) {
        T* const data = staged_.get() + sample * strides[0] + z * plan_.m[1] * strides[1];
        transform_layer<kWay>(data, spectrum);
      }
    }
  }

  // The tiles that share their sample and their z.
  template <Way kWay>
  void transform_layer(T* data, T* spectrum) {
    const i64 plane = staging_.strides()[1], row = staging_.strides()[2];
    T* const planes = plan_.n[1] > 1 ? planes_.get() : data;
    if (kWay == Way::kToSpectrum) pass_over_slices<kWay>(1, data, planes, plane);
    for (i64 point = 0; point < plan_.n[1]; ++point) {
      for (i64 y = 0; y < count_[2]; ++y) {
        transform_row<kWay>(
            planes + point * plane + y * plan_.m[2] * row,
            spectrum + point * plan_.n[2] * plan_.n[3] * step_ + y * count_[3] * slabs_.width);
      }
    }
    if (kWay == Way::kBack) pass_over_slices<kWay>(1, data, planes, plane);
  }

  // The tiles that also share their y, at one of z's points.
  template <Way kWay>
  void transform_row(T* data, T* spectrum) {
    const i64 row = staging_.strides()[2];
    T* const rows = plan_.n[2] > 1 ? rows_.get() : data;
    if (kWay == Way::kToSpectrum) pass_over_slices<kWay>(2, data, rows, row);
    const Loop over_points{plan_.n[2], row, plan_.n[3] * step_};
    const Loop over_tiles{count_[3], plan_.m[3] * lanes, slabs_.width};
    run_pass<kWay>(passes_[3], rows, lanes, spectrum, step_, over_points, over_tiles);
    if (kWay == Way::kBack) pass_over_slices<kWay>(2, data, rows, row);
  }

  // Along z or y, where each position is a plane or a row of `size` elements.
  template <Way kWay>
  void pass_over_slices(int axis, T* data, T* points, i64 size) {
    if (plan_.n[axis] == 1) return;
    run_pass<kWay>(passes_[axis], data, size, points, size, {1, 0, 0},
                   {size / lanes, lanes, lanes});
  }

  const Plan& plan_;
  const bool is_source_;
  const DataLayout& layout_;
  const Slabs& slabs_;
  const TileGrid grid_;
  const i64 step_;  // From one point of a spectrum to the next.
  Box real_;        // The positions that are not padding.
  Pass<T> passes_[4];
  Staging<T> staging_;
  Extent count_{};  // The tiles of the current block.
  Buffer<T> staged_, planes_, rows_;
};

}  // namespace po::conv::winograd_parts
