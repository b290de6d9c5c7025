// A primitive applies one scalar operation to a block of values that is in the L1 cache.
//
// A fused graph is a short program of these: see loop.cpp. Python finds each by a name such as
// "add float32". Blocks hold float32, float64 or int64; other types are converted on the way.
#pragma once

#include <string>
#include <vector>

#include "cpu_src/simd/streaming.h"

namespace po::graph {

// Most primitives work on whole chunks of this many elements, so blocks are padded to that.
inline constexpr int kChunk = 4 * kLanes<float>;
inline constexpr int kMostOperands = 4;

struct Block {
  const char* data;
  // A block whose values are all equal holds only one chunk. Its mask is then 0, and otherwise -1.
  i64 mask;

  template <class T>
  const T* from(i64 index) const {
    return reinterpret_cast<const T*>(data) + (index & mask);
  }
};

struct Arguments {
  char* result;  // It is no operand's register.
  Block operands[kMostOperands];
  i64 count;
  void* function;  // For the primitives that call a function of another library.
  // For a fold, the block is a matrix of these many columns. `result` has the axes that are kept.
  i64 columns;
  bool keeps_rows, keeps_columns;
  // Memory that the next tile needs. Asking for it a line at a time lets it arrive meanwhile.
  const char* ahead = result;
  bool streams = false;  // Whether the result may be written past the cache. It is then aligned.
};

struct Primitive {
  std::string name;
  void (*run)(const Arguments&);
};

using Primitives = std::vector<Primitive>;

// In the same order for every instruction set.
const Primitives& all_primitives();
void add_arithmetic(Primitives&);
void add_conversions(Primitives&);
void add_folds(Primitives&);
void add_pairs(Primitives&);
void add_functions(Primitives&);

template <class T>
std::string type_name() {
  if (std::is_same_v<T, bool>) return "bool";
  const char* kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
  return kind + std::to_string(8 * sizeof(T));
}

// Applies `f` to vectors, `Unrolled` of them in a turn. The operands after the first are I + 1.
template <class T, int Unrolled, class F, size_t... I>
PO_INLINE void on_vectors(const Arguments& a, const F& f, std::index_sequence<I...>) {
  T* const result = reinterpret_cast<T*>(a.result);
  const T* const ahead = reinterpret_cast<const T*>(a.ahead);
  const i64 count = a.count;
  const bool streams = a.streams;
  const Block blocks[] = {{a.operands[0].data, a.operands[0].mask},
                          {a.operands[I + 1].data, a.operands[I + 1].mask}...};
  const auto run = [&](const auto& at) __attribute__((always_inline)) {
    for (i64 i = 0; i < count; i += Unrolled * kLanes<T>) {
      constexpr int N = Unrolled, lanes = kLanes<T>;
      Vec<T> values[N];
      PO_EACH(v) values[v] = at(i, v * lanes);
      if (__builtin_expect(streams, false)) {
        PO_EACH(v) __builtin_prefetch(ahead + i + v * lanes, 0, 2);
        PO_EACH(v) store_past_cache(result + i + v * lanes, values[v]);
      } else {
        prefetch_strip<N>(ahead + i);
        PO_EACH(v) store(result + i + v * lanes, values[v]);
      }
    }
  };
  const auto operand = [&](int k, i64 i, int v) { return load(blocks[k].template from<T>(i) + v); };
  // Loads and stores set the pace, so uniform operands are worth keeping in registers.
  if (sizeof...(I) > 0 && (!blocks[I + 1].mask && ...)) {
    [[maybe_unused]] const Vec<T> others[] = {Vec<T>{}, operand(I + 1, 0, 0)...};
    return run([&](i64 i, int v) { return f(operand(0, i, v), others[I + 1]...); });
  }
  run([&](i64 i, int v) { return f(operand(0, i, v), operand(I + 1, i, v)...); });
}

// Applies `f` to one element at a time.
template <class T, class F, size_t... I>
PO_INLINE void on_scalars(const Arguments& a, const F& f, std::index_sequence<I...>) {
  T* const result = reinterpret_cast<T*>(a.result);
  for (i64 i = 0; i < a.count; ++i) result[i] = f(*a.operands[I].template from<T>(i)...);
}

// Adds primitives of type T to a list. Their functions must capture nothing.
template <class T>
struct Adder {
  template <int Arity, int Unrolled = 4, class F>
  void vectors(const std::string& name, F f) const {
    static const F kept = f;
    add(name, [](const Arguments& a) {
      on_vectors<T, Unrolled>(a, kept, std::make_index_sequence<Arity - 1>{});
    });
  }

  template <int Arity, class F>
  void scalars(const char* name, F f) const {
    static const F kept = f;
    add(name,
        [](const Arguments& a) { on_scalars<T>(a, kept, std::make_index_sequence<Arity>{}); });
  }

  void add(const std::string& name, void (*run)(const Arguments&)) const {
    list.push_back({name + " " + type_name<T>(), run});
  }

  Primitives& list;
};

// As NumPy's: a NaN wins. V is a number or a vector.
template <class V>
PO_INLINE V maximum(V a, V b) {
  return (a > b) | (a != a) ? a : b;
}

template <class V>
PO_INLINE V minimum(V a, V b) {
  return (a < b) | (a != a) ? a : b;
}

}  // namespace po::graph
