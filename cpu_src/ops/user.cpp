// Runs a user's body on our threads. Core problems are independent, so how they are shared out
// may depend on timings without changing any result.
#include "common_src/ops/user.h"

#include <chrono>

#include "common_src/python.h"
#include "cpu_src/operation.h"
#include "cpu_src/runtime/bodies.h"

namespace po::user {
namespace {

using Clock = std::chrono::steady_clock;

// `threads_for` takes cycles.
constexpr double kCyclesPerSecond = 3e9;
// A long call goes in rounds of about this length, between which Ctrl-C can end it.
constexpr double kRoundSeconds = 0.2;
constexpr i64 kTasksPerThread = 8;

// Returns the seconds that a problem took.
double solve_round(Body* solve, const Problems& problems, Range round, int threads) {
  const i64 step = ceil_div(round.size(), threads > 1 ? kTasksPerThread * threads : 1);
  const Clock::time_point start = Clock::now();
  std::chrono::duration<double> spent{};
  i64 solved = 0;
  parallel_for(ceil_div(round.size(), step), threads, [&](i64 task, int thread) {
    const Range own = piece(task, step, round.size());
    Failure failure;
    failure.status = 0;
    solve(&problems, round.begin + own.begin, round.begin + own.end, thread, &failure);
    raise_if_failed(failure);
    if (thread == 0) spent = Clock::now() - start, solved += own.size();
  });
  // The helpers may have taken every task.
  return solved ? spent.count() / solved : 0;
}

void run(const po_call& call) {
  const Params params(call);
  const Binding binding(call, params);
  LoadedBody& body = find_body(params.key);
  Problems problems;
  lay_out(call, params, binding, problems);
  Buffer<char> copies[kMostArrays];
  for (int k = 0; k < call.n_inputs; ++k) {
    problems.arrays[k].data =
        static_cast<char*>(const_cast<void*>(in_c_order(call.inputs[k], copies[k])));
  }
  for (int i = 0; i < call.n_outputs; ++i)
    problems.arrays[call.n_inputs + i].data = output_data<char>(call, i);
  double bytes = 1;
  for (int k = 0; k < params.ranks.size(); ++k) bytes += binding.core_bytes(k);
  const i64 scratch_each = scratch_bytes(call, params, binding);

  for (i64 done = 0; done < problems.count;) {
    if (done > 0) check_interrupt();
    const double seconds = bytes * body.seconds_per_byte, left = problems.count - done;
    const int threads = std::min<double>(threads_for(kCyclesPerSecond * seconds * left), left);
    const i64 count = std::min(left, threads * std::ceil(kRoundSeconds / seconds));
    const Buffer<char> scratch(checked_product(threads, scratch_each));
    place_scratch(call, params, binding, scratch.get(), problems);
    const double taken = solve_round(body.solve, problems, {done, done + count}, threads);
    if (taken > 0) body.seconds_per_byte = taken / bytes;
    done += count;
  }
}

const CpuKernel kernel("user", run);

}  // namespace
}  // namespace po::user
