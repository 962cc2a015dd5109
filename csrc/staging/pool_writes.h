// The jobs that write one request's blocks. Its transfer may end only once there is none. Used under the core's lock.
#pragma once

#include <list>

#include "copy/mover.h"
#include "protocol/environment.h"

namespace kvferry {

class PoolWrites : public std::enable_shared_from_this<PoolWrites> {
public:
    PoolWrites(Environment& environment, TransferPtr transfer)
        : environment_(environment), transfer_(std::move(transfer)) {}

    void start(const MoverPtr& mover, const Copy& copy, ChunkLabel label, Done done) {
        std::list<Write> added(1);
        const auto write = added.begin();
        write->mover = mover;
        write->job = make_job(copy, label, [self = shared_from_this(), write, done](const MaybeFault& failure) {
            self->end_job(write->job->queued_until);
            self->running_.erase(write);
            self->end_if_idle();
            done(failure);
        });
        begin_job();
        mover->start(write->job);
        running_.splice(running_.end(), added);
    }

    // These time a job that moves the request's bytes. It may write a ring, and then can outlive the transfer.
    void begin_job() { transfer_->stopwatch.begin_job(environment_.now()); }
    void end_job(double queued_until) {
        if (!transfer_->ended) transfer_->stopwatch.end_job(queued_until, environment_.now());
    }

    // Cancels the jobs, and ends the transfer when they have let go of its blocks.
    void finish() {
        finishing_ = true;
        for (Write& write : running_) write.prompt = write.mover->cancel(write.job);
        end_if_idle();
    }

private:
    struct Write {
        MoverPtr mover;
        JobPtr job;
        bool prompt = true;
    };

    void end_if_idle() {
        if (!finishing_) return;
        if (running_.empty()) {
            environment_.end(transfer_);
        } else if (std::none_of(running_.begin(), running_.end(), [](const Write& write) { return write.prompt; })) {
            transfer_->lingers = true;
        }
    }

    Environment& environment_;
    TransferPtr transfer_;
    std::list<Write> running_;
    bool finishing_ = false;
};
using PoolWritesPtr = std::shared_ptr<PoolWrites>;

}  // namespace kvferry
