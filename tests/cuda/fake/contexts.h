// Contexts, and each thread's stack of them.
#pragma once

#include "scheduler.h"

#include <set>

namespace fake {

struct Stream;

// Never deallocated, so a pointer to one stays valid.
struct Context {
    CUcontext handle;
    CUdevice device;
    bool is_primary, is_alive;
    int retains = 0;
    // How often it has been destroyed. A primary one comes back under the same handle.
    unsigned lives = 0;
    // A failure of queued work. It is final.
    CUresult error = CUDA_SUCCESS;
    // The contexts whose memory this one has been given access to.
    std::set<const Context *> peers{};
    std::map<std::uint64_t, StepRef> unfinished{};
    std::shared_ptr<Stream> legacy{};
    std::vector<std::shared_ptr<Stream>> streams{};
    // For a green context, the primary one. That has its memory, its events and its work; the green
    // one has only a handle and a default stream.
    Context *primary = nullptr;

    // Fails if the context has been destroyed, or has failed.
    void check() const;
};

// The calling thread's context, checked. A green one stands for its primary.
Context &current();
// The calling thread's context if that is green, or else null.
Context *current_green();
Context &green_of(CUgreenCtx handle);
// Waits for the work of every context, as a change to pinned memory may: all of them map it.
void drain_all();

} // namespace fake
