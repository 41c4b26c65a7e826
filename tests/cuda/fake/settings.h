// The test driver's settings, which it reads from the environment at its first call.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace fake {

enum class Schedule {
    random, // any step that may run, with short pauses
    late,   // only what the host waits for, until nothing else can run; the newest step first
    serial, // one in-order queue for each context
    eager,  // the oldest step, at once
};

// A bug that the driver simulates in libcollrs, by changing that library's calls and no others.
enum class Sabotage {
    none,
    drop_wait,       // waits on memory pass at once
    drop_event_wait, // so do waits on events
    drop_reset,      // stream writes of zero are lost
    early_free,      // its memory is freed as soon as a copy that uses it is queued
    early_release,   // graphs do not keep its user objects
    late_load,       // its kernels are loaded at their first launch
};

struct Settings {
    Schedule schedule;
    Sabotage sabotage;
    unsigned seed;
    int driver_version, compute_capability;
    // The physical number of each visible device.
    std::vector<int> devices;
    std::string peers;
    std::map<int, int> attributes;
    std::size_t queue_depth;
    int start_seconds, stall_seconds;
    bool launch_blocking, allocation_drains, trace;
    // Entries of the form name:code[:skip[:count]].
    std::vector<std::string> failures;
};

const Settings &settings();
std::vector<std::string> split(const std::string &text, char separator);

} // namespace fake
