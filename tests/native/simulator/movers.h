// Movers that really copy, a piece at each step, and take every liberty that copy/mover.h allows.
#pragma once

#include "cache.h"
#include "copy/host_loop.h"
#include "simulator/world.h"

namespace kvferry::testing {

// What a mover needs of its rank.
struct Host : Actor {
    explicit Host(World& in) : world(in) {}

    virtual void check_read(i64 address, i64 nbytes) = 0;
    virtual void check_write(i64 address, i64 nbytes) = 0;

    World& world;
    std::vector<JobPtr> jobs;  // all that were ever started
    std::deque<JobPtr> completions;
    bool moved = false;  // since its last tick
};

class FakeMover;

// The way that a link's bytes take, beside its connection.
struct DataPath : Gate {
    struct Segment {
        ChunkLabel label;
        std::string bytes;
    };

    void wake();
    void shut() {
        broken = true;
        wake();
    }

    std::deque<Segment> segments;
    i64 capacity = 1;
    bool broken = false;
    std::vector<FakeMover*> movers;
};

class FakeMover : public Mover {
public:
    FakeMover(Host& host, DataPath* path, const Gate* peer) : host_(host), path_(path), peer_(peer) {
        if (path) path->movers.push_back(this);
    }

    void start(const JobPtr& job) override {
        host_.jobs.push_back(job);
        if (closed_) return report(job, link_closed());
        queue_.push_back(job);
        wake();
    }

    // Until the job is reported, its pieces may go on.
    bool cancel(const JobPtr& job) override {
        job->cancelled = true;
        if (!always_cancels()) return false;
        report_soon(job, {});
        return true;
    }

    void close() override {
        if (std::exchange(closed_, true)) return;
        for (const JobPtr& job : queue_) report_soon(job, link_closed());
        if (path_) path_->shut();
    }

    void wake() {
        if (queue_.empty() || std::exchange(scheduled_, true)) return;
        Step next{&host_, [this] { step(); }, {path_, peer_}};
        if (slow) return host_.world.slowly(std::move(next));
        host_.world.later(std::move(next));
    }

    bool slow = false;

protected:
    // Moves some of a job in the queue. False if it must wait for `wake`.
    virtual bool move_some() = 0;

    Copy next_piece(const Job& job) {
        Random& random = host_.world.random;
        const i64 left = job.copy.nbytes() - job.cursor;
        const i64 size = slow ? std::min<i64>(left, 8) : random.chance(0.6) ? left : 1 + random.below(left);
        return job.copy.slice(job.cursor, size);
    }

    // `own_src` and `own_dst` say that a side is the mover's own buffer.
    void run(const Copy& piece, bool own_src = false, bool own_dst = false) {
        for_each_run(piece, [&](i64 src, i64 dst, i64 size, i64) {
            if (!own_src) host_.check_read(src, size);
            if (!own_dst) host_.check_write(dst, size);
            return true;
        });
        run_copy(piece);
    }

    void count(JobPtr job, i64 nbytes, i64 total) {
        note_activity();
        host_.moved = true;
        job->cursor += nbytes;
        if (job->cursor < total) return;
        erase_where(queue_, [&](const JobPtr& each) { return each == job; });
        report(job, {});
    }

    void fail_all(const Fault& why) {
        for (const JobPtr& job : std::exchange(queue_, {})) report(job, why);
    }

    Host& host_;
    DataPath* const path_;
    std::deque<JobPtr> queue_;

private:
    void step() {
        scheduled_ = false;
        if (path_ && path_->broken && host_.world.random.chance(0.5)) {
            fail_all(fault("PeerLostError", "the data path broke"));
        }
        if (queue_.empty()) return;
        if (move_some() || (path_ && path_->broken)) wake();
    }

    void report_soon(const JobPtr& job, const MaybeFault& failure) {
        if (host_.world.random.chance(0.5)) return report(job, failure);
        host_.world.later({&host_, [this, job, failure] { report(job, failure); }});
    }

    void report(const JobPtr& job, const MaybeFault& failure) {
        if (std::exchange(job->reported, true)) return;
        job->fault = failure;
        host_.completions.push_back(job);
        host_.world.later({&host_, [&host = host_] {
                               const JobPtr oldest = host.completions.front();
                               host.completions.pop_front();
                               host.moved = true;
                               std::exchange(oldest->done, nullptr)(oldest->fault);
                           }});
    }

    const Gate* const peer_;
    bool scheduled_ = false;
    bool closed_ = false;
};

inline void DataPath::wake() {
    for (FakeMover* mover : movers) mover->wake();
}

// Copies between addresses, its jobs in any order. With a path it stands for a device that reads a peer's memory.
class Copier : public FakeMover {
public:
    explicit Copier(Host& host, DataPath* path = nullptr, const Gate* peer = nullptr) : FakeMover(host, path, peer) {}

    bool always_cancels() const override { return !path_ || host_.world.deployment.pulls_can_stop; }
    i64 max_joined() const override { return host_.world.deployment.max_joined; }

private:
    bool move_some() override {
        erase_where(queue_, [](const JobPtr& job) { return job->reported; });
        if (queue_.empty()) return false;
        World& world = host_.world;
        const JobPtr job = world.deployment.is_orderly() ? queue_.front() : world.random.among(queue_);
        const Copy piece = next_piece(*job);
        run(piece);
        count(job, piece.nbytes(), job->copy.nbytes());
        return true;
    }
};

// As in net/stream.h, the bytes of a job that has let go still pass, but are worthless.
class StreamOutlet : public FakeMover {
public:
    StreamOutlet(Host& host, DataPath& path) : FakeMover(host, &path, nullptr) {}

private:
    bool move_some() override {
        if (path_->broken || length(path_->segments) >= path_->capacity) return false;
        const JobPtr job = queue_.front();
        Copy piece = next_piece(*job);
        std::string bytes(piece.nbytes(), kPoison);
        piece.dst = reinterpret_cast<i64>(bytes.data());
        if (!job->reported) run(piece, false, true);
        path_->segments.push_back({job->label, std::move(bytes)});
        count(job, piece.nbytes(), job->label.nbytes);
        path_->wake();
        return true;
    }
};

class StreamInlet : public FakeMover {
public:
    StreamInlet(Host& host, DataPath& path) : FakeMover(host, &path, nullptr) {}

    void discard(ChunkLabel label) override {
        const JobPtr job = make_job({}, label, nullptr);
        job->reported = true;
        start(job);
    }

private:
    bool move_some() override {
        if (path_->segments.empty()) return false;
        const JobPtr job = queue_.front();
        const DataPath::Segment segment = std::move(path_->segments.front());
        path_->segments.pop_front();
        if (std::memcmp(&segment.label, &job->label, sizeof(ChunkLabel))) {
            fail_all(fault("ProtocolError", "the data path does not bring the chunk that was announced"));
            close();
            return false;
        }
        Copy piece = job->copy.slice(job->cursor, length(segment.bytes));
        piece.src = reinterpret_cast<i64>(segment.bytes.data());
        if (!job->reported) run(piece, true, false);
        count(job, piece.nbytes(), job->label.nbytes);
        path_->wake();
        return true;
    }
};

}  // namespace kvferry::testing
