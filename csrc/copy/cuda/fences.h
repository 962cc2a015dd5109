// Finds out when the work that callers had queued on their CUDA streams has finished.
#pragma once

#include <deque>
#include <map>

#include "copy/cuda/driver.h"
#include "copy/mover.h"

namespace kvferry::cuda {

struct Stream {
    i64 ordinal = 0;
    i64 handle = 0;
    KV_FIELDS(ordinal, handle)
    bool operator<(const Stream& other) const { return fields() < other.fields(); }
};

// An event behind the work now on the stream; nothing if there is none. It runs on the caller's thread, with no lock.
std::optional<Event> fence_on(Stream stream);

// Used under the core's lock. Events on one stream pass in order, so only the oldest of each is looked at.
class Fences {
public:
    void watch(Stream stream, Event event, Done done) {
        queues_[stream].push_back({std::move(event), std::move(done)});
    }

    // Calls `done` for those that have passed or failed. True while any is left.
    bool poll();

    void clear() { queues_.clear(); }

private:
    struct Watched {
        Event event;
        Done done;
    };
    std::map<Stream, std::deque<Watched>> queues_;
};

}  // namespace kvferry::cuda
