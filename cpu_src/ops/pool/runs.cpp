#include "cpu_src/ops/pool/runs.h"

#include <numeric>

namespace po::pool {
namespace {

// The input `i`, and those after it, up to `end`, that lie in the same windows.
Run run_from(const WindowAxis& axis, i64 i, i64 end) {
  Range outputs = axis.outputs_of({i, i + 1}) & Range{0, axis.out};
  Run run{i, 0, 1};
  if (axis.dilation == 1) {
    // Until a window ends, or the next one starts.
    if (outputs.size() > 0) end = std::min(end, axis.start(outputs.begin) + axis.kernel);
    if (outputs.end < axis.out) end = std::min(end, axis.start(outputs.end));
    run.repeat = end - i;
  } else {
    run.step = axis.dilation / std::gcd(axis.dilation, axis.stride);
    while (outputs.size() > 0 && (i - axis.start(outputs.begin)) % axis.dilation) ++outputs.begin;
  }
  run.source = outputs.begin, run.taps = ceil_div(outputs.size(), run.step);
  return run;
}

}  // namespace

void forward_runs(std::vector<Run>& runs, const WindowAxis& axis, Range outputs, Range inputs,
                  Count count) {
  runs.clear();
  const i64 whole_end = (axis.in + axis.before - axis.span()) / axis.stride + 1;
  for (i64 o = outputs.begin; o < outputs.end; o += runs.back().count) {
    const Range taps = axis.taps_within(o, {0, axis.in});
    const Range padded = axis.taps_within(o, {-axis.before, axis.in + axis.after});
    Run run{o - outputs.begin, axis.start(o) + taps.begin * axis.dilation - inputs.begin,
            taps.size() == axis.kernel ? std::min(whole_end, outputs.end) - o : 1};
    run.advance = run.count > 1 ? axis.stride : 0;
    run.taps = taps.size(), run.first_tap = taps.begin;
    run.step = run.taps > 1 ? axis.dilation : 1;
    if (count != Count::kOne) run.divisor = (count == Count::kPadded ? padded : taps).size();
    runs.push_back(run);
  }
}

void backward_runs(std::vector<Run>& runs, const WindowAxis& axis, Range outputs, Range inputs) {
  runs.clear();
  const auto add = [&](Range some, i64 periods) {
    for (i64 i = some.begin; i < some.end; i += runs.back().repeat) {
      Run run = run_from(axis, i, some.end);
      run.target -= inputs.begin, run.source = run.taps ? run.source - outputs.begin : 0;
      run.count = periods, run.pitch = periods > 1 ? axis.stride : 0;
      if (run.taps == 0) run.advance = 0;
      runs.push_back(run);
    }
  };
  // Where no window is missing on either side, the pattern repeats with every stride.
  const Range inner = inputs & Range{axis.start(-1) + axis.span(), axis.start(axis.out)};
  const i64 periods = inner.size() / axis.stride;
  if (periods < 2) return add(inputs, 1);
  add({inputs.begin, inner.begin}, 1);
  add({inner.begin, inner.begin + axis.stride}, periods);
  add({inner.begin + periods * axis.stride, inputs.end}, 1);
}

}  // namespace po::pool
