// What every entry point shares: the one lock, failures, counters and handles.
#pragma once

#include "../driver_api.h"
#include "settings.h"

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#pragma GCC visibility push(default)
#define DECLARE_CALL(name, ...) extern "C" CUresult name(__VA_ARGS__);
DRIVER_CALLS(DECLARE_CALL)
GREEN_CALLS(DECLARE_CALL)
#undef DECLARE_CALL
#include "control.h"
#pragma GCC visibility pop

// An entry point's body is a lambda, which runs under the lock and fails by throwing.
#define ENTER(...) fake::enter(__func__, __builtin_return_address(0), true, __VA_ARGS__)
#define ENTER_UNINITIALISED(...)                                                                   \
    fake::enter(__func__, __builtin_return_address(0), false, __VA_ARGS__)

namespace fake {

// The driver's threads outlive `main`, so no state that they use may have a destructor run.
template <class T> T &lasting() { return *new T(); }

// Guards all of the driver's state.
std::mutex &driver_lock();

struct Failure {
    CUresult code;
    std::string why;
};

CUresult enter(const char *name, const void *caller, bool needs_init,
               const std::function<void()> &body);
void initialise();

[[noreturn]] void fail(CUresult code, std::string why = "");
inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) fail(code);
}
// Reports and fails a call whose effect on a real driver is undefined.
[[noreturn]] void complain(CUresult code, const std::string &why);

template <class T, class V> void store(T *out, V value) {
    require(out);
    *out = value;
}
template <class T, class V> void store_if_asked(T *out, V value) {
    if (out) *out = value;
}

__attribute__((format(printf, 1, 2))) std::string format(const char *pattern, ...);
void say(const std::string &line);
long long &counter(const std::string &name);

// Whether libcollrs made the current call.
bool from_library();
inline bool sabotaged(Sabotage how) { return settings().sabotage == how && from_library(); }
// Marks this thread as the one that runs host functions, which may not call the driver.
void forbid_calls();

// A number that is never given again, and is not the address of anything.
std::uint64_t new_handle();

template <class T, class Handle> class Handles {
  public:
    explicit Handles(const char *noun) : noun(noun) {}

    Handle add(std::shared_ptr<T> object) {
        Handle handle = Handle(new_handle());
        objects[handle] = std::move(object);
        return handle;
    }

    std::shared_ptr<T> get(Handle handle) const {
        require(handle, CUDA_ERROR_INVALID_HANDLE);
        auto found = objects.find(handle);
        if (found == objects.end())
            complain(CUDA_ERROR_INVALID_HANDLE,
                     format("%#llx is not a live %s", (unsigned long long)handle, noun));
        return found->second;
    }

    std::shared_ptr<T> take(Handle handle) {
        std::shared_ptr<T> object = get(handle);
        objects.erase(handle);
        return object;
    }

  private:
    const char *noun;
    std::map<Handle, std::shared_ptr<T>> &objects = lasting<std::map<Handle, std::shared_ptr<T>>>();
};

} // namespace fake
