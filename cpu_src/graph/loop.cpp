// Runs a fused graph of elementwise Ops and reductions, with nothing to compile.
//
// The graph is a program of primitives. All of it runs on one tile before the next is read, so
// values in between stay in the L1 cache. With no instructions, this is a strided copy.
//
// Inputs: the program, a tensor that only has the loop's shape, and the operands. Operands and
// outputs have the loop's rank, and any strides. An output may be an operand with the same layout.
#include "cpu_src/graph/patch.h"
#include "cpu_src/graph/tiles.h"
#include "cpu_src/operation.h"

namespace po::graph {
namespace {

// These three are written by native/_assembler.py. Operand k is in register k.
struct Instruction {
  i64 primitive, result, result_item, operands[kMostOperands];
  void* function;
  i64 output;  // One that stores the result, or -1.
};

struct Output {
  i64 source, source_item;
  // For a reduction, three primitives: from a block to totals, from totals to totals, and from
  // totals to the output's type. Otherwise these are -1.
  i64 fold, merge, finish;
  i64 identity;  // Its bits. Every total has 8 bytes.
};

// The instructions follow it, and the outputs follow those.
struct Program {
  i64 registers, widest_item, n_instructions;
  double cycles;  // For each element.

  const Instruction* instructions() const { return reinterpret_cast<const Instruction*>(this + 1); }
  const Output* outputs() const {
    return reinterpret_cast<const Output*>(instructions() + n_instructions);
  }
};

// Longer blocks spend less on dispatch, as long as a program's blocks all fit the L1 cache.
constexpr i64 kLongBlock = 4096, kShortBlock = 2048, kMostLongBlocks = 6;
constexpr i64 kTaskElements = 1 << 14;
// A reduction to fewer tiles than this is split into parts, each with totals of its own.
constexpr i64 kEnoughTasks = 32;
// A transposition needs several cache lines of each row on both sides, and so a larger tile.
constexpr i64 kTransposedBlock = 16 << 10;
// A loop that touches this many bytes has pushed its first results out of every cache by its end.
constexpr i64 kBytesBeyondCaches = 24 << 20;

// What all the threads share. Nothing in it depends on how many there are, so no sum does either.
struct Loop {
  explicit Loop(const po_call& call)
      : call(call),
        program(*static_cast<const Program*>(call.inputs[0].data)),
        operands(call.n_inputs - 2),
        space(call.inputs[1], operands + call.n_outputs, *this, leader()),
        tiles(space, block_elements(), transposed_axis(), first_output(true)),
        parts(std::clamp<i64>(tiles.reduced * tiles.most_elements() / kTaskElements, 1,
                              ceil_div(kEnoughTasks, tiles.kept))) {}

  // The operands, and then the outputs.
  const po_tensor& operator()(int k) const {
    return k < operands ? call.inputs[2 + k] : call.outputs[k - operands];
  }

  i64 block_elements() const {
    if (transposed_axis() >= 0) return kTransposedBlock / program.widest_item;
    const bool are_few = program.registers - operands <= kMostLongBlocks;
    return (are_few ? kLongBlock : kShortBlock) / program.widest_item;
  }

  // The first array that is a reduction's, or that is not; or else -1.
  int first_output(bool reduced) const {
    for (int i = 0; i < call.n_outputs; ++i) {
      if ((program.outputs()[i].fold >= 0) == reduced) return operands + i;
    }
    return -1;
  }

  // The array to walk in order: one that is written, or else the operand with the most axes.
  int leader() const {
    int best = first_output(false), most = -1;
    for (int k = 0, last = best < 0 ? operands : 0; k < last; ++k) {
      const po_tensor& x = (*this)(k);
      int axes = 0;
      for (int d = 0; d < x.ndim; ++d) axes += x.shape[d] > 1 && x.strides[d] != 0;
      if (axes > most) best = k, most = axes;
    }
    return best;
  }

  // If an operand is transposed, the axis along which it is dense; or else -1.
  int transposed_axis() const {
    for (int k = 0; k < operands; ++k) {
      const i64 item = item_size((*this)(k));
      for (int axis = 1; std::abs(space.strides(0)[k]) > item && axis < space.rank(); ++axis) {
        if (space.strides(axis)[k] == item) return axis;
      }
    }
    return -1;
  }

  // Whether to write past the cache, which spares reading the lines that are replaced. An output
  // that is also an operand has been read anyway.
  bool is_worth_streaming() const {
    if (space.elements() * program.widest_item * (operands + call.n_outputs) < kBytesBeyondCaches) {
      return false;
    }
    i64 bytes = 0;
    for (int k = 0; k < operands + call.n_outputs; ++k) {
      const po_tensor& x = (*this)(k);
      i64 own = item_size(x);
      for (int d = 0; d < x.ndim; ++d) own *= x.strides[d] ? x.shape[d] : 1;
      bytes += own;
      for (int j = 0; k >= operands && j < operands; ++j) {
        if ((*this)(j).data == x.data) return false;
      }
    }
    return bytes >= kBytesBeyondCaches && first_output(false) >= 0;
  }

  const po_call& call;
  const Program& program;
  const int operands;
  const Space space;
  const Tiles tiles;
  const i64 parts;
  const bool streams = is_worth_streaming();
  // A single pass in order is left to the processor's own prefetcher.
  const bool prefetches = streams || program.n_instructions > 1 || first_output(true) >= 0;
  // Of one register, or one output's totals. Primitives and `fill` may write past the count.
  const i64 block_bytes = round_up(tiles.most_elements() + 2 * kChunk, kChunk) * 8;
};

// One thread's registers.
class Worker {
 public:
  explicit Worker(const Loop& loop)
      : loop_(loop), outputs_(loop.program.outputs()), registers_(loop.program.registers) {
    // Kept between calls, which would otherwise spend their time on allocating it.
    thread_local std::vector<char> memory;
    const size_t blocks = registers_.size() + loop.call.n_outputs + 1;
    memory.resize(std::max<size_t>(memory.size(), blocks * loop.block_bytes + kCacheLine));
    char* next = memory.data() + -reinterpret_cast<std::uintptr_t>(memory.data()) % kCacheLine;
    spare_ = next, totals = next + loop.block_bytes, next = totals + totals_bytes(loop);
    const i64 register_bytes = loop.block_bytes / 8 * std::max<i64>(loop.program.widest_item, 4);
    for (Register& each : registers_) each.own = next, next += register_bytes;
  }

  static i64 totals_bytes(const Loop& loop) { return loop.call.n_outputs * loop.block_bytes; }

  // Computes `count` tiles, and moves the cursor past them. Reductions go to `sums`.
  void compute(Tiles::Cursor& tile, i64 count, char* sums) {
    for_each_reduction(tile, [&](int i, const Patch& kept) {
      fill(reinterpret_cast<i64*>(sums + i * loop_.block_bytes), outputs_[i].identity,
           kept.count());
    });
    for (; count > 0; --count, tile.advance()) {
      n_wanted_ = n_asked_ = 0;
      for (int k = 0; k < loop_.operands; ++k) {
        if (!registers_[k].is_constant) read(k, patch(tile, k));
      }
      execute(tile);
      for (int i = 0; i < loop_.call.n_outputs; ++i) emit(tile, i, sums + i * loop_.block_bytes);
    }
    if (loop_.streams) finish_streaming();
  }

  // Adds the totals of `parts - 1` more parts to those at `sums`, and writes the results.
  void finish(const Tiles::Cursor& tile, char* sums, i64 parts) {
    for_each_reduction(tile, [&](int i, const Patch& kept) {
      char* const own = sums + i * loop_.block_bytes;
      for (i64 part = 1; part < parts; ++part) {
        const Block other{own + part * totals_bytes(loop_), -1};
        run(outputs_[i].merge, {own, {other}, kept.count(), nullptr, 0, true, true});
      }
      run(outputs_[i].finish, {spare_, {{own, -1}}, kept.count(), nullptr, 0, false, false});
      kept.write_from(spare_);
    });
  }

  char* totals;

 private:
  struct Register {
    Block value;
    char* own;
    bool is_constant = false;  // An operand that has one value, which has been read.
    // For an operand, what `value` was read from. Copying a whole Patch would stall on its stores.
    const char* held = nullptr;
    i64 held_rows = 0, held_count = 0;
  };

  void run(i64 primitive, const Arguments& arguments) { primitives_[primitive].run(arguments); }

  Patch patch(const Tiles::Cursor& tile, int k) const {
    const po_tensor& array = loop_(k);
    return {static_cast<char*>(array.data) + tile.offset(k),
            item_size(array),
            tile.rows(),
            tile.columns(),
            tile.row_stride(k),
            tile.column_stride(k)};
  }

  // Calls body(i, where output i's totals for this tile go).
  template <class Body>
  void for_each_reduction(const Tiles::Cursor& tile, const Body& body) {
    for (int i = 0; i < loop_.call.n_outputs; ++i) {
      if (outputs_[i].fold < 0) continue;
      Patch kept = patch(tile, loop_.operands + i);
      if (!loop_.tiles.keeps_rows) kept.rows = 1;
      if (!loop_.tiles.keeps_columns) kept.columns = 1;
      body(i, kept);
    }
  }

  void read(int k, const Patch& from) {
    Register& to = registers_[k];
    if (from.data == to.held && from.rows == to.held_rows && from.count() == to.held_count) {
      return;  // It is broadcast, and the last tile had the same part of it.
    }
    // The next tile is likely to be as far again.
    if (to.held && from.is_dense() && loop_.prefetches) want(from.data + (from.data - to.held));
    if (!to.held) to.is_constant = loop_.space.is_constant(k);
    to.held = from.data, to.held_rows = from.rows, to.held_count = from.count();
    // A primitive would read a partial chunk to its end.
    const bool is_whole = from.count() % kChunk == 0 || loop_.program.n_instructions == 0;
    const bool is_direct = is_whole && from.is_dense() && !to.is_constant;
    to.value = is_direct ? Block{from.data, -1} : from.read_into(to.own);
  }

  void want(const char* data) {
    if (n_wanted_ < kMostWanted) wanted_[n_wanted_++] = data;
  }

  // What a primitive should ask for. Its own result costs nothing.
  const char* next_wanted(const char* result) {
    return n_asked_ < n_wanted_ ? wanted_[n_asked_++] : result;
  }

  // Reading a result back after it has been streamed would be slow.
  bool is_only_stored(const Instruction& instruction, bool is_last) const {
    const auto has_it = [&](const Output& output) { return output.source == instruction.result; };
    return is_last && std::count_if(outputs_, outputs_ + loop_.call.n_outputs, has_it) == 1;
  }

  // Where an instruction's result goes: straight to its output, if that is safe.
  char* destination(const Tiles::Cursor& tile, const Instruction& instruction, bool is_last) {
    if (instruction.output >= 0 && (!loop_.streams || is_only_stored(instruction, is_last))) {
      const Patch to = patch(tile, loop_.operands + instruction.output);
      const auto is_there = [&](const Register& operand) { return operand.value.data == to.data; };
      const auto operands = registers_.begin();
      const bool is_free = is_last || std::none_of(operands, operands + loop_.operands, is_there);
      if (is_free && to.is_dense() && to.count() % kChunk == 0 &&
          (!loop_.streams || to.can_stream()))
        return to.data;
    }
    return registers_[instruction.result].own;
  }

  void execute(const Tiles::Cursor& tile) {
    const i64 count = tile.rows() * tile.columns();
    const Instruction* next = loop_.program.instructions();
    const Instruction* const end = next + loop_.program.n_instructions;
    for (int i = 0; loop_.prefetches && !loop_.streams && i < loop_.call.n_outputs; ++i) {
      if (outputs_[i].fold < 0)
        want(patch(tile, loop_.operands + i).data + count * outputs_[i].source_item);
    }
    Arguments arguments{};
    for (; next < end; ++next) {
      Register& result = registers_[next->result];
      i64 mask = 0;
      for (int j = 0; j < kMostOperands; ++j) {
        // A field at a time: one wide load would wait for the two stores that have just made it.
        const volatile Block& operand = registers_[next->operands[j]].value;
        arguments.operands[j].data = operand.data;
        mask |= arguments.operands[j].mask = operand.mask;
      }
      // Uniform operands give a uniform result, which is computed once.
      arguments.count = mask ? count : 1, arguments.function = next->function;
      arguments.result = mask ? destination(tile, *next, next + 1 == end) : result.own;
      // The last instructions ask when streaming, so that reading and writing memory overlap.
      const bool asks = mask && (!loop_.streams || end - next <= n_wanted_ - n_asked_);
      arguments.ahead = asks ? next_wanted(result.own) : result.own;
      arguments.streams = loop_.streams && arguments.result != result.own;
      run(next->primitive, arguments);
      result.value = {arguments.result, mask};
      if (!mask && count > 1)
        Patch{result.own, next->result_item, 1, 1, 0, 0}.read_into(result.own);
    }
  }

  void emit(const Tiles::Cursor& tile, int i, char* sums) {
    const Output& output = outputs_[i];
    const i64 count = tile.rows() * tile.columns();
    Block value = registers_[output.source].value;
    if (!value.mask && count > 1) {
      with_item_of_size(output.source_item, [&](auto zero) {
        using T = decltype(zero);
        fill(reinterpret_cast<T*>(spare_), *value.from<T>(0), count);
      });
      value = {spare_, -1};
    }
    if (output.fold < 0) {
      const Patch to = patch(tile, loop_.operands + i);
      if (!loop_.streams || to.data == value.data || !to.can_stream())
        return to.write_from(value.data);
      return to.stream_from(value.data, next_wanted(value.data));
    }
    const Tiles& tiles = loop_.tiles;
    run(output.fold, {sums,
                      {value},
                      count,
                      nullptr,
                      tile.columns(),
                      tiles.keeps_rows,
                      tiles.keeps_columns,
                      next_wanted(value.data)});
  }

  const Loop& loop_;
  const Output* const outputs_;
  const Primitive* const primitives_ = all_primitives().data();
  std::vector<Register> registers_;
  char* spare_;
  static constexpr int kMostWanted = 8;
  const char* wanted_[kMostWanted];
  int n_wanted_ = 0, n_asked_ = 0;
};

void run_whole_runs(const Loop& loop, int threads) {
  const Tiles& tiles = loop.tiles;
  // Each task ends by waiting for its streamed stores, so those tasks are longer.
  const i64 step =
      ceil_div(kTaskElements * (loop.streams ? 8 : 1), tiles.reduced * tiles.most_elements());
  const bool reduces = loop.first_output(true) >= 0;
  parallel_for(ceil_div(tiles.kept, step), threads, [&](i64 task, int) {
    const Range own = piece(task, step, tiles.kept);
    Worker worker(loop);
    Tiles::Cursor tile(tiles, own.begin * tiles.reduced);
    if (!reduces) return worker.compute(tile, own.size(), nullptr);
    for (i64 k = own.begin; k < own.end; ++k) {
      const Tiles::Cursor first = tile;
      worker.compute(tile, tiles.reduced, worker.totals);
      worker.finish(first, worker.totals, 1);
    }
  });
}

void run_in_parts(const Loop& loop, int threads) {
  const Tiles& tiles = loop.tiles;
  const i64 each = Worker::totals_bytes(loop);
  const Buffer<char> totals(tiles.kept * loop.parts * each);
  parallel_for(tiles.kept * loop.parts, threads, [&](i64 task, int) {
    const i64 part = task % loop.parts, begin = tiles.reduced * part / loop.parts;
    Tiles::Cursor tile(tiles, task / loop.parts * tiles.reduced + begin);
    const i64 count = tiles.reduced * (part + 1) / loop.parts - begin;
    Worker(loop).compute(tile, count, totals.get() + task * each);
  });
  Worker worker(loop);
  for (i64 k = 0; k < tiles.kept; ++k) {
    worker.finish({tiles, k * tiles.reduced}, totals.get() + k * loop.parts * each, loop.parts);
  }
}

const CpuKernel kernel("loop", [](const po_call& call) {
  const Loop loop(call);
  const i64 elements = loop.space.elements();
  const int threads = elements > kTaskElements ? threads_for(elements * loop.program.cycles) : 1;
  loop.parts > 1 ? run_in_parts(loop, threads) : run_whole_runs(loop, threads);
});

}  // namespace
}  // namespace po::graph
