#include "copy/cuda/driver.h"

#include <map>
#include <mutex>

namespace kvferry::cuda {
namespace {

constexpr int kRelaxedCapture = 2;
constexpr unsigned kWithoutTiming = 2;

struct Gpu {
    Handle context = nullptr;
    std::vector<Handle> spare_events;
    size_t num_events = 0;
};

// Kept for the life of the process, since threads may use them while static objects are destroyed.
std::mutex& gpus_mutex = *new std::mutex;
std::map<i64, Gpu>& gpus = *new std::map<i64, Gpu>;

Handle context_of(i64 ordinal) {
    std::lock_guard lock(gpus_mutex);
    Handle& context = gpus[ordinal].context;
    if (!context) {
        int device = 0;
        call(driver().init, 0u);
        call(driver().device_get, &device, static_cast<int>(ordinal));
        call(driver().retain_context, &context, device);
    }
    return context;
}

}  // namespace

const Driver& driver() {
    static const Driver loaded;
    return loaded;
}

std::string status_name(int status) {
    const char* name = nullptr;
    driver().error_name(status, &name);
    return name ? name : text("status ", status);
}

Scope::Scope(i64 ordinal) : capture_mode_(kRelaxedCapture) {
    call(driver().push_context, context_of(ordinal));
    driver().exchange_capture_mode(&capture_mode_);
}

Scope::~Scope() {
    Handle popped = nullptr;
    driver().exchange_capture_mode(&capture_mode_);
    driver().pop_context(&popped);
}

Event::Event(i64 ordinal) : ordinal_(ordinal) {
    std::lock_guard lock(gpus_mutex);
    Gpu& gpu = gpus[ordinal];
    if (gpu.spare_events.empty()) {
        gpu.spare_events.reserve(++gpu.num_events);  // so that giving one back cannot fail
        call(driver().event_create, &handle_, kWithoutTiming);
    } else {
        handle_ = gpu.spare_events.back();
        gpu.spare_events.pop_back();
    }
}

Event::Event(i64 ordinal, Handle stream) : Event(ordinal) { call(driver().event_record, handle_, stream); }

Event::~Event() {
    if (!handle_) return;
    std::lock_guard lock(gpus_mutex);
    gpus[ordinal_].spare_events.push_back(handle_);
}

bool Event::passed() const {
    const int status = driver().event_query(handle_);
    if (status && status != kNotReady) throw fault("BackendError", "queued GPU work failed with ", status_name(status));
    return !status;
}

}  // namespace kvferry::cuda
