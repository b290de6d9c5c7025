// Work is queued on streams, and runs only when the host waits for it. So a missing wait shows.
// All of these need the driver's lock.
#pragma once

#include <cuda.h>

#include <functional>

namespace sim {

// It runs while the device's memory is open.
using Work = std::function<void()>;

// Queues the work, or adds it to the graph that the stream is capturing.
CUresult enqueue(CUstream stream, Work work);

bool is_capturing(CUstream stream);

// Runs a stream's work, and only as much of the others' as that has to wait for.
CUresult finish(CUstream stream);
CUresult finish_all();

// For a call such as cuMemAlloc, which a capture cannot see. Only a relaxed capture allows those.
CUresult uncaptured_call();

}  // namespace sim
