// Streams, and what is put on them.
#pragma once

#include "contexts.h"

#include <deque>

namespace fake {

struct Capture;

struct Stream {
    Context *context;
    std::uint64_t id;
    // Whether it and the legacy stream wait for each other.
    bool is_blocking;
    bool is_alive = true;
    StepRef tail{};
    // The last step of each call that may still be in the queue, which is bounded.
    std::deque<StepRef> calls{};
    // While it is captured: the nodes that the next one will follow.
    std::shared_ptr<Capture> capture{};
    std::vector<CUgraphNode> frontier{};
    // The green context that it was made in, if any.
    Context *green = nullptr;

    bool is_legacy() const { return context->legacy.get() == this; }
};

using StreamRef = std::shared_ptr<Stream>;

// The special handles mean streams of the current context.
StreamRef stream_of(CUstream handle);
// The same, for a call that queues work: that needs a current context, and room in the queue.
StreamRef stream_for_work(CUstream handle);

// Queues or captures one call's steps, the first also after `also_after`. Returns the last, or
// null if they were captured.
StepRef enqueue(Stream &stream, std::vector<Work> steps, std::vector<StepRef> also_after = {});
// With CUDA_LAUNCH_BLOCKING=1, waits for the step.
void block_if_asked(const Stream &stream, const StepRef &step);

} // namespace fake
