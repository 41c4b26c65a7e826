#include "streams.h"

#include "capture.h"

#include <algorithm>
#include <unistd.h>

namespace fake {
namespace {

Handles<Stream, CUstream> streams("stream");

StreamRef new_stream(Context &context, bool is_blocking) {
    static std::uint64_t last_id;
    context.streams.push_back(std::make_shared<Stream>(Stream{&context, ++last_id, is_blocking}));
    return context.streams.back();
}

StreamRef legacy_stream(Context &context) {
    if (!context.legacy) context.legacy = new_stream(context, true);
    return context.legacy;
}

// Nothing promises that it and the primary context's legacy stream wait for each other.
StreamRef default_stream(Context &green) {
    if (!green.legacy) green.legacy = new_stream(*green.primary, false);
    green.legacy->green = &green;
    return green.legacy;
}

StreamRef per_thread_stream(Context &context) {
    static auto &all = lasting<std::map<std::pair<pid_t, Context *>, StreamRef>>();
    StreamRef &stream = all[{gettid(), &context}];
    if (!stream || !stream->is_alive) stream = new_stream(context, true);
    return stream;
}

// What a stream's next step follows: its own last, and whatever the legacy stream's rules add.
std::vector<StepRef> predecessors(Stream &stream) {
    std::vector<StepRef> steps{stream.tail};
    if (stream.is_legacy()) {
        refuse_legacy_use(*stream.context, true);
        for (const StreamRef &other : stream.context->streams)
            if (other->is_blocking) steps.push_back(other->tail);
    } else if (stream.is_blocking) {
        steps.push_back(legacy_stream(*stream.context)->tail);
    }
    return steps;
}

std::vector<StepRef> awaited_by_host(Stream &stream) {
    refuse_if_capturing(stream);
    refuse_during_capture();
    return stream.is_legacy() ? predecessors(stream) : std::vector<StepRef>{stream.tail};
}

void create_stream(CUstream *out, unsigned flags) {
    require(out && flags <= CU_STREAM_NON_BLOCKING);
    *out = streams.add(new_stream(current(), flags == 0));
    streams.get(*out)->green = current_green();
    counter("live.streams")++;
}

} // namespace

StreamRef stream_of(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) {
        Context &context = current();
        return current_green() ? default_stream(*current_green()) : legacy_stream(context);
    }
    if (handle == CU_STREAM_PER_THREAD) return per_thread_stream(current());
    StreamRef stream = streams.get(handle);
    require(stream->is_alive, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    stream->context->check();
    if (stream->green) stream->green->check();
    return stream;
}

StreamRef stream_for_work(CUstream handle) {
    current();
    StreamRef stream = stream_of(handle);
    for (std::deque<StepRef> &calls = stream->calls; !stream->capture;) {
        while (!calls.empty() && calls.front()->done) calls.pop_front();
        if (calls.size() < settings().queue_depth) break;
        await(calls.front());
    }
    return stream;
}

StepRef enqueue(Stream &stream, std::vector<Work> steps, std::vector<StepRef> also_after) {
    if (stream.capture) {
        for (Work &work : steps) capture_node(stream, {std::move(work)});
        return nullptr;
    }
    std::vector<StepRef> before = predecessors(stream);
    before.insert(before.end(), also_after.begin(), also_after.end());
    for (Work &work : steps) {
        stream.tail = submit(*stream.context, stream.id, std::move(work), before);
        before = {stream.tail};
    }
    stream.calls.push_back(stream.tail);
    return stream.tail;
}

void block_if_asked(const Stream &stream, const StepRef &step) {
    if (!settings().launch_blocking) return;
    await(step);
    stream.context->check();
}

} // namespace fake

using namespace fake;

CUresult cuStreamCreate(CUstream *out, unsigned flags) {
    return ENTER([&] { create_stream(out, flags); });
}

CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int) {
    return ENTER([&] { create_stream(out, flags); });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
    return ENTER([&] {
        StreamRef stream = streams.take(handle);
        counter("live.streams")--;
        // Its work goes on, and the legacy stream must still wait for that.
        stream->is_alive = false;
        std::vector<StreamRef> &all = stream->context->streams;
        auto is_spent = [](const StreamRef &s) {
            return !s->is_alive && (!s->tail || s->tail->done);
        };
        all.erase(std::remove_if(all.begin(), all.end(), is_spent), all.end());
    });
}

CUresult cuStreamQuery(CUstream handle) {
    return ENTER([&] {
        bool is_idle = true;
        for (const StepRef &step : awaited_by_host(*stream_of(handle))) is_idle &= demand(step);
        require(is_idle, CUDA_ERROR_NOT_READY);
    });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return ENTER([&] {
        StreamRef stream = stream_of(handle);
        for (const StepRef &step : awaited_by_host(*stream)) await(step);
        stream->context->check();
    });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *out) {
    return ENTER([&] {
        StreamRef stream = stream_of(handle);
        store(out, (stream->green ? stream->green : stream->context)->handle);
    });
}

CUresult cuGreenCtxStreamCreate(CUstream *out, CUgreenCtx handle, unsigned flags, int) {
    return ENTER([&] {
        require(out && flags == CU_STREAM_NON_BLOCKING);
        Context &green = green_of(handle);
        *out = streams.add(new_stream(*green.primary, false));
        streams.get(*out)->green = &green;
        counter("live.streams")++;
    });
}

CUresult cuStreamGetGreenCtx(CUstream handle, CUgreenCtx *out) {
    return ENTER([&] {
        const Context *green = stream_of(handle)->green;
        store(out, CUgreenCtx(green ? green->handle : nullptr));
    });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) {
    return ENTER([&] { store(flags, !stream_of(handle)->is_blocking); });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
    return ENTER([&] { store(id, stream_of(handle)->id); });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data) {
    return ENTER([&] {
        require(function);
        enqueue(*stream_for_work(handle),
                {{"a host function", [=] { function(data); }, nullptr, true}});
    });
}
