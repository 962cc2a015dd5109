// One direction of the tcp backend: cuts jobs into stripes, and moves those over one socket or several.
//
// Each socket has a thread, which for the first starts only with a job that cannot be moved at once. A stripe is sent
// on whichever socket has room for it first, so a slow socket carries less. Each carries its stripes in order, and
// small jobs keep to the first. Jobs end in order, and only the oldest one's bytes count as activity, so that one
// frozen socket stalls the link and is not hidden by the others.
//
// A cancelled job lets go of its memory promptly, but its bytes still pass, and a failure on any socket ends the
// stream. Python owns the sockets, and closes them after `close`.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>

#include "net/socket_count.h"
#include "net/stream_socket.h"
#include "protocol/environment.h"
#include "system.h"

namespace kvferry {

class Stream : public Mover, private StreamSocket::Owner {
public:
    Stream(Environment& environment, Completions& completions, bool sending);
    ~Stream() override { Stream::close(); }

    // Its number among the movers, by which a receiving end asks for more sockets with event::NeedSockets.
    i64 number = 0;

    // Jobs wait for the first socket, which must be the same at both ends. A further one is used once both ends have a
    // thread for it, so either may decline it by closing it. Throws Fault if there is no thread for a further one.
    void attach(int socket);

    void start(const JobPtr& job) override;
    bool cancel(const JobPtr& job) override;
    void discard(ChunkLabel label) override;
    void close() override;

private:
    using Lock = std::unique_lock<std::mutex>;
    using Stripes = std::map<i64, Stripe>;  // by number

    struct Worker {
        Worker(Owner& owner, int fd, bool sending, bool first) : socket(owner, fd, sending), is_first(first) {}

        StreamSocket socket;
        const bool is_first;
        bool busy = false;  // its thread is using the socket
        std::condition_variable has_work;
        std::thread thread;
    };

    // These are entered and left with the lock. Those that are given it let it go meanwhile.
    void emit_events();
    void enqueue(const JobPtr& job);
    void try_at_once();
    void wake_worker();
    void start_worker(Worker& worker);
    bool join(Lock& lock, Worker& worker);
    void move_stripe(Lock& lock, Worker& worker);
    Stripes::iterator next_for(const Worker& worker);
    Stripe take_arriving(Lock& lock, Worker& worker);
    void finish(const Stripe& stripe);
    void fail(const Fault& why);

    // These are entered without it.
    void work(Worker& worker);
    bool begin_touch(const JobPtr& job) override;
    void end_touch(const JobPtr& job) override;
    void bytes_moved(const JobPtr& job) override;
    void splice_refused(int error) override { splice_refusal_ = error; }

    Environment& environment_;  // only under the core's lock
    Completions& completions_;
    const bool sending_;
    std::atomic<const Job*> oldest_{nullptr};  // the front of `queue_`
    std::atomic<int> splice_refusal_{0};       // the errno with which the kernel last refused to send pages in place

    std::mutex mutex_;  // guards the rest, and each job's `num_workers` and `cursor`, the bytes of its finished stripes
    std::list<Worker> workers_;
    i64 num_joined_ = 1;        // the sockets that are in use
    std::deque<JobPtr> queue_;  // until a job's last byte has passed, and those of all before it
    Stripes waiting_;           // until a worker takes them
    i64 next_stripe_ = 0;
    std::condition_variable job_started_;
    SocketCount socket_count_;
    i64 num_asked_for_ = 1;
    MaybeFault failure_;
    bool warned_ = false;
};

}  // namespace kvferry
