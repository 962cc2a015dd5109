// How many bytes a link may have between being packed and being released.
//
// Too few leave a long or quick link idle. Too many only queue up: they hold slots, leave the CPU's cache, and delay a
// small request that comes later. So the window grows while chunks come back about as soon as they ever have, and
// shrinks when they wait.
#pragma once

#include <limits>

#include "common.h"

namespace kvferry {

// A window is never smaller than this many full chunks: one for each stage, and one to spare.
constexpr i64 kMinWindowChunks = 4;

class SendWindow {
public:
    // A delay of up to `jitter_s` is not taken for a queue.
    SendWindow(i64 chunk_bytes, double jitter_s)
        : chunk_bytes_(chunk_bytes), jitter_s_(jitter_s), size_(kMinWindowChunks * chunk_bytes) {}

    bool has_room() const { return in_flight_ <= resume_at_ && in_flight_ + chunk_bytes_ <= size_; }

    // The link could take no more. It waits until several chunks have come back, so that they are packed as one.
    void pause(i64 max_chunks) {
        const i64 num_chunks = std::min(max_chunks, in_flight_ / chunk_bytes_ / 2);
        if (num_chunks > 1 && resume_at_ == kNoPause) resume_at_ = in_flight_ - num_chunks * chunk_bytes_;
    }

    void add(i64 nbytes) {
        in_flight_ += nbytes;
        most_in_flight_ = std::max(most_in_flight_, in_flight_);
    }
    void remove(i64 nbytes) {
        in_flight_ -= nbytes;
        if (in_flight_ <= resume_at_) resume_at_ = kNoPause;
    }

    // The receiver has released a chunk, `seconds` after its packing began.
    void adapt(i64 nbytes, double seconds) {
        quickest_s_ = std::min(quickest_s_, seconds);
        if (seconds <= 2 * quickest_s_ + jitter_s_) {
            size_ = std::min(size_ + nbytes, 2 * most_in_flight_);  // only what was tried says anything of the link
        } else {
            size_ -= nbytes / 2;
        }
        size_ = std::max(size_, kMinWindowChunks * chunk_bytes_);
    }

private:
    static constexpr i64 kNoPause = std::numeric_limits<i64>::max();

    const i64 chunk_bytes_;
    const double jitter_s_;
    i64 size_;
    i64 in_flight_ = 0;
    i64 resume_at_ = kNoPause;
    i64 most_in_flight_ = 0;
    double quickest_s_ = std::numeric_limits<double>::infinity();
};

}  // namespace kvferry
