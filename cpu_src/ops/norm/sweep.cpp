#include "cpu_src/ops/norm/sweep.h"

namespace po::norm {

template <class T>
void spread_over_columns(const Tile& tile, const T* by_channel, T* by_column) {
  const i64 channels = tile.channels.size(), inner = tile.inner, width = channels * inner;
  by_channel += tile.channels.begin;
  if (inner == 1) {
    std::copy_n(by_channel, channels, by_column);
  } else {
    for (i64 c = 0; c < channels; ++c) {
      const Vec<T> value = splat(by_channel[c]);
      for (i64 i = 0; i < inner; i += kLanes<T>) store(by_column + c * inner + i, value);
    }
  }
  for (i64 done = width, all = width * tile.joined_rows; done < all; done *= 2) {
    std::copy_n(by_column, std::min(done, all - done), by_column + done);
  }
}

template <class T>
void sum_columns(const Tile& tile, const T* first, const T* second, Sums sums) {
  const i64 channels = tile.channels.size(), inner = tile.inner;
  double *const firsts = sums[0] + tile.channels.begin, *const seconds =
                                                            sums[1] + tile.channels.begin;
  std::fill_n(firsts, channels, 0.0), std::fill_n(seconds, channels, 0.0);
  for (i64 row = 0; row < tile.joined_rows; ++row) {
    if (inner == 1) {
      for (i64 c = 0; c < channels; ++c) firsts[c] += first[c], seconds[c] += second[c];
    } else {
      for (i64 c = 0; c < channels; ++c) {
        Pair<T> sum{};
        for_each_vector<T>(inner, [&](i64 i, auto count) {
          sum[0] += load(first + c * inner + i, count);
          sum[1] += load(second + c * inner + i, count);
        });
        const std::array<T, 2> total = sum_each<T>(sum);
        firsts[c] += total[0], seconds[c] += total[1];
      }
    }
    first += channels * inner, second += channels * inner;
  }
}

template void spread_over_columns(const Tile&, const float*, float*);
template void spread_over_columns(const Tile&, const double*, double*);
template void sum_columns(const Tile&, const float*, const float*, Sums);
template void sum_columns(const Tile&, const double*, const double*, Sums);

}  // namespace po::norm
