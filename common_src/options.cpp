#include "common_src/options.h"

#include <algorithm>

namespace po {

OptionValues Options::values(const char* name) const {
  const po_option* const end = call_.options + call_.n_options;
  for (const po_option* next = call_.options; next < end; next += std::max<i64>(next->count, 1)) {
    if (same_text(next->name, name)) return OptionValues(next);
  }
  fail(PO_RUNTIME_ERROR, "the operation '", call_.operation, "' needs an option '", name,
       "', which the Op does not give");
}

int OptionValues::position(int i, const char* const* names, int count) const {
  const char* const given = text(i);
  for (int k = 0; k < count; ++k) {
    if (same_text(names[k], given)) return k;
  }
  fail(PO_RUNTIME_ERROR, "the option '", first_->name, "' cannot be '", given, "'");
}

void OptionValues::refuse(int i) const {
  fail(PO_RUNTIME_ERROR, "the option '", first_->name,
       i < size() ? "' has the wrong type" : "' has too few values");
}

}  // namespace po
