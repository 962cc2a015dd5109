// The receiver's end of a link on which NIXL reads: the sender's ring or, directly, its pool.
//
// A copy is posted a batch at a time. NIXL cannot take a batch back, so a job ends only when those it posted have.
// The agent's threads share a plan's batches, since a post costs microseconds for each fragment.
#pragma once

#include <list>

#include "copy/job_group.h"
#include "copy/work_queue.h"
#include "net/nixl/agent.h"

namespace kvferry::nixl {

struct ReaderSpec {
    std::string peer;
    std::optional<i64> device, their_device;
    i64 batch_bytes = 0;
    KV_FIELDS(peer, device, their_device, batch_bytes)
};

class Reader : public Channel, public std::enable_shared_from_this<Reader> {
public:
    // Neighbouring fragments are read as one, except where one of `borders` begins a registered range.
    Reader(Agent& agent, Completions& completions, ReaderSpec spec, Words borders);

    void expect_jobs() override { agent_.wake(shared_from_this()); }
    void start(const JobPtr& job) override;
    bool cancel(const JobPtr& job) override;
    bool always_cancels() const override { return false; }
    void close() override;

    State advance(i64 thread) override;
    void abandon() override;

private:
    struct Batch {
        JobGroup jobs;
        Handle request = nullptr;
        int status = Api::kInProgress;
    };

    bool post_next(std::list<Batch>& posted);
    std::optional<JobGroup> take_next();
    void post(Batch& batch);
    void finish(Batch& batch, const MaybeFault& failure);

    Agent& agent_;
    Completions& completions_;
    const ReaderSpec spec_;
    Words borders_;
    const i64 batches_a_thread_, batch_bytes_;
    std::vector<std::list<Batch>> posted_;  // each of the agent's threads has its own

    std::mutex mutex_;  // guards the rest, and each job's `cursor`, `num_workers` and `fault`
    WorkQueue<JobPtr> queue_;
    bool closed_ = false;
};

}  // namespace kvferry::nixl
