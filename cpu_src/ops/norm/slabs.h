// The norms for any view.
#pragma once

#include "common_src/ops/norm.h"
#include "cpu_src/operation.h"

namespace po::norm {

// These take a problem that is not empty.
template <class T>
void slabs_forward(const Problem<T>& p);
template <class T>
void slabs_backward(const Problem<T>& p);

// Sets the statistics of some sets, in a view that has no outer axis.
template <class T>
void measure_rows(const Problem<T>& p, Range sets);

}  // namespace po::norm
