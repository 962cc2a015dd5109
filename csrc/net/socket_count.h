// How many sockets a stream should have, judged at its receiving end.
//
// Only a trial tells a full link from a socket that is held back by its core, its buffers or a cap on each flow. So a
// stream that stays busy gets a second socket, and the count doubles for as long as the last doubling has paid.
#pragma once

#include <optional>

#include "common.h"

namespace kvferry {

class SocketCount {
public:
    i64 wanted() const { return wanted_; }

    // `nbytes` have just arrived, on a stream that has `num_sockets`.
    void count(i64 nbytes, i64 num_sockets, double now) {
        if (num_sockets != wanted_ || wanted_ == kMaxSockets) return;
        if (!sample_) {
            sample_ = Sample{now, 0};
            return;
        }
        sample_->nbytes += nbytes;
        const double elapsed_s = now - sample_->began_at;
        if (sample_->nbytes < num_sockets * kSampleBytes || elapsed_s < kSampleS) return;
        const double rate = sample_->nbytes / elapsed_s;
        sample_.reset();
        if (rate < kLeastGain * rate_with_half_) return;
        rate_with_half_ = rate;
        wanted_ *= 2;
    }

    // The stream has run out of work, so its sockets have kept up.
    void pause() { sample_.reset(); }

private:
    static constexpr i64 kMaxSockets = 8;
    static constexpr i64 kSampleBytes = 16 * MiB;  // for each socket: several times what its buffers deliver in a burst
    static constexpr double kSampleS = 0.02;
    static constexpr double kLeastGain = 1.5;

    struct Sample {
        double began_at;
        i64 nbytes;
    };

    i64 wanted_ = 1;
    double rate_with_half_ = 0;  // bytes a second, with half as many sockets
    std::optional<Sample> sample_;
};

}  // namespace kvferry
