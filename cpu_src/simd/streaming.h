// Stores that go straight to memory, and so need not first read the cache lines that they replace.
#pragma once

#include "cpu_src/simd/vector.h"

namespace po {

// `to` is aligned to a vector.
template <class T>
PO_INLINE void store_past_cache(T* to, Vec<T> value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bit_cast<__m512i>(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bit_cast<__m256i>(value));
#else
  store(to, value);
#endif
}

// Other threads may not see those stores until after this.
PO_INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace po
