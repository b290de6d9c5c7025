// The scores of a block of queries with a block of keys, which both directions start from.
//
// A tile has a row for each key, and a lane for each query. So a softmax needs no sum across lanes,
// and k and v are only ever read an element at a time, which works in place with any strides.
#pragma once

#include "common_src/ops/attention.h"
#include "cpu_src/operation.h"
#include "cpu_src/ops/attention/few_queries.h"
#include "cpu_src/simd/math.h"
#include "cpu_src/simd/tile_product.h"

namespace po::attention {

// A tile's most queries, which is also the pitch of its rows, and its most keys.
template <class T>
inline constexpr i64 kQueries = kTileVectors == 3 ? 48 : 256 / sizeof(T);
inline constexpr i64 kKeys = 96;

template <class T>
inline constexpr T kMasked = -std::numeric_limits<T>::infinity();

// exp(x) for x <= 0 or NaN. A weight too small to affect a sum is 0, since its products could be
// subnormal numbers, which are slow.
template <class T>
PO_INLINE Vec<T> weight_of(Vec<T> x) {
  constexpr T kLog2E = 1 / series::kLn2, kLeast = sizeof(T) == 4 ? -50 : -500;
  const Vec<T> rounded = x * kLog2E + series::kRounder<T>;
  Vec<T> result = x * kLog2E - (rounded - series::kRounder<T>);
  series::exp2<1, T>(&rounded, &result);
  return x > kLeast ? result : greater_of(Vec<T>{}, x);
}

template <class T>
void copy_matrix(Matrix<T> to, Matrix<const T> from, i64 rows, i64 columns) {
  if (rows == 0 || columns == 0) return;
  copy_strided(to.data, from.data, {{rows, to.row, from.row}, {columns, to.column, from.column}});
}

template <class T>
bool is_finite(Matrix<const T> x, i64 rows, i64 columns) {
  Vec<T> zeros{};  // Unless a product is NaN.
  for (i64 i = 0; i < rows; ++i) {
    Vec<T> own{};
    if (x.column == 1) {
      for_each_vector<T>(columns, [&](i64 j, auto count) { own += load(&x(i, j), count) * 0; });
    } else {
      for (i64 j = 0; j < columns; ++j) own += x(i, j) * 0;
    }
    zeros += own;
  }
  return all_at_most<T>(zeros, Vec<T>{});
}

// The rows of a matrix, for a product to fetch into the cache.
template <class T>
Ahead ahead_of(Matrix<T> x, i64 rows, i64 columns) {
  constexpr i64 item = sizeof(T);
  if (x.column != 1 || rows <= 0) return {};
  if (x.row == columns) return {x.data, rows * columns * item};
  return {x.data, columns * item, rows, x.row * item};
}

// Blocks of near-equal size, since a small last one would run slowly.
template <class T>
i64 query_block(const Problem<T>& p) {
  const i64 vectors = ceil_div(std::max<i64>(p.queries, 1), kLanes<T>);
  return even_piece(vectors, kQueries<T> / kLanes<T>) * kLanes<T>;
}

// Those of one head's forward pass.
template <class T>
double cycles_of(const Problem<T>& p) {
  const double pairs = 1.0 * p.keys * ceil_div(p.queries, kLanes<T>);
  return 500 + pairs * (0.6 * (p.depth + p.width) + 12) + 0.5 * p.queries * (p.depth + p.width);
}

template <class T>
class Tile {
 public:
  static constexpr i64 pitch = kQueries<T>, lanes = kLanes<T>;

  explicit Tile(const Problem<T>& problem)
      : p(problem),
        scores(kKeys * pitch),
        q_(p.depth * pitch),
        row_(std::max(p.depth, p.width) + lanes) {
    if (p.has_mask()) mask_rows_ = Buffer<T>(pitch * kKeys), mask_ = Buffer<T>(kKeys * pitch);
  }

  // `result` is fetched during the first product.
  void start(i64 new_head, Range new_queries, Ahead result) {
    result_ = result;
    head = new_head, queries = new_queries, vectors = ceil_div(queries.size(), lanes);
    k = p.heads.of(p.k, head), v = p.heads.of(p.v, head);
    to_lanes(q_.get(), p.heads.of(p.q, head).from(queries.begin), p.depth);
    for (i64 d = 0; d < p.depth; ++d) {
      T* const row = q_.get() + d * pitch;
      for (i64 i = 0; i < vectors * lanes; i += lanes) store(row + i, load(row + i) * p.scale);
    }
  }

  // Calls body(keys) for each block of these keys that some query attends to, after filling
  // `scores`. Their product meanwhile fetches the block's values.
  template <class Body>
  void for_each_block(Range all, const Body& body) {
    if (p.causal) all.end = std::min(all.end, queries.end);
    if (all.size() == 0) return;
    const i64 step = even_piece(all.size(), kKeys);
    for (i64 first = all.begin; first < all.end; first += step) {
      const Range keys = Range{first, first + step} & all;
      const i64 masked = p.has_mask() ? read_mask(keys) : 0;
      if (masked == mask_height_ * keys.size()) continue;
      const bool is_diagonal = p.causal && keys.end - 1 > queries.begin;
      has_masked_ = masked > 0 || is_diagonal;
      dots(scores.get(), k, keys, q_.get(), p.depth, ahead_of(v.from(first), keys.size(), p.width),
           std::exchange(result_, {}));
      if (masked > 0 || p.added.first.data) apply_mask(keys.size());
      if (is_diagonal) hide_later_keys(keys);
      body(keys);
    }
  }

  // result[key][query] = the sum over columns of x[key][column] * by_lanes[column][query].
  void dots(T* result, Matrix<const T> x, Range keys, const T* by_lanes, i64 columns,
            Ahead first = {}, Ahead second = {}) const {
    if (goes_by_rows(x, columns)) {
      clear(result, keys.size());
      for (i64 i = 0; i < queries.size(); ++i) {
        for (i64 j = 0; j < round_up(columns, lanes); ++j) {
          row_.get()[j] = j < columns ? by_lanes[j * pitch + i] : 0;
        }
        dots_of_one(result + i, pitch, x.from(keys.begin), keys.size(), row_.get(), columns);
      }
      return;
    }
    multiply<T>({x.from(keys.begin).data,
                 x.row,
                 x.column,
                 by_lanes,
                 pitch,
                 result,
                 pitch,
                 keys.size(),
                 columns,
                 vectors,
                 false,
                 {first, second}});
  }

  // result[column][query] (+)= the sum over keys of x[key][column] * weights[key][query].
  void weigh(T* result, bool add, Matrix<const T> x, Range keys, const T* weights, i64 columns,
             Ahead first = {}, Ahead second = {}) const {
    if (columns == 0) return;
    x = x.from(keys.begin);
    const bool is_safe = !has_masked_ || is_finite(x, keys.size(), columns);
    if (is_safe && goes_by_rows(x, columns)) {
      if (!add) clear(result, columns);
      for (i64 i = 0; i < queries.size(); ++i) {
        weigh_for_one(result + i, pitch, x, keys.size(), weights + i, columns);
      }
      return;
    }
    if (is_safe) {
      return multiply<T>({x.data,
                          x.column,
                          x.row,
                          weights,
                          pitch,
                          result,
                          pitch,
                          columns,
                          keys.size(),
                          vectors,
                          add,
                          {first, second}});
    }
    // A masked key must have no effect, but 0 * NaN is NaN.
    for (i64 j = 0; j < columns; ++j) {
      for (i64 i = 0; i < vectors * lanes; i += lanes) {
        Vec<T> sum{};
        for (i64 key = 0; key < keys.size(); ++key) {
          const Vec<T> weight = load(weights + key * pitch + i);
          sum = weight == 0 ? sum : sum + weight * x(key, j);
        }
        store(result + j * pitch + i, add ? sum + load(result + j * pitch + i) : sum);
      }
    }
  }

  // to[column][query] = from[query][column], with zeros in the spare lanes.
  void to_lanes(T* to, Matrix<const T> from, i64 columns) const {
    if (queries.size() % lanes) clear(to + (vectors - 1) * lanes, columns);
    copy_matrix<T>({to, 1, pitch}, from, queries.size(), columns);
  }

  // The reverse, times a factor for each query. It changes `from`.
  void from_lanes(Matrix<T> to, T* from, i64 columns, const T* factors) const {
    rescale(from, columns, factors);
    copy_matrix<T>(to, {from, 1, pitch}, queries.size(), columns);
  }

  void rescale(T* by_lanes, i64 columns, const T* factors) const {
    for (i64 i = 0; i < vectors * lanes; i += lanes) {
      const Vec<T> factor = load(factors + i);
      for (T* at = by_lanes + i; at < by_lanes + columns * pitch; at += pitch) {
        store(at, load(at) * factor);
      }
    }
  }

  const Problem<T>& p;
  const Buffer<T> scores;
  i64 head, vectors;
  Range queries;
  Matrix<const T> k, v;

 private:
  // The first vector of each row.
  static void clear(T* by_lanes, i64 rows) {
    for (i64 j = 0; j < rows; ++j) store(by_lanes + j * pitch, Vec<T>{});
  }

  bool goes_by_rows(Matrix<const T> x, i64 columns) const {
    return 4 * queries.size() < lanes && x.column == 1 && columns >= 2 * lanes;
  }

  // Copies the mask as numbers to add, in one row if it is the same for every query. Returns how
  // many of them are kMasked.
  i64 read_mask(Range keys) {
    const i64 count = keys.size();
    T* const rows = mask_rows_.get();
    if (p.added.first.data) {
      const auto mask = p.heads.of(p.added, head).from(queries.begin, keys.begin);
      mask_height_ = mask.row ? queries.size() : 1;
      copy_matrix<T>({rows, count, 1}, mask, mask_height_, count);
    } else {
      const auto mask = p.heads.of(p.allowed, head).from(queries.begin, keys.begin);
      mask_height_ = mask.row ? queries.size() : 1;
      for (i64 i = 0; i < mask_height_; ++i) {
        T* __restrict const to = rows + i * count;
        const unsigned char* const from = &mask(i, 0);
        if (mask.column == 1) {
          for (i64 j = 0; j < count; ++j) to[j] = from[j] ? 0 : kMasked<T>;
        } else {
          for (i64 j = 0; j < count; ++j) to[j] = from[j * mask.column] ? 0 : kMasked<T>;
        }
      }
    }
    Vec<T> masked{};
    for_each_vector<T>(mask_height_ * count, [&](i64 i, auto own) {
      masked = load(rows + i, own) == kMasked<T> ? masked + 1 : masked;
    });
    return sum_lanes<T>(masked);
  }

  void apply_mask(i64 keys) const {
    if (mask_height_ > 1) to_lanes(mask_.get(), {mask_rows_.get(), keys, 1}, keys);
    for (i64 key = 0; key < keys; ++key) {
      for (i64 at = key * pitch; at < key * pitch + vectors * lanes; at += lanes) {
        const Vec<T> mask =
            mask_height_ > 1 ? load(mask_.get() + at) : splat(mask_rows_.get()[key]);
        store(scores.get() + at, mask == kMasked<T> ? mask : load(scores.get() + at) + mask);
      }
    }
  }

  void hide_later_keys(Range keys) const {
    for (i64 key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key) {
      T* const row = scores.get() + (key - keys.begin) * pitch;
      for (i64 i = 0, earlier = key - queries.begin; i < earlier; i += lanes) {
        store(row + i, lane_numbers<T>() < T(earlier - i) ? splat(kMasked<T>) : load(row + i));
      }
    }
  }

  const Buffer<T> q_, row_;
  Buffer<T> mask_rows_, mask_;
  Ahead result_;
  i64 mask_height_ = 1;
  bool has_masked_ = false;
};

}  // namespace po::attention
