// Launches the kernel of a user's KernelOp, whose source Python writes: see ops/_user/source.py.
#include "common_src/ops/user.h"

#include <map>
#include <mutex>

#include "cuda_src/host/launch.h"

namespace po::cuda {
namespace {

using namespace user;

// A thread takes a whole core problem, so there are few. Small blocks spread them over the card.
constexpr unsigned kProblemsInBlock = 64;
// Each thread has scratch of its own, so fewer are started if they would need more than this.
constexpr i64 kMostScratchBytes = 256 << 20;

DeviceKernel& kernel_for(const char* key) {
  static std::mutex lock;
  static std::map<std::string, DeviceKernel> kernels;
  const std::lock_guard guard(lock);
  return kernels.try_emplace(key, key).first->second;
}

// The launch of the kernel that we wrote around the body. It loops over the problems.
Launch generated_launch(const Session& session, i64 problems, i64 scratch_each) {
  const i64 threads =
      std::clamp<i64>(kMostScratchBytes / std::max<i64>(scratch_each, 1), 1, problems);
  const i64 block = std::min<i64>(threads, kProblemsInBlock);
  return session.looping(ceil_div(threads, block), block);
}

// The launch that the user gave with a kernel of their own: the grid, the block, and shared bytes.
Launch chosen_launch(const Session& session, OptionValues tokens, const Binding& binding,
                     i64 problems) {
  Formulas formulas(tokens);
  Launch how = session.looping(1);
  for (unsigned* number : {&how.grid.x, &how.grid.y, &how.grid.z, &how.block.x, &how.block.y,
                           &how.block.z, &how.shared_bytes}) {
    const i64 value = *formulas.next([&](const char* name) {
      return same_text(name, "problems") ? problems : binding.size_named(name);
    });
    require(0 <= value && value <= INT32_MAX,
            "cuda_grid, cuda_block and cuda_shared_bytes must be from 0 to 2**31 - 1, got ", value);
    *number = value;
  }
  return how;
}

void run(Session& session, const po_call& call) {
  const Options options(call);
  const Params params(options);
  const Binding binding(call, params);
  Problems problems{};
  lay_out(call, params, binding, problems);
  for (int k = 0; k < call.n_inputs; ++k)
    problems.arrays[k].data = const_cast<char*>(session.input<char>(k));
  for (int i = 0; i < call.n_outputs; ++i)
    problems.arrays[call.n_inputs + i].data = session.output<char>(i);

  const OptionValues chosen = options.values("launch");
  const i64 scratch_each = scratch_bytes(call, params, binding);
  const Launch how = chosen.size() ? chosen_launch(session, chosen, binding, problems.count)
                                   : generated_launch(session, problems.count, scratch_each);
  const i64 workers = chosen.size() ? problems.count : i64{how.grid.x} * how.block.x;
  place_scratch(call, params, binding,
                session.workspace<char>(checked_product(workers, scratch_each)), problems);

  // Reading a failure waits for the GPU, so that is only done for a text that can report one.
  Failure failure{};
  if (options.flag("may_fail")) {
    problems.failure = session.workspace<Failure>(1);
    session.upload(problems.failure, &failure, sizeof failure);
  }
  session.launch(kernel_for(params.key), how, &problems);
  if (problems.failure) session.download(&failure, problems.failure, sizeof failure);
  raise_if_failed(failure);
}

const Launcher launcher("user", run);

}  // namespace
}  // namespace po::cuda
