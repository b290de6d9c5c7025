// The cropper's weights in float32. One costs four instructions, so none is ever stored.
//
// A row of weights is gain * g, with g = 2^(-v * v) and v linear in the pixel. Its derivatives are
// sums of g, g * k and g * k * k, where k is the distance from the row's anchor. So a kernel sums
// those three moments, and converts them once for each row.
#pragma once

#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/approximate.cuh"
#include "cuda_src/ops/crop/edges.cuh"
#include "cuda_src/ops/crop/planar.h"

namespace po::cuda {

// v over the distance in standard deviations: the root of log2(e) / 2.
inline constexpr double kBellUnit = 0.84932180028801904;

PO_DEVICE float bell_at(float v) { return quick_exp2(-v * v); }

// One row of weights, which holds the pixels [begin, end).
struct __align__(16) Bell {
  int begin;
  // The pixel of most weight, and its v. Counting from there keeps float32 precise enough, even
  // where normalising cancels all that a row's derivatives have in common.
  float anchor, v;
  float gain;
  int end;
  // The derivatives' factors that differ from row to row.
  float location_by_g, scale_by_g, scale_by_gk;
};

// It follows a table's last row, and stops every search.
PO_DEVICE Bell last_bell() { return {0x7fffffff, 0, 0, 0, 0x7fffffff, 0, 0, 0}; }

// One axis of one sample. An axis that the rank lacks has one weight of 1.
struct Lens {
  PO_DEVICE Lens(const Planar& crop, int n, int axis)
      : crop(crop), axis(axis), at((n + 1) * crop.rank + axis - 3) {
    if (exists()) location = crop.location[at], scale = crop.scale[at];
    step = float(2 * kBellUnit) * fmin(scale, 1.f);
  }

  PO_DEVICE bool exists() const { return axis == kX || axis + crop.rank >= 3; }
  PO_DEVICE bool usable() const { return is_usable(location, scale); }

  PO_DEVICE Edges<float> edges() const {
    return {crop.location,         crop.scale, crop.start, crop.stop, at, crop.size[axis].value,
            crop.patch[axis].value};
  }

  template <int Count>
  PO_DEVICE void moments(const Bell& row, float k, float (&terms)[Count]) const {
    terms[0] = bell_at(fma(k, step, row.v));
    if constexpr (Count > 1) terms[1] = terms[0] * k, terms[2] = terms[1] * k;
  }

  // Turns sums of the moments into sums of the weights, and of their derivatives by location and
  // by scale.
  template <int Count>
  PO_DEVICE void convert(const Bell& row, float (&sums)[Count]) const {
    if constexpr (Count > 1) {
      const float by_gkk = scale <= 1 ? float(-2 / kBellUnit) * step * row.gain : 0;
      sums[2] = row.scale_by_g * sums[0] + row.scale_by_gk * sums[1] + by_gkk * sums[2];
      sums[1] = row.location_by_g * sums[0] + location_by_gv(row) * step * sums[1];
    }
    sums[0] *= row.gain;
  }

  template <bool Slopes>
  PO_DEVICE Bell bell(int j) const {
    if (!exists()) return {0, 0, 0, 1, 1, 0, 0, 0};
    constexpr float kDensity = 0.79788456f;  // Twice the normal one's peak.
    const Edges<float> edge = edges();
    Bell row{};
    row.begin = edge(j, -1), row.end = edge(j, 1);
    if (row.begin >= row.end) return row;
    const bool zoomed_out = scale <= 1;
    const double offset = j - edge.middle, centre = edge.location + offset * edge.step;
    row.anchor = rint(fmin(fmax(float(centre), float(row.begin)), float(row.end - 1)));
    const double distance = row.anchor - edge.location;
    row.v = 2 * kBellUnit *
            (zoomed_out ? edge.scale * distance - offset : distance - offset * edge.step);
    row.gain = kDensity * fmin(scale, 1.f);
    float sums[Slopes ? 3 : 1] = {};
    if (crop.normalize) {
#pragma unroll 1
      for (int p = row.begin; p < row.end; ++p) {
        float terms[Slopes ? 3 : 1];
        moments(row, p - row.anchor, terms);
        PO_EACH(m, Slopes ? 3 : 1) sums[m] += terms[m];
      }
      row.gain = sums[0] > 0 ? 1 / sums[0] : 0;
    }
    if constexpr (Slopes) {
      // The derivative of v by scale is 2 * kBellUnit * pull, to which zooming out adds k.
      const double pull = zoomed_out ? distance : offset * edge.step * edge.step;
      const double factor = -2 / kBellUnit * row.gain;
      row.scale_by_gk = factor * (pull * step + (zoomed_out ? row.v : 0));
      if (crop.normalize) {
        // The row's sum is constant, so its derivatives are 0.
        convert(row, sums);
        row.location_by_g = -row.gain * sums[1], row.scale_by_g = -row.gain * sums[2];
      } else {
        row.location_by_g = location_by_gv(row) * row.v;
        row.scale_by_g = factor * pull * row.v + (zoomed_out ? kDensity : 0);
      }
    }
    return row;
  }

  // No row before the first of these holds the pixel or a later one, and no row from the second
  // on holds it or an earlier one. They are cheap, and generous by more than their rounding.
  PO_DEVICE int rows_from(int pixel) const {
    return fmin(fmax(ceil(row_at(pixel) - margin()), 0.f), float(crop.patch[axis].value));
  }
  PO_DEVICE int rows_until(int pixel) const {
    return fmax(fmin(floor(row_at(pixel) + margin()) + 1, float(crop.patch[axis].value)), 0.f);
  }

  // Calls body(j, its row, the pixel's k) for the rows that hold a pixel, of a table of `count`
  // that starts with row `first`. j counts from there.
  template <class Body>
  PO_DEVICE void for_each_holder(const Bell* rows, int first, int count, int pixel,
                                 const Body& body) const {
    int j = lesser(greater(rows_from(pixel) - first, 0), count);
#pragma unroll 1
    while (rows[j].end <= pixel) ++j;
#pragma unroll 1
    for (Bell row = rows[j]; row.begin <= pixel; row = rows[++j]) body(j, row, pixel - row.anchor);
  }

  PO_DEVICE float weight(const Bell& row, float k) const {
    return row.gain * bell_at(fma(k, step, row.v));
  }

  const Planar& crop;
  int axis, at;
  float location = 0, scale = 1, step;  // `step` is what a pixel adds to v.

 private:
  PO_DEVICE float location_by_gv(const Bell& row) const {
    return float(1 / (kBellUnit * kBellUnit)) * step * row.gain;
  }
  PO_DEVICE float row_at(int pixel) const {
    return fma(scale, pixel - location, 0.5f * (crop.patch[axis].value - 1));
  }
  PO_DEVICE float margin() const {
    return fma(float(kSigmas<float> / 2 + 0.01), fmax(scale, 1.f), 1e-6f * crop.patch[axis].value);
  }
};

struct Lenses {
  PO_DEVICE Lenses(const Planar& crop, int n) : z(crop, n, kZ), y(crop, n, kY), x(crop, n, kX) {}

  // What a result holds where no weight reaches.
  PO_DEVICE float blank() const {
    return z.usable() & y.usable() & x.usable() ? 0 : not_a_number<float>();
  }

  // False only if no weight reaches any of the planes [first, last].
  PO_DEVICE bool may_reach(int first, int last) const {
    if (!z.exists()) return true;
    const int low = peel(first, z.crop.size[kZ]), high = peel(last, z.crop.size[kZ]);
    return first != last || z.rows_from(low) < z.rows_until(high);
  }

  Lens z, y, x;
};

}  // namespace po::cuda
