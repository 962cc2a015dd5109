// Stands for the inlet or outlet of a Python backend: its jobs go out as events. Used under the core's lock.
#pragma once

#include <map>

#include "copy/mover.h"
#include "protocol/environment.h"

namespace kvferry {

// The jobs that Python has yet to end, of all such movers.
class PluginJobs {
public:
    PluginJobs(Environment& environment, Completions& completions)
        : environment_(environment), completions_(completions) {}

    void start(i64 mover, const JobPtr& job) {
        const Copy& copy = job->copy;
        job->number = next_number_++;
        running_[job->number] = job;
        environment_.emit(event::StartJob{mover, job->number, job->label.tag,
                                          copy.plan ? copy.plan->parts : std::vector<Part>{}, copy.begin, copy.end,
                                          copy.src, copy.dst});
    }

    void end(i64 number, MaybeFault failure) {
        if (auto node = running_.extract(number)) completions_.report(node.mapped(), std::move(failure));
    }

    void end_all() {
        while (!running_.empty()) end(running_.begin()->first, link_closed());
    }

private:
    Environment& environment_;
    Completions& completions_;
    std::map<i64, JobPtr> running_;
    i64 next_number_ = 0;
};

class PluginMover : public Mover, public std::enable_shared_from_this<PluginMover> {
public:
    // `name` is Python's own number for the inlet or outlet.
    PluginMover(Environment& environment, PluginJobs& jobs, i64 name)
        : environment_(environment), jobs_(jobs), name_(name) {}

    // The end of a job is the only sign that its bytes have moved.
    void start(const JobPtr& job) override {
        job->done = [self = shared_from_this(), done = job->done](const MaybeFault& failure) {
            if (!failure) self->note_activity();
            done(failure);
        };
        jobs_.start(name_, job);
    }

    void once_started(std::function<void()> then) override {
        start(make_job({}, {}, [then](const MaybeFault& failure) {
            if (!failure) then();
        }));
    }

    // A read into a ring is never cancelled.
    bool cancel(const JobPtr& job) override {
        if (!job->copy.dst && !job->cancelled.exchange(true)) environment_.emit(event::CancelJob{job->number});
        return false;
    }

    bool always_cancels() const override { return false; }
    void discard(ChunkLabel label) override { environment_.emit(event::Discard{name_, label.nbytes}); }

    // Python closes it, when it hears that the connection is lost.
    void close() override {}

private:
    Environment& environment_;
    PluginJobs& jobs_;
    const i64 name_;
};

}  // namespace kvferry
