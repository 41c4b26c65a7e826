#include "entry.h"

#include <atomic>
#include <cstdarg>
#include <cstring>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

const int fakeCudaMarker = 1;

namespace fake {
namespace {

struct Injection {
    CUresult code;
    int skip, count;
};

bool initialised;
// As with a real driver, the child of an initialised process cannot use CUDA.
std::atomic<bool> forked;
thread_local bool calls_forbidden, called_by_library;
thread_local const char *current_call = "";

std::map<std::string, Injection> &injections() {
    static auto &all = []() -> auto & {
        auto &read = lasting<std::map<std::string, Injection>>();
        for (const std::string &entry : settings().failures) {
            std::vector<std::string> parts = split(entry, ':');
            auto part = [&](std::size_t i, int otherwise) {
                return i < parts.size() ? std::stoi(parts[i]) : otherwise;
            };
            read[parts.at(0)] = {part(1, CUDA_ERROR_UNKNOWN), part(2, 0), part(3, INT32_MAX)};
        }
        return read;
    }();
    return all;
}

void inject(const char *name) {
    auto found = injections().find(name);
    if (found == injections().end()) return;
    Injection &injection = found->second;
    if (injection.skip > 0) injection.skip--;
    else if (injection.count > 0) injection.count--, fail(injection.code, "injected");
}

bool is_in_library(const void *address) {
    thread_local std::map<const void *, bool> *known = new std::map<const void *, bool>;
    auto [entry, is_new] = known->try_emplace(address);
    Dl_info info;
    if (is_new) entry->second = dladdr(address, &info) && std::strstr(info.dli_fname, "libcollrs.");
    return entry->second;
}

void count_call(const char *name) {
    counter(name)++;
    if (!called_by_library) return;
    counter("library.calls")++;
    char thread[16];
    prctl(PR_GET_NAME, thread);
    if (gettid() != getpid() && !std::strncmp(thread, "collrs-", 7) &&
        std::strcmp(thread, "collrs-init"))
        counter("library.foreign_calls")++;
}

const char *error_name(CUresult code) {
#define NAME_ERROR(name, value)                                                                    \
    if (code == value) return "CUDA_ERROR_" #name;
    CUDA_ERRORS(NAME_ERROR)
#undef NAME_ERROR
    return code == CUDA_SUCCESS ? "CUDA_SUCCESS" : nullptr;
}

} // namespace

std::mutex &driver_lock() {
    static std::mutex &lock = lasting<std::mutex>();
    return lock;
}

CUresult enter(const char *name, const void *caller, bool needs_init,
               const std::function<void()> &body) {
    if (forked) return CUDA_ERROR_NOT_INITIALIZED;
    called_by_library = is_in_library(caller);
    current_call = name;
    std::lock_guard<std::mutex> held(driver_lock());
    Failure outcome{CUDA_SUCCESS, ""};
    try {
        count_call(name);
        if (calls_forbidden) complain(CUDA_ERROR_NOT_PERMITTED, "called from a host function");
        inject(name);
        require(initialised || !needs_init, CUDA_ERROR_NOT_INITIALIZED);
        body();
    } catch (const Failure &failure) {
        outcome = failure;
    }
    if (settings().trace && outcome.code != CUDA_ERROR_NOT_READY)
        say(format("%s%s gave %d %s", called_by_library ? "collrs: " : "", name, outcome.code,
                   outcome.why.c_str()));
    return outcome.code;
}

void initialise() {
    if (initialised) return;
    sleep(settings().start_seconds);
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    initialised = true;
}

void fail(CUresult code, std::string why) { throw Failure{code, std::move(why)}; }

void complain(CUresult code, const std::string &why) {
    counter("complaints")++;
    say(format("%s: %s", current_call, why.c_str()));
    fail(code);
}

std::string format(const char *pattern, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, pattern);
    std::vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

void say(const std::string &line) {
    std::fprintf(stderr, "test driver [%d]: %s\n", getpid(), line.c_str());
}

long long &counter(const std::string &name) {
    static auto &counters = lasting<std::map<std::string, long long>>();
    return counters[name];
}

bool from_library() { return called_by_library; }

void forbid_calls() { calls_forbidden = true; }

std::uint64_t new_handle() {
    static std::uint64_t last = 0xfa4e'0000'0000'0000;
    return last += 16;
}

} // namespace fake

using namespace fake;

long long fakeCudaCounter(const char *name) {
    std::lock_guard<std::mutex> held(driver_lock());
    return counter(name);
}

void fakeCudaFail(const char *entry_point, int code, int skip, int count) {
    std::lock_guard<std::mutex> held(driver_lock());
    injections()[entry_point] = {code, skip, count};
}

CUresult cuGetErrorName(CUresult code, const char **name) {
    *name = error_name(code);
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text) { return cuGetErrorName(code, text); }

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int, uint64_t, int *status) {
#define LIST_CALL(name, ...) {#name, reinterpret_cast<void *>(name)},
    static const std::pair<const char *, void *> calls[] = {DRIVER_CALLS(LIST_CALL)};
#undef LIST_CALL
    return ENTER_UNINITIALISED([&] {
        require(symbol && function);
        *function = nullptr;
        // The list has a name's newer version after the older.
        for (auto [name, address] : calls)
            if (std::string(symbol) == name || std::string(symbol) + "_v2" == name)
                *function = address;
        store_if_asked(status, !*function);
    });
}
