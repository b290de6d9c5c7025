// The norms where each set is a row in memory, along which the weight keeps changing: a layer norm,
// or a group norm of small planes.
#pragma once

#include "common_src/ops/norm.h"

namespace po::norm {

inline bool suits_rows(const View& view) {
  return view.outer == 1 && view.inner < 64 && view.groups < view.channels;
}

// These take a problem that is not empty, and whose statistics are its own.
template <class T>
void rows_forward(const Problem<T>& p);
template <class T>
void rows_backward(const Problem<T>& p);

}  // namespace po::norm
