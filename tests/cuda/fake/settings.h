// The test driver's settings, which it reads from the environment at its first call.
//
// The driver takes the liberties that CUDA's documentation allows. The host cannot read a device
// address. Every copy, kernel and stream operation has its range and its memory's lifetime checked
// when it runs. New memory is not zero. A free and a kernel's loading wait for the whole context,
// and a change to pinned memory for all contexts. Pageable and host-to-host copies block, and queues
// fill. Kernels are the real source, compiled for the host. ../driver_api.h lists its entry points,
// and control.h its counters.
//
//   Variable                     Default  Meaning
//   FAKE_CUDA_SCHEDULE           random   See Schedule. The cases take the first three in turn
//   FAKE_CUDA_SEED               1        Seeds the choices. The timing of threads still varies
//   FAKE_CUDA_DEVICES            4        The number of devices
//   FAKE_CUDA_PEERS              all      Which of them reach each other: all, none, or as 0-1,2-3
//   FAKE_CUDA_VERSION            12040    The driver's version
//   FAKE_CUDA_SM                 90       The compute capability
//   FAKE_CUDA_ATTRIBUTES                  Device attributes by number, as 102=0,122=0
//   FAKE_CUDA_QUEUE_DEPTH        1024     The calls that a stream holds before one blocks
//   FAKE_CUDA_ALLOCATION_DRAINS  0        1: allocations wait as frees do
//   FAKE_CUDA_START              0        The seconds that a process's first cuInit takes
//   FAKE_CUDA_FAIL                        NAME:CODE[:SKIP[:COUNT]]: that entry point fails so
//   FAKE_CUDA_SABOTAGE           none     See Sabotage, with hyphens for underscores
//   FAKE_CUDA_STALL              10       Seconds without progress until the queues are printed
//   FAKE_CUDA_TRACE              0        1 prints every call and step
//
// It also obeys CUDA_VISIBLE_DEVICES (numbers), CUDA_LAUNCH_BLOCKING and
// CUDA_DEVICE_MAX_CONNECTIONS=1.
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
