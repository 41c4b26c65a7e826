#include "settings.h"

#include <cstdio>
#include <cstdlib>

namespace fake {
namespace {

std::string text_setting(const char *name, const char *otherwise) {
    const char *value = std::getenv(name);
    return value ? value : otherwise;
}

[[noreturn]] void bad_setting(const char *name) {
    std::fprintf(stderr, "test driver: %s cannot be '%s'\n", name, std::getenv(name));
    std::abort();
}

int number_setting(const char *name, int otherwise) {
    const char *value = std::getenv(name);
    if (!value) return otherwise;
    char *end;
    long number = std::strtol(value, &end, 10);
    if (end == value || *end || number < 0) bad_setting(name);
    return number;
}

// The setting's place among `words`; the first is the default.
int word_setting(const char *name, const std::vector<const char *> &words) {
    std::string value = text_setting(name, words[0]);
    for (std::size_t i = 0; i < words.size(); i++)
        if (value == words[i]) return i;
    bad_setting(name);
}

std::vector<int> visible_devices() {
    int count = number_setting("FAKE_CUDA_DEVICES", 4);
    std::vector<int> devices;
    const char *chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    if (!chosen)
        for (int i = 0; i < count; i++) devices.push_back(i);
    // As in CUDA, the list ends at the first entry that names no device.
    for (const std::string &word : split(chosen ? chosen : "", ',')) {
        int device;
        if (std::sscanf(word.c_str(), "%d", &device) != 1 || device < 0 || device >= count) break;
        devices.push_back(device);
    }
    return devices;
}

Settings read_settings() {
    Settings read{};
    read.schedule =
        Schedule(word_setting("FAKE_CUDA_SCHEDULE", {"random", "late", "serial", "eager"}));
    if (number_setting("CUDA_DEVICE_MAX_CONNECTIONS", 8) == 1) read.schedule = Schedule::serial;
    read.sabotage = Sabotage(
        word_setting("FAKE_CUDA_SABOTAGE", {"none", "drop-wait", "drop-event-wait", "drop-reset",
                                            "early-free", "early-release", "late-load"}));
    read.seed = number_setting("FAKE_CUDA_SEED", 1);
    read.driver_version = number_setting("FAKE_CUDA_VERSION", 12040);
    read.compute_capability = number_setting("FAKE_CUDA_SM", 90);
    read.devices = visible_devices();
    read.peers = text_setting("FAKE_CUDA_PEERS", "all");
    for (const std::string &pair : split(text_setting("FAKE_CUDA_ATTRIBUTES", ""), ',')) {
        int attribute, value;
        if (std::sscanf(pair.c_str(), "%d=%d", &attribute, &value) != 2)
            bad_setting("FAKE_CUDA_ATTRIBUTES");
        read.attributes[attribute] = value;
    }
    read.queue_depth = number_setting("FAKE_CUDA_QUEUE_DEPTH", 1024);
    if (read.queue_depth == 0) bad_setting("FAKE_CUDA_QUEUE_DEPTH");
    read.start_seconds = number_setting("FAKE_CUDA_START", 0);
    read.stall_seconds = number_setting("FAKE_CUDA_STALL", 10);
    read.launch_blocking = number_setting("CUDA_LAUNCH_BLOCKING", 0);
    read.allocation_drains = number_setting("FAKE_CUDA_ALLOCATION_DRAINS", 0);
    read.trace = number_setting("FAKE_CUDA_TRACE", 0);
    read.failures = split(text_setting("FAKE_CUDA_FAIL", ""), ',');
    return read;
}

} // namespace

std::vector<std::string> split(const std::string &text, char separator) {
    std::vector<std::string> words;
    for (std::size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find(separator, start), text.size());
        words.push_back(text.substr(start, end - start));
    }
    return words;
}

const Settings &settings() {
    static const Settings *once = new Settings(read_settings());
    return *once;
}

} // namespace fake
