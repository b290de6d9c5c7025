// Moves a box of a few channels between an array and a buffer of [n][z][y][x] vectors, whose
// lanes are the channels.
#pragma once

#include <vector>

#include "cpu_src/ops/conv/layout.h"

namespace po::conv {

using Box = std::array<Range, 4>;

template <class T>
class Staging {
 public:
  // The buffer holds `box`, of which only the part in `real` is moved.
  void aim(const DataLayout& layout, const Box& box, const Box& real) {
    channel_ = layout.channel;
    Box part;
    Extent size, skip, count;
    origin_ = 0;
    for (int d = 0; d < 4; ++d) {
      part[d] = box[d] & real[d];
      size[d] = box[d].size(), skip[d] = part[d].begin - box[d].begin, count[d] = part[d].size();
      origin_ += part[d].begin * layout.strides[d];
    }
    fresh_ = size != size_ || skip != skip_ || count != count_;
    if (!fresh_) return;
    size_ = size, skip_ = skip, count_ = count, strides_ = dense_strides(size, kLanes<T>);
    list_runs(layout);
  }

  const Extent& strides() const { return strides_; }

  // Call after each `aim`, if the buffer is read: what `read` does not reach must be zero.
  void pad(T* buffer) const {
    if (fresh_ && count_ != size_) std::fill_n(buffer, size_[0] * strides_[0], 0);
  }

  // `array` points to the first channel. Lanes past `channels` become zero.
  void read(T* buffer, const T* array, int channels) const {
    const int* place = places_.data();
    for (const Run& run : runs_) {
      const T* from = array + origin_ + run.offset;
      if (channel_ == 1) {
        for (int i = 0; i < run.count; ++i, from += run.step) {
          __builtin_prefetch(from + kLanes<T>, 0, 2);
          store(buffer + place[i], load(from, channels));
        }
      } else if (channels == kLanes<T> && run.count == kLanes<T>) {
        read_square(buffer, place, from, kLanes<T>, kLanes<T>, Whole{});
      } else {
        read_square(buffer, place, from, channels, run.count, run.count);
      }
      place += run.count;
    }
  }

  // Stores finish(each vector).
  template <class Finish>
  void write(const T* buffer, T* array, int channels, const Finish& finish) const {
    const int* place = places_.data();
    for (const Run& run : runs_) {
      T* to = array + origin_ + run.offset;
      if (channel_ == 1) {
        for (int i = 0; i < run.count; ++i, to += run.step) {
          __builtin_prefetch(to + kLanes<T>, 1, 2);
          store(to, finish(load(buffer + place[i])), channels);
        }
      } else if (channels == kLanes<T> && run.count == kLanes<T>) {
        write_square(buffer, place, to, kLanes<T>, kLanes<T>, Whole{}, finish);
      } else {
        write_square(buffer, place, to, channels, run.count, run.count, finish);
      }
      place += run.count;
    }
  }

 private:
  // Positions that are `step` apart in the array, and no more than a vector of them.
  struct Run {
    i64 offset, step;
    int count;
  };

  void list_runs(const DataLayout& layout) {
    runs_.clear(), places_.clear();
    const i64 step = layout.strides[3];
    for (i64 n = 0; n < count_[0]; ++n) {
      for (i64 z = 0; z < count_[1]; ++z) {
        for (i64 y = 0; y < count_[2]; ++y) {
          i64 offset = n * layout.strides[0] + z * layout.strides[1] + y * layout.strides[2];
          const i64 row = (n + skip_[0]) * strides_[0] + (z + skip_[1]) * strides_[1] +
                          (y + skip_[2]) * strides_[2] + skip_[3] * kLanes<T>;
          for (i64 x = 0; x < count_[3]; ++x, offset += step) {
            if (runs_.empty() || runs_.back().count == kLanes<T> ||
                runs_.back().offset + runs_.back().count * step != offset) {
              runs_.push_back({offset, step, 0});
            }
            ++runs_.back().count;
            places_.push_back(row + x * kLanes<T>);
          }
        }
      }
    }
  }

  // Both ask for the same place of the next channels, as a box's rows are too short and too many
  // for the hardware's prefetcher.
  template <class Count>
  PO_INLINE void read_square(T* buffer, const int* place, const T* from, int channels, int count,
                             Count lanes) const {
    const i64 channel = channel_;
    Vec<T> square[kLanes<T>];
    PO_UNROLL for (int c = 0; c < kLanes<T>; ++c, from += channel) {
      __builtin_prefetch(from + kLanes<T> * channel, 0, 2);
      square[c] = c < channels ? load(from, lanes) : Vec<T>{};
    }
    transpose_square<T>(square);
    PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      if (i < count) store(buffer + place[i], square[i]);
    }
  }

  template <class Count, class Finish>
  PO_INLINE void write_square(const T* buffer, const int* place, T* to, int channels, int count,
                              Count lanes, const Finish& finish) const {
    const i64 channel = channel_;
    Vec<T> square[kLanes<T>];
    PO_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      square[i] = i < count ? finish(load(buffer + place[i])) : Vec<T>{};
    }
    transpose_square<T>(square);
    PO_UNROLL for (int c = 0; c < kLanes<T>; ++c, to += channel) {
      __builtin_prefetch(to + kLanes<T> * channel, 1, 2);
      if (c < channels) store(to, square[c], lanes);
    }
  }

  Extent size_{}, skip_{}, count_{}, strides_{};
  i64 origin_ = 0, channel_ = 0;
  bool fresh_ = false;
  std::vector<Run> runs_;
  std::vector<int> places_;
};

}  // namespace po::conv
