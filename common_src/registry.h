// Lists of functions by the name of their operation: validations, CPU kernels and CUDA launchers.
#pragma once

#include "common_src/options.h"

namespace po {

template <class Function>
struct Entry {
  // Puts itself at the head of a list, so it must live for ever.
  Entry(const Entry*& list, const char* operation, Function* function)
      : operation(operation), function(function), next(list) {
    list = this;
  }

  const char* operation;
  Function* function;
  const Entry* next;
};

// Null if the list has none.
template <class Function>
Function* find_function(const Entry<Function>* list, const char* operation) {
  while (list && !same_text(list->operation, operation)) list = list->next;
  return list ? list->function : nullptr;
}

}  // namespace po
