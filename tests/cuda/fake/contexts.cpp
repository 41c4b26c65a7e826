#include "contexts.h"

#include "capture.h"
#include "devices.h"
#include "regions.h"

namespace fake {
namespace {

Handles<Context, CUcontext> contexts("context");
auto &all_contexts = lasting<std::vector<Context *>>();
auto &primaries = lasting<std::map<CUdevice, Context *>>();

// An array, so that it is still there for calls from the destructors of other thread-locals.
thread_local Context *context_stack[64];
thread_local std::size_t context_depth;

Context *top() { return context_depth ? context_stack[context_depth - 1] : nullptr; }

void push(Context &context) {
    if (context_depth == std::size(context_stack))
        complain(CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and not popped");
    context_stack[context_depth++] = &context;
}

Context &new_context(CUdevice device, bool is_primary) {
    physical(device);
    auto context = std::make_shared<Context>(Context{nullptr, device, is_primary, !is_primary});
    context->handle = contexts.add(context);
    all_contexts.push_back(context.get());
    return *context;
}

Context &primary(CUdevice device) {
    if (!primaries.count(device)) primaries.emplace(device, &new_context(device, true));
    return *primaries[device];
}

Context &context_of(CUcontext handle) {
    require(handle, CUDA_ERROR_INVALID_CONTEXT);
    return *contexts.get(handle);
}

void destroy(Context &context) {
    drain(context);
    free_regions_of(context);
    context.is_alive = false;
    context.lives++;
    context.error = CUDA_SUCCESS;
    context.peers.clear();
    for (auto &stream : context.streams) stream->is_alive = false;
    context.streams.clear();
    context.legacy = nullptr;
}

} // namespace

void Context::check() const {
    require(is_alive, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    require(!error, error);
}

Context &current() {
    if (!top()) fail(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    top()->check();
    Context &context = top()->primary ? *top()->primary : *top();
    context.check();
    return context;
}

Context *current_green() { return top() && top()->primary ? top() : nullptr; }

Context &green_of(CUgreenCtx handle) {
    Context &green = context_of(CUcontext(handle));
    require(green.primary && green.is_alive, CUDA_ERROR_INVALID_CONTEXT);
    return green;
}

// Work that comes during the wait is waited for too.
void drain_all() {
    for (std::size_t i = 0; i < all_contexts.size();) {
        if (all_contexts[i]->unfinished.empty()) i++;
        else drain(*all_contexts[std::exchange(i, 0)]);
    }
}

} // namespace fake

using namespace fake;

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    return ENTER([&] {
        Context &context = primary(device);
        store(out, context.handle);
        context.is_alive = true;
        context.retains++;
        counter("live.retains")++;
    });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return ENTER([&] {
        Context &context = primary(device);
        require(context.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
        counter("live.retains")--;
        if (--context.retains == 0) destroy(context);
    });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return ENTER([&] {
        store(flags, 0);
        store(active, primary(device).is_alive);
    });
}

CUresult cuCtxCreate_v2(CUcontext *out, unsigned, CUdevice device) {
    return ENTER([&] {
        Context &context = new_context(device, false);
        store(out, context.handle);
        push(context);
    });
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
    return ENTER([&] {
        Context &context = context_of(handle);
        require(context.is_alive && !context.is_primary, CUDA_ERROR_INVALID_CONTEXT);
        destroy(context);
        if (top() == &context) context_depth--;
    });
}

CUresult cuCtxGetCurrent(CUcontext *out) {
    return ENTER([&] { store(out, top() ? top()->handle : nullptr); });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    return ENTER([&] {
        Context *context = handle ? &context_of(handle) : nullptr;
        if (context_depth) context_depth--;
        if (context) push(*context);
    });
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
    return ENTER([&] { push(context_of(handle)); });
}

CUresult cuCtxPopCurrent_v2(CUcontext *out) {
    return ENTER([&] {
        require(top(), CUDA_ERROR_INVALID_CONTEXT);
        store_if_asked(out, top()->handle);
        context_depth--;
    });
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return ENTER([&] { store(device, current().device); });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long *id) {
    return ENTER([&] {
        const Context &context = handle ? context_of(handle) : current();
        require(context.is_alive, CUDA_ERROR_CONTEXT_IS_DESTROYED);
        // Other processes have the same numbers, as with a real driver.
        store(id, std::uint64_t(context.lives) << 32 | std::uint32_t(std::uint64_t(context.handle)));
    });
}

CUresult cuCtxSynchronize() {
    return ENTER([&] {
        Context &context = current();
        for (auto &stream : context.streams) refuse_if_capturing(*stream);
        refuse_during_capture();
        drain(context);
        context.check();
    });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
    return ENTER([&] {
        Context &own = current(), &peer = context_of(handle);
        require(flags == 0);
        require(are_peers(own.device, peer.device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        require(own.peers.insert(&peer).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    });
}

CUresult cuCtxDisablePeerAccess(CUcontext handle) {
    return ENTER([&] {
        require(current().peers.erase(&context_of(handle)), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    });
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    return ENTER([&] {
        current();
        store_if_asked(least, 0);
        store_if_asked(greatest, -5);
    });
}

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, int type) {
    return ENTER([&] {
        require(type == CU_DEV_RESOURCE_TYPE_SM);
        store(resource, CUdevResource{{std::uint64_t(physical(device))}});
    });
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *out, CUdevResource *resources,
                                   unsigned count) {
    return ENTER([&] {
        require(resources && count == 1);
        store(out, CUdevResourceDesc(new_handle()));
    });
}

CUresult cuGreenCtxCreate(CUgreenCtx *out, CUdevResourceDesc resources, CUdevice device,
                          unsigned flags) {
    return ENTER([&] {
        require(out && resources && flags == CU_GREEN_CTX_DEFAULT_STREAM);
        Context &green = new_context(device, false);
        green.primary = &primary(device);
        green.primary->is_alive = true;
        green.primary->retains++;
        *out = CUgreenCtx(green.handle);
    });
}

CUresult cuGreenCtxDestroy(CUgreenCtx handle) {
    return ENTER([&] {
        Context &green = green_of(handle);
        green.is_alive = false;
        if (--green.primary->retains == 0) destroy(*green.primary);
    });
}

CUresult cuCtxFromGreenCtx(CUcontext *out, CUgreenCtx handle) {
    return ENTER([&] { store(out, green_of(handle).handle); });
}
