#include "cpu_src/ops/conv/winograd/plan.h"

#include <cmath>

#include "cpu_src/ops/conv/winograd/transforms.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/shares.h"

namespace po::conv::winograd_parts {
namespace {

// These keep the relative error near half of the documented 2e-5 and 1e-12.
constexpr double kMostAmplification32 = 50, kMostAmplification64 = 400;
// Shared spectra, and the transformed weights, are each kept below this.
double most_bytes() { return forced().cache_bytes ? 8.0 * cache_bytes() : 24 << 20; }
// A block's tiles reuse the weights. It has more than the least if the cache holds them, and more
// again where each block pays for transforming the weights.
constexpr double kLeastRows = 32, kMostRows = 96, kSharedRows = 72;
// The part of L2 for what a task keeps there.
constexpr double kCacheShare = 0.65;
// A slab of targets, and of sources, whose weights at one point fit in L1.
constexpr i64 kTargetBytes = 256, kSourceChannels = 64, kSharedSourceChannels = 48;
constexpr double kCyclesPerCall = 60, kCyclesPerBlock = 1500;

}  // namespace

Plan::Plan(const Problem& problem, Direction direction, int item_size)
    : Correlation(problem, direction),
      constant_weights(problem.constant_weights),
      direction_(direction),
      item_size_(item_size),
      lanes_(kVectorBytes / item_size) {
  if (!is_dense(problem.window) || taps() == 1) return;
  // Of the tile sizes that cut an axis into as many tiles, only the smallest can be best.
  struct Options {
    int sizes[kMostPoints], count = 0;
  } options[4];
  for (int d = 1; d < 4; ++d) {
    auto& [sizes, count] = options[d];
    if (kernel[d] == 1) sizes[count++] = 1;
    for (i64 each = 2; kernel[d] > 1 && each + kernel[d] - 1 <= kMostPoints; ++each) {
      const bool fewer =
          each == 2 || ceil_div(target.size[d], each) < ceil_div(target.size[d], each - 1);
      const i64 wanted = forced().transform_size;
      if (wanted ? each == std::max<i64>(wanted - kernel[d] + 1, 2) : fewer) sizes[count++] = each;
    }
  }
  const double most = item_size == 4 ? kMostAmplification32 : kMostAmplification64;
  Plan other = *this;
  for (int z = 0; z < options[1].count; ++z) {
    for (int y = 0; y < options[2].count; ++y) {
      for (int x = 0; x < options[3].count; ++x) {
        other.m = {1, options[1].sizes[z], options[2].sizes[y], options[3].sizes[x]};
        double growth = 1;
        for (int d = 0; d < 4; ++d) {
          other.n[d] = other.m[d] + kernel[d] - 1;
          other.tiles[d] = ceil_div(target.size[d], other.m[d]);
          growth *= amplification(other.n[d], kernel[d]);
        }
        other.points = other.n[1] * other.n[2] * other.n[3];
        const double products = elements(other.tiles) * other.points * groups * source_channels *
                                ceil_div(target_channels, lanes_);
        if (growth > most || products / 2 > cycles) continue;
        for (const bool sharing : {false, true}) {
          other.divide(sharing);
          // The errors of a very long sum need a margin of their own.
          const double terms =
              direction == Direction::kWeight ? other.blocks / other.shares : other.sources.count;
          other.cycles =
              growth * std::sqrt(1 + terms / 100) > 1.25 * most ? kUnsuitable : other.estimate();
          if (other.cycles < cycles) *this = other;
        }
      }
    }
  }
}

// Whole rows first, then whole planes and samples, which keeps memory streams long.
void Plan::cut_blocks(double most_rows) {
  blocks = 1;
  for (int d = 3; d >= 0; --d) {
    block[d] = even_piece(tiles[d], most_rows * 1.2);
    most_rows /= block[d];
    blocks *= ceil_div(tiles[d], block[d]);
    if (block[d] < tiles[d]) most_rows = 0;
  }
}

void Plan::divide(bool sharing) {
  shared = sharing, shares = 1;
  // In elements for each point.
  const double room = kCacheShare * cache_bytes() / item_size_ / points;
  const bool for_weights = direction_ == Direction::kWeight;
  // A slab's width, if the weights' spectrum is to fit.
  const i64 side = std::sqrt(room) + lanes_ / 2;
  const i64 wide = kTargetBytes / item_size_;
  targets = Slabs(target_channels, for_weights ? std::min(side, 2 * wide) : wide, lanes_);
  const i64 deep = for_weights                   ? room / targets.width + lanes_ / 2
                   : shared && !constant_weights ? kSharedSourceChannels
                                                 : kSourceChannels;
  sources = Slabs(source_channels, std::min(deep, 2 * kSourceChannels), lanes_);
  const i64 source_width = sources.count * sources.width;
  const i64 held = (for_weights ? sources.width : source_width) + targets.width;
  cut_blocks(shared ? kSharedRows : std::clamp(room / held, kLeastRows, kMostRows));
  const double width = groups * (source_width + for_weights * targets.count * targets.width);
  chunk = shared ? even_piece(blocks, most_bytes() / item_size_ / points / block_rows() / width)
                 : blocks;
  if (for_weights) {
    const i64 pairs = groups * sources.count * targets.count;
    const double vectors = 1.0 * pairs * sources.width * targets.width / lanes_;
    const double transforms = shared ? 0 : 10.0 * pairs * (sources.width + targets.width) / lanes_;
    const double work = chunk * block_rows() * points * (0.6 * vectors + transforms);
    shares = count_shares(chunk, pairs, work, vectors * (3 * points + 10 * taps()));
  }
}

double Plan::estimate() const {
  const double all = elements(tiles) * points * groups;
  const double source_vectors = ceil_div(source_channels, lanes_);
  const double target_vectors = ceil_div(target_channels, lanes_);
  const double weight_vectors = 1.0 * groups * source_channels * target_vectors;
  const bool for_weights = direction_ == Direction::kWeight;

  // A product has a cost of its own for each tile of registers, and for each call.
  const double steps = for_weights ? block_rows() : std::min(sources.width, source_channels);
  const double per_vector = std::max(0.55, 0.8 * lanes_ / targets.width) * (1 + 5 / steps);
  double total = all * source_channels * target_vectors * per_vector +
                 kCyclesPerCall * points * groups * blocks * sources.count * targets.count;

  const double axes = (n[1] > 1) + (n[2] > 1) + (n[3] > 1);
  const double per_point = 3 + axes * (0.7 + std::max({n[1], n[2], n[3]}) / 6.0);
  // What a task keeps spills from the cache if even the least block is too large.
  const double held = shared ? (for_weights ? 0 : targets.width)
                             : targets.width + sources.width * (for_weights ? 1 : sources.count);
  const double bytes =
      points * item_size_ *
      (block_rows() * held + (for_weights || shared) * sources.width * targets.width);
  const double spill = std::clamp(bytes / cache_bytes() - 1, 0.0, 1.0) * kMemoryCycles / 2;
  const auto data = [&](const DataLayout& layout, double vectors, double times, bool kept) {
    return vectors * (times * (all * (per_point + spill) +
                               elements(layout.size) * groups * kTransposeCycles) +
                      kept * all * kMemoryCycles * 1.5);
  };
  const bool again = for_weights && !shared;
  total += kCyclesPerBlock * groups * blocks * (again ? sources.count * targets.count : 1);
  total += data(source, source_vectors, again ? targets.count : 1, shared);
  total += data(target, target_vectors, again ? sources.count : 1, shared && for_weights);

  const double weight_bytes = weight_vectors * points * kVectorBytes;
  if (constant_weights) {
    if (weight_bytes > most_bytes()) return kUnsuitable;
    // They come from memory while the products run. Without sharing, each thread reads them all.
    const double first = kMemoryCycles * (shared ? 1 : 2) - 0.3 * block_rows();
    const bool streams = weight_bytes / groups > cache_bytes() / 2;
    const double later = streams ? std::max(kMemoryCycles - 0.4 * block_rows(), 3.0) : 0;
    return total + weight_vectors * points * (std::max(first, 3.0) + (blocks - 1) * later);
  }
  const double times = for_weights ? shares * ceil_div(blocks, chunk) : shared ? blocks : 1;
  total += weight_vectors * times *
           (points * per_point * 0.7 + taps() * (kTransposeCycles + kMemoryCycles / 2));
  if (shared) return total;
  if (forced().shared) return kUnsuitable;
  if (for_weights) return total;
  if (weight_bytes > most_bytes()) return kUnsuitable;
  // Weights that stream from memory for every block hold up a product with few rows.
  if (weight_bytes / groups > cache_bytes() / 2) {
    total += weight_vectors * points *
             (kMemoryCycles + blocks * std::max(kMemoryCycles - 0.4 * block_rows(), 3.0));
  }
  return total;
}

void Plan::spread() {
  const int threads = threads_for(cycles);
  if (threads == 1) return;
  const auto tasks = [&] {
    const bool for_weights = direction_ == Direction::kWeight;
    const i64 across = for_weights ? shares * sources.count : shared ? chunk : blocks;
    return groups * across * (for_weights || shared ? targets.count : 1);
  };
  const auto enough = [&] { return tasks() >= 4 * threads || tasks() % threads == 0; };
  const auto halve = [&](Slabs& slabs) {
    slabs = Slabs(slabs.channels, slabs.width / 2 + lanes_ / 2, lanes_);
  };
  if (direction_ == Direction::kWeight) {
    while (!enough() && std::max(sources.width, targets.width) > lanes_) {
      halve(sources.width >= targets.width ? sources : targets);
    }
    return;
  }
  while (!enough() && shared && targets.width > 2 * lanes_) halve(targets);
  for (double rows = block_rows(); !enough() && rows > 6;) {
    const double chunks = ceil_div(blocks, chunk);
    cut_blocks(rows *= 0.7);
    chunk = ceil_div(blocks, chunks);
  }
  while (!enough() && shared && targets.width > lanes_) halve(targets);
}

}  // namespace po::conv::winograd_parts
