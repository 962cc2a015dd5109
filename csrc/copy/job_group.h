// Chunks that are neighbours on both sides, and so run as one copy. A kernel launch or a post to NIXL takes about as
// long as a GPU needs for a whole chunk. It allocates nothing.
#pragma once

#include <array>

#include "copy/mover.h"

namespace kvferry {

class JobGroup {
public:
    static constexpr i64 kMaxJobs = 8;

    // `copy` is the job's own, or a part of it.
    JobGroup(JobPtr first, Copy copy) : jobs_{std::move(first)}, copy_(std::move(copy)) {}

    const Copy& copy() const { return copy_; }
    const JobPtr* begin() const { return jobs_.data(); }
    const JobPtr* end() const { return jobs_.data() + size_; }

    // Takes the job in if there is room, and if it goes on where the others end.
    bool join(const JobPtr& job) {
        const Copy& next = job->copy;
        const Copy expected = copy_.slice(copy_.nbytes(), next.nbytes());
        const bool follows_in_plan = next.plan == expected.plan && (!next.plan || next.begin == expected.begin);
        const bool follows_in_rings = next.src == expected.src && next.dst == expected.dst;
        if (size_ == kMaxJobs || job->cancelled || !follows_in_plan || !follows_in_rings) return false;
        jobs_[size_++] = job;
        copy_.end = expected.end;
        return true;
    }

private:
    std::array<JobPtr, kMaxJobs> jobs_;
    i64 size_ = 1;
    Copy copy_;
};

}  // namespace kvferry
