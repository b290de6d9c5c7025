// Prints this machine's limits on all threads: float32 FLOP/s, and bytes/s of a copy.
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <vector>

#if defined(__AVX512F__)
typedef float Vector __attribute__((vector_size(64)));
#elif defined(__AVX2__)
typedef float Vector __attribute__((vector_size(32)));
#else
typedef float Vector __attribute__((vector_size(16)));
#endif

template <class Body>
double best_seconds(const Body& body) {
  double best = 1e9;
  for (int round = 0; round < 30; ++round) {
    const double start = omp_get_wtime();
#pragma omp parallel
    body(omp_get_thread_num());
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

int main() {
  // Enough independent sums to cover the latency, and few enough for 16 registers.
  constexpr int kSums = 12;
  constexpr long kSteps = 2000000, kBytes = 256 << 20;
  const int threads = omp_get_max_threads();
  const double arithmetic = best_seconds([](int) {
    volatile float opaque = 0.5f;
    const float factor = opaque;
    Vector sums[kSums];
    for (Vector& sum : sums) sum = Vector{} + opaque;
    for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * factor + factor;
    }
    for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
    for (size_t i = 0; i < sizeof(Vector) / 4; ++i) opaque = sums[0][i];
  });
  std::vector<char> from(kBytes, 1), to(kBytes);
  const long share = kBytes / threads;
  const double copy =
      best_seconds([&](int t) { std::memcpy(&to[t * share], &from[t * share], share); });
  std::printf("%g %g\n", 2.0 * sizeof(Vector) / 4 * kSums * kSteps * threads / arithmetic,
              2.0 * kBytes / copy);
}
