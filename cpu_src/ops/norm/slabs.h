// The norms for any view.
#pragma once

#include "common_src/ops/norm.h"
#include "cpu_src/ops/norm/sweep.h"

namespace po::norm {

// The terms that several shares of each stack's samples add to dweight and dbias.
class ParameterTerms {
 public:
  ParameterTerms(const View& view, i64 shares)
      : shares_(shares), size_(view.stacks * shares * view.channels), terms_(2 * size_) {}

  // Those of dweight and of dbias, from an index in (stacks, shares, channels) on.
  Sums from(i64 index) const { return {terms_.get() + index, terms_.get() + size_ + index}; }

  template <class T>
  void add_up(const Problem<T>& p) const {
    const i64 channels = p.view.channels;
    double* first = terms_.get();
    for (T* result : {p.dweight, p.dbias}) {
      for (i64 stack = 0; stack < p.view.stacks; ++stack, first += shares_ * channels) {
        for (i64 share = 1; share < shares_; ++share) {
          for (i64 c = 0; c < channels; ++c) first[c] += first[share * channels + c];
        }
        std::copy_n(first, channels, result + stack * channels);
      }
    }
  }

 private:
  i64 shares_, size_;
  Buffer<double> terms_;
};

// These take a problem that is not empty.
template <class T>
void slabs_forward(const Problem<T>& p);
template <class T>
void slabs_backward(const Problem<T>& p);

// Sets the statistics of some sets, in a view that has no outer axis.
template <class T>
void measure_rows(const Problem<T>& p, Range sets);

}  // namespace po::norm
