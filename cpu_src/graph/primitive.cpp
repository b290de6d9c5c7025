#include "cpu_src/graph/primitive.h"

namespace po::graph {

const Primitives& all_primitives() {
  // Never destroyed, since a daemon thread may still be in a loop at exit.
  static const Primitives& all = *[] {
    auto* list = new Primitives;
    for (const auto add : {add_arithmetic, add_conversions, add_folds, add_functions, add_pairs})
      add(*list);
    return list;
  }();
  return all;
}

// Null past the last one.
extern "C" PO_EXPORT const char* po_primitive_name(i64 number) {
  return size_t(number) < all_primitives().size() ? all_primitives()[number].name.c_str() : nullptr;
}

}  // namespace po::graph
