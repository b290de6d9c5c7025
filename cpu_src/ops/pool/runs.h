// Which sources each result of a pooling reads, along one axis.
#pragma once

#include <vector>

#include "cpu_src/ops/pool/problem.h"

namespace po::pool {

// Results whose windows have the same taps. For i < count and j < repeat, the result at
// target + i * pitch + j reads the sources at source + i * advance + tap * step.
struct Run {
  i64 target, source, count;
  i64 pitch = 1, advance = 1, repeat = 1;
  i64 taps = 1, step = 1;
  i64 first_tap = 0;  // Those before it lie in the padding.
  i64 divisor = 1;    // Of an average.
};

// Each function replaces `runs`. Places count from the start of `outputs` and of `inputs`.

// The outputs, from the inputs.
void forward_runs(std::vector<Run>& runs, const WindowAxis& axis, Range outputs, Range inputs,
                  Count count);
// The inputs, each from the outputs whose windows hold it.
void backward_runs(std::vector<Run>& runs, const WindowAxis& axis, Range outputs, Range inputs);

}  // namespace po::pool
