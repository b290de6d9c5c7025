// Products of a Band with dense rows. Vectors run along the rows, so that only the pixels
// that a weight reaches are ever read.
#pragma once

#include "cpu_src/ops/crop/band.h"

namespace po::crop {

template <class T>
struct Rows {
  T* data;
  i64 pitch;
};

// patch[j] = sum over i of w[j, i] * image[i]
template <class T>
void gather(const Band<T>& band, const T* weights, Rows<const T> image, Rows<T> patch, i64 width) {
  for_each_strip<T>(width, [&](i64 column, auto vectors, auto count) {
    constexpr int N = vectors;
    for (i64 j = 0; j < band.patch(); ++j) {
      const Range row = band.row(j);
      const T* w = weights + j * band.pitch();
      Vec<T> sums[N] = {};
      for (i64 i = row.begin; i < row.end; ++i, ++w) {
        const T* from = image.data + i * image.pitch + column;
        PO_EACH(v) sums[v] += *w * load_strip<N>(from, v, count);
      }
      T* to = patch.data + j * patch.pitch + column;
      PO_EACH(v) store_strip<N>(to, v, sums[v], count);
    }
  });
}

// image[i] = sum over j of w[j, i] * patch[j], for every i in the band's reach.
template <class T>
void spread(const Band<T>& band, const T* weights, Rows<T> image, Rows<const T> patch, i64 width) {
  for_each_strip<T>(width, [&](i64 column, auto vectors, auto count) {
    constexpr int N = vectors;
    // The rows move steadily along the image, so those that hold i are a sliding range.
    for (i64 i = 0, first = 0, last = 0; i < band.reach().size(); ++i) {
      while (last < band.patch() && band.row(last).begin <= i) ++last;
      while (first < last && band.row(first).end <= i) ++first;
      Vec<T> sums[N] = {};
      for (i64 j = first; j < last; ++j) {
        const T w = weights[j * band.pitch() + i - band.row(j).begin];
        const T* from = patch.data + j * patch.pitch + column;
        PO_EACH(v) sums[v] += w * load_strip<N>(from, v, count);
      }
      T* to = image.data + i * image.pitch + column;
      PO_EACH(v) store_strip<N>(to, v, sums[v], count);
    }
  });
}

// totals[s] += sum over j, i of weights[s][j, i] * dot(patch[j], image[i])
template <int Sets, class T>
void correlate(const Band<T>& band, const T* const* weights, Rows<const T> image,
               Rows<const T> patch, i64 width, double* totals) {
  for_each_strip<T>(width, [&](i64 column, auto vectors, auto count) {
    constexpr int N = vectors;
    Vec<T> strip[Sets] = {};
    for (i64 j = 0; j < band.patch(); ++j) {
      const Range row = band.row(j);
      Vec<T> sums[Sets][N] = {};
      for (i64 i = row.begin, at = j * band.pitch(); i < row.end; ++i, ++at) {
        PO_EACH(v) {
          const Vec<T> pixels = load_strip<N>(image.data + i * image.pitch + column, v, count);
          PO_UNROLL for (int s = 0; s < Sets; ++s) sums[s][v] += weights[s][at] * pixels;
        }
      }
      PO_EACH(v) {
        const Vec<T> upstream = load_strip<N>(patch.data + j * patch.pitch + column, v, count);
        PO_UNROLL for (int s = 0; s < Sets; ++s) strip[s] += sums[s][v] * upstream;
      }
    }
    PO_UNROLL for (int s = 0; s < Sets; ++s) totals[s] += sum_lanes<T>(strip[s]);
  });
}

}  // namespace po::crop
