// Anything that runs copies in the background: a thread pool, a GPU, a socket, NIXL, or a Python backend.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "planning/plan.h"

namespace kvferry {

using Done = std::function<void(const MaybeFault&)>;

// Names a staged chunk to both ends of its link.
struct ChunkLabel {
    i64 read = 0;
    i64 tag = 0;
    i64 nbytes = 0;
};

struct Job {
    Copy copy;
    ChunkLabel label;

    // Called exactly once, under the core's lock and never from within `start` or `cancel`. From then on the job
    // touches no memory of a pool or a ring. A cancel does not replace it, but only brings it sooner.
    Done done;

    std::atomic<bool> cancelled{false};

    // The rest belongs to the mover.
    i64 number = 0;
    i64 cursor = 0;
    double queued_until = 0;  // set by a mover that can tell how long the job stood behind others
    int num_workers = 0;      // threads that touch the job's memory right now
    bool reported = false;
    MaybeFault fault;
    std::shared_ptr<Job> next;
};
using JobPtr = std::shared_ptr<Job>;

inline JobPtr make_job(Copy copy, ChunkLabel label, Done done) {
    auto job = std::make_shared<Job>();
    job->copy = std::move(copy);
    job->label = label;
    job->done = std::move(done);
    return job;
}

// Jobs that have ended, on their way from any thread to the progress thread. `report` allocates nothing.
class Completions {
public:
    explicit Completions(std::function<void()> wake) : wake_(std::move(wake)) {}

    // Later reports of the same job are ignored.
    void report(const JobPtr& job, MaybeFault fault = {}) {
        {
            std::lock_guard lock(mutex_);
            if (job->reported) return;
            job->reported = true;
            job->fault = std::move(fault);
            (first_ ? last_->next : first_) = job;
            last_ = job.get();
        }
        wake_();
    }

    // The oldest job that has ended, or null.
    JobPtr take() {
        std::lock_guard lock(mutex_);
        JobPtr job = std::move(first_);
        if (job) first_ = std::move(job->next);
        return job;
    }

private:
    std::function<void()> wake_;
    std::mutex mutex_;
    JobPtr first_;
    Job* last_ = nullptr;
};

// All calls come under the core's lock, and none waits for a peer or a device.
class Mover {
public:
    virtual ~Mover() = default;

    // Called on an inlet when chunks have been asked for, so that its thread can wake meanwhile.
    virtual void expect_jobs() {}

    // A failure to start is reported through the job's `done`.
    virtual void start(const JobPtr& job) = 0;

    // Called on the copier before the lock is let go. It may put jobs off until then, in order to join them.
    virtual void flush() {}

    // Calls `then` once the jobs so far are under way: at once, unless that takes Python.
    virtual void once_started(std::function<void()> then) { then(); }

    // True if the job's `done` now follows promptly, whatever the peer does.
    virtual bool cancel(const JobPtr& job) = 0;

    // Whether `cancel` is true for every job.
    virtual bool always_cancels() const { return true; }

    // Stands in for `start` of a chunk that is no longer wanted. Bytes that are pulled need no discarding.
    virtual void discard(ChunkLabel) {}

    // Called on the copier at each step of the progress thread, which keeps stepping while it `needs_polling`.
    virtual void poll() {}
    virtual bool needs_polling() const { return false; }

    // Of the copier: how many neighbouring chunks it runs as one copy.
    virtual i64 max_joined() const { return 1; }

    // Of the copier: how long other work may keep a job waiting, in the normal course of things.
    virtual double jitter_s() const { return 0.002; }

    // A copy is likely to start soon. Alone of these calls, it comes without the lock, on the progress thread.
    virtual void warm_up() {}

    // Ends its jobs as soon as it can, and fails later ones.
    virtual void close() = 0;

    // Grows whenever bytes move.
    i64 activity() const { return activity_.load(std::memory_order_relaxed); }

protected:
    void note_activity() { activity_.fetch_add(1, std::memory_order_relaxed); }

private:
    std::atomic<i64> activity_{0};
};
using MoverPtr = std::shared_ptr<Mover>;

inline Fault link_closed() { return fault("PeerLostError", "the link is closed"); }

}  // namespace kvferry
