// Where one transfer's time goes. Each moment belongs to exactly one phase, so the phases add up to the whole.
#pragma once

#include <array>
#include <limits>

#include "common.h"

namespace kvferry {

// kAdvance is the wait for more of a streaming send. It shows as part of kStream, but makes no transfer slow.
enum Phase { kPeer, kStream, kStaging, kPlan, kCopy, kAdvance };

// Seconds.
struct Phases {
    double peer = 0;
    double stream = 0;
    double staging = 0;
    double plan = 0;
    double copy = 0;
    KV_FIELDS(peer, stream, staging, plan, copy)

    void add(const Phases& more) {
        peer += more.peer;
        stream += more.stream;
        staging += more.staging;
        plan += more.plan;
        copy += more.copy;
    }
};

class Stopwatch {
public:
    void start(double now) { since_ = now; }

    void enter(Phase phase, double now) {
        seconds_[phase_] += now - std::exchange(since_, now);
        phase_ = phase;
    }

    Phase phase() const { return phase_; }
    double seconds(Phase phase, double now) const { return seconds_[phase] + (phase == phase_ ? now - since_ : 0); }

    // For time whose cause is learnt afterwards.
    void reassign(Phase from, Phase to, double seconds) {
        seconds_[from] -= seconds;
        seconds_[to] += seconds;
    }

    // A receive is in kStaging while it has reads open. What of that a job spends on its bytes shows as kCopy.
    void begin_job(double now) {
        if (num_jobs_++) return;
        jobs_since_ = now;
        first_moved_at_ = kNever;
    }

    // Until `queued_until`, the job only stood in its mover's queue.
    void end_job(double queued_until, double now) {
        first_moved_at_ = std::min(first_moved_at_, std::clamp(queued_until, jobs_since_, now));
        if (--num_jobs_ == 0) moving_s_ += now - first_moved_at_;
    }

    Phases read(double now) const {
        const double running_s = num_jobs_ ? now - (first_moved_at_ == kNever ? jobs_since_ : first_moved_at_) : 0;
        const double open_s = seconds(kStaging, now);
        const double moving_s = std::min(moving_s_ + running_s, open_s);
        return {std::max(seconds(kPeer, now), 0.0), seconds(kStream, now) + seconds(kAdvance, now), open_s - moving_s,
                seconds(kPlan, now), seconds(kCopy, now) + moving_s};
    }

private:
    static constexpr double kNever = std::numeric_limits<double>::infinity();

    std::array<double, kAdvance + 1> seconds_{};
    Phase phase_ = kPeer;
    double since_ = 0;
    i64 num_jobs_ = 0;
    double jobs_since_ = 0;
    double first_moved_at_ = kNever;  // of the jobs since then that have ended
    double moving_s_ = 0;
};

}  // namespace kvferry
