// Streams, events and graphs, with the rules of capture that cuda.h and the programming guide give.
#include "streams.h"

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "state.h"

struct CUgraph_st {
  std::vector<sim::Work> nodes;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  int device;
};

namespace sim {
namespace {

struct Stream;

// The point at which a stream has done this much of its work.
struct Mark {
  Stream* stream;
  long count;
};

struct Capture {
  Stream* origin;
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  CUgraph_st graph;
  std::set<Stream*> unjoined;  // Those with work that the origin does not wait for.
  bool is_valid = true;
};

struct Queued {
  std::vector<Mark> after;
  Work work;
};

struct Stream {
  bool is_legacy = false, is_blocking = true;
  std::deque<Queued> waiting;
  long done = 0;
  std::shared_ptr<Capture> capture;

  Mark end() { return {this, done + static_cast<long>(waiting.size())}; }
};

// Never destroyed, as memory is still freed while the process exits.
auto& streams = *new std::map<int, std::map<CUstream, Stream>>;
auto& waits = *new std::vector<long>;
auto& graph_launches = *new std::vector<long>;
long live_graphs = 0;

std::map<CUstream, Stream>& device_streams() { return streams[current_device()]; }

// A handle that we did not create stands for a blocking stream of another library.
Stream& find(CUstream handle) {
  if (handle == CU_STREAM_LEGACY) handle = nullptr;
  Stream& stream = device_streams()[handle];
  stream.is_legacy = !handle;
  return stream;
}

CUresult invalidate(Capture& capture, CUresult result, const char* reason) {
  return capture.is_valid = false, refuse(result, reason);
}

// The legacy stream and the blocking ones wait for each other.
CUresult add_implicit_waits(Stream& stream, std::vector<Mark>& after) {
  for (auto& [_, other] : device_streams()) {
    if (&other == &stream || !stream.is_blocking || !other.is_blocking) continue;
    if (stream.is_legacy && other.capture) {
      return invalidate(*other.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                        "the legacy stream is used while a blocking stream is capturing");
    }
    if ((stream.is_legacy || other.is_legacy) && !other.waiting.empty())
      after.push_back(other.end());
  }
  return CUDA_SUCCESS;
}

CUresult queue(Stream& stream, Work work, std::vector<Mark> after = {}) {
  if (const auto& capture = stream.capture) {
    if (!capture->is_valid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (&stream != capture->origin) capture->unjoined.insert(&stream);
    return capture->graph.nodes.push_back(std::move(work)), CUDA_SUCCESS;
  }
  if (const CUresult result = add_implicit_waits(stream, after)) return result;
  return stream.waiting.push_back({std::move(after), std::move(work)}), CUDA_SUCCESS;
}

void run_to(Mark mark) {
  Stream& stream = *mark.stream;
  while (stream.done < mark.count) {
    for (const Mark& earlier : stream.waiting.front().after) run_to(earlier);
    if (!fault() && !setting("DRY", 0)) stream.waiting.front().work();
    stream.waiting.pop_front(), ++stream.done;
  }
}

CUresult wait_for(const std::vector<Mark>& marks) {
  bool has_work = false;
  for (const Mark& mark : marks) has_work |= mark.stream->done < mark.count;
  const bool runs = has_work && !setting("DRY", 0);
  if (runs) open_memory();
  for (const Mark& mark : marks) run_to(mark);
  if (runs && !close_memory())
    poison(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel wrote outside its arrays");
  return fault();
}

CUresult refuse_wait(Capture& capture) {
  return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "the host waits for a stream that is capturing");
}

}  // namespace

CUresult enqueue(CUstream stream, Work work) { return queue(find(stream), std::move(work)); }

bool is_capturing(CUstream stream) { return find(stream).capture != nullptr; }

CUresult finish(CUstream handle) {
  Stream& stream = find(handle);
  if (stream.capture) return refuse_wait(*stream.capture);
  std::vector<Mark> marks{stream.end()};
  const CUresult result = stream.is_legacy ? add_implicit_waits(stream, marks) : CUDA_SUCCESS;
  return result ? result : wait_for(marks);
}

CUresult finish_all() {
  std::vector<Mark> marks;
  for (auto& [_, stream] : device_streams()) {
    if (stream.capture) return refuse_wait(*stream.capture);
    marks.push_back(stream.end());
  }
  return wait_for(marks);
}

CUresult uncaptured_call() {
  for (auto& [_, stream] : device_streams()) {
    const auto& capture = stream.capture;
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        capture->thread == std::this_thread::get_id()) {
      return invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "only a relaxed capture allows this call");
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace sim

using namespace sim;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  Mark mark{};  // It has no stream until it is recorded.
  std::weak_ptr<Capture> capture;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

// The streams that the host has waited for, with 0 for a whole context.
extern "C" long sim_wait_count() { return waits.size(); }
extern "C" long sim_wait(long index) { return waits[index]; }
// The nodes of each graph that has been launched.
extern "C" long sim_graph_count() { return graph_launches.size(); }
extern "C" long sim_graph(long index) { return graph_launches[index]; }
extern "C" long sim_live_graphs() { return live_graphs; }

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  const Call call;
  *handle = reinterpret_cast<CUstream>(new char);
  return find(*handle).is_blocking = !(flags & CU_STREAM_NON_BLOCKING), call.status;
}

// Its queued work still has to run, so it stays.
CUresult cuStreamDestroy(CUstream) { return Call().status; }

CUresult cuStreamSynchronize(CUstream stream) {
  const Call call;
  waits.push_back(reinterpret_cast<long>(stream ? stream : CU_STREAM_LEGACY));
  return call.status ? call.status : finish(stream);
}

CUresult cuCtxSynchronize() {
  const Call call;
  return waits.push_back(0), call.status ? call.status : finish_all();
}

CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st, Call().status; }

CUresult cuEventDestroy(CUevent event) { return delete event, Call().status; }

CUresult cuEventRecord(CUevent event, CUstream handle) {
  const Call call;
  if (call.status) return call.status;
  Stream& stream = find(handle);
  const auto stamp = [time = event->time] { *time = Clock::now(); };
  const CUresult result = stream.capture ? CUDA_SUCCESS : queue(stream, stamp);
  return event->mark = stream.end(), event->capture = stream.capture, result;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  const Call call;
  if (call.status || !event->mark.stream) return call.status;
  Stream& stream = find(handle);
  const auto capture = event->capture.lock();
  if (stream.capture && stream.capture != capture) {
    return invalidate(
        *stream.capture,
        capture ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        "a capture waits for work outside it");
  }
  if (!capture) return queue(stream, [] {}, {event->mark});
  if (stream.is_legacy) {
    return invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                      "the legacy stream cannot join a capture");
  }
  if (&stream == capture->origin) capture->unjoined.erase(event->mark.stream);
  return stream.capture = capture, CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  const Call call;
  if (call.status || !event->mark.stream) return call.status;
  if (const auto capture = event->capture.lock())
    return invalidate(*capture, CUDA_ERROR_CAPTURED_EVENT, "the host waits for a captured event");
  return wait_for({event->mark});
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const Call call;
  for (const Mark& mark : {start->mark, end->mark}) {
    if (!mark.stream) return CUDA_ERROR_INVALID_HANDLE;
    if (mark.stream->done < mark.count) return CUDA_ERROR_NOT_READY;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return call.status;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  const Call call;
  if (call.status) return call.status;
  Stream& stream = find(handle);
  if (stream.is_legacy)
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
  if (stream.capture) return refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
  return stream.capture = std::make_shared<Capture>(Capture{&stream, mode}), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  const Call call;
  *graph = nullptr;
  if (call.status) return call.status;
  const auto capture = find(handle).capture;
  if (!capture) return refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  if (capture->origin != &find(handle)) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture->thread != std::this_thread::get_id()) {
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  }
  for (auto& [_, stream] : device_streams()) {
    if (stream.capture == capture) stream.capture = nullptr;
  }
  if (!capture->is_valid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (!capture->unjoined.empty()) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  return *graph = new CUgraph_st(std::move(capture->graph)), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, Call().status; }

CUresult cuGraphInstantiate(CUgraphExec* result, CUgraph graph, unsigned long long) {
  const Call call;
  if (call.status) return call.status;
  *result = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph), current_device()};
  return ++live_graphs, CUDA_SUCCESS;
}

// As on a card, a launch that is already queued still runs.
CUresult cuGraphExecDestroy(CUgraphExec executable) {
  const Call call;
  return delete executable, --live_graphs, call.status;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const Call call;
  if (call.status) return call.status;
  if (executable->device != current_device())
    return refuse(CUDA_ERROR_INVALID_CONTEXT, "the graph was made on another device");
  graph_launches.push_back(executable->graph->nodes.size());
  return enqueue(stream, [graph = executable->graph] {
    for (const Work& node : graph->nodes) {
      if (!fault()) node();
    }
  });
}
