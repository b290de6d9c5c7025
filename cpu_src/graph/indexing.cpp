// Indexing by integer arrays. A key is the offset in bytes of the element that an index chooses.
#include "cpu_src/graph/space.h"
#include "cpu_src/operation.h"

namespace po::graph {
namespace {

// Input: dense int64 indices. The options describe the axis that they index.
void find_keys(const po_call& call) {
  const Options options(call);
  const i64 size = options.integer("size"), stride = options.integer("stride");
  const i64* const indices = static_cast<const i64*>(call.inputs[0].data);
  i64* const keys = output_data<i64>(call, 0);
  for (i64 i = 0, count = Shape(call.inputs[0]).elements(); i < count; ++i) {
    const i64 index = indices[i];
    if (index < -size || index >= size) {
      fail(PO_INDEX_ERROR, "index ", index, " is out of bounds for axis ", options.integer("axis"),
           " with size ", size);
    }
    keys[i] = (index < 0 ? index + size : index) * stride;
  }
}

enum Role { kPlain, kKeyed, kKeys };

// Calls move(an element of `plain`, the one of `keyed` that its key chooses), for each of `plain`.
// If `in_order`, those that may have the same key stay on one thread, in C's order.
template <class T, class Move>
void for_each_pair(const po_tensor* const (&arrays)[3], bool in_order, const Move& move) {
  const Space space(*arrays[kPlain], 3, [&](int k) -> auto& { return *arrays[k]; }, -1);
  int split = space.rank() - 1;
  while (split >= 0 && (space.size(split) == 1 || (in_order && space.strides(split)[kKeys])))
    --split;
  // Threads that split a row would write to the same cache lines.
  const bool may_split = split > 0 || (split == 0 && space.size(0) >= 1024);
  const int threads = may_split ? threads_for(2.0 * space.elements()) : 1;
  const i64 total = may_split ? space.size(split) : 1, step = ceil_div(total, threads);
  parallel_for(ceil_div(total, step), threads, [&](i64 task, int) {
    const auto walk = [&](const auto& self, int axis, char* plain, char* keyed,
                          char* keys) -> void {
      const bool is_split = may_split && axis == split;
      const Range range = is_split ? piece(task, step, total) : Range{0, space.size(axis)};
      const i64 *const strides = space.strides(axis), a = strides[kPlain], b = strides[kKeyed];
      const i64 c = strides[kKeys];
      const auto key = [&](i64 i) { return *reinterpret_cast<i64*>(keys + i * c); };
      const auto element = [](char* at) -> T& { return *reinterpret_cast<T*>(at); };
      if (axis > 0) {
        for (i64 i = range.begin; i < range.end; ++i) {
          self(self, axis - 1, plain + i * a, keyed + i * b, keys + i * c);
        }
      } else if (c == 0 && a == sizeof(T) && b == sizeof(T)) {  // A dense row, which vectorises.
        T *const own = &element(plain), *const other = &element(keyed + key(0));
        for (i64 i = range.begin; i < range.end; ++i) move(own[i], other[i]);
      } else {
        for (i64 i = range.begin; i < range.end; ++i) {
          move(element(plain + i * a), element(keyed + i * b + key(i)));
        }
      }
    };
    const auto data = [&](Role role) { return static_cast<char*>(arrays[role]->data); };
    walk(walk, space.rank() - 1, data(kPlain), data(kKeyed), data(kKeys));
  });
}

// Inputs: the array to read, and the keys. All the arrays of these kernels have one rank.
void gather(const po_call& call) {
  with_item_of_size(item_size(call.inputs[0]), [&](auto zero) {
    using T = decltype(zero);
    for_each_pair<T>({call.outputs, call.inputs, call.inputs + 1}, false,
                     [](T& to, const T& from) { to = from; });
  });
}

// Inputs: the values, and the keys. The output holds its old values already.
template <class T, bool kAdds>
void scatter(const po_call& call) {
  for_each_pair<T>({call.inputs, call.outputs, call.inputs + 1}, true,
                   [](const T& from, T& to) { to = kAdds ? T(to + from) : from; });
}

void scatter_set(const po_call& call) {
  with_item_of_size(item_size(call.inputs[0]),
                    [&](auto zero) { scatter<decltype(zero), false>(call); });
}

void scatter_add(const po_call& call) {
#define PO_CASE(T) \
  if (call.inputs[0].dtype == kDtype<T>) return scatter<T, true>(call);
  PO_FOR_EACH_TYPE(PO_CASE) PO_CASE(bool)
}

const CpuKernel kernels[] = {{"find_keys", find_keys},
                             {"gather", gather},
                             {"scatter_set", scatter_set},
                             {"scatter_add", scatter_add}};

}  // namespace
}  // namespace po::graph
