// One direction of the tcp backend: chunks follow each other on a blocking socket, each behind its label.
//
// Its thread starts with the first chunk that cannot be moved at once. A cancelled job lets go of its memory promptly,
// but its bytes still pass, and a failed job ends the stream. Python owns the socket, and closes it after `close`.
#pragma once

#include <sys/uio.h>

#include <condition_variable>
#include <deque>

#include "copy/mover.h"
#include "protocol/environment.h"
#include "system.h"

namespace kvferry {

class Stream : public Mover {
public:
    Stream(Environment& environment, Completions& completions, bool sending);
    ~Stream() override { Stream::close(); }

    // Jobs wait until it has its socket.
    void attach(int socket);

    void start(const JobPtr& job) override;
    bool cancel(const JobPtr& job) override;
    void discard(ChunkLabel label) override;
    void close() override;

private:
    using Lock = std::unique_lock<std::mutex>;

    // These are entered and left with the lock. Those that are given it let it go meanwhile.
    void wake_thread();
    void try_at_once(Job& job);
    void work();
    void step(Lock& lock, const JobPtr& job);
    void move_through_buffer(Lock& lock, const JobPtr& job, i64 size);
    void send_from_slot(Lock& lock, Job& job);
    bool send_in_place(Lock& lock, const JobPtr& job, const std::vector<iovec>& runs);
    void receive_in_place(Lock& lock, const JobPtr& job, std::vector<iovec>& runs);
    template <typename Work>
    void touch(Lock& lock, const JobPtr& job, Work work);
    void fail(const Fault& why);

    void pack(const Job& job, i64 size, bool with_bytes);
    void unpack(const Job& job, i64 size, bool with_bytes);
    void move_all(char* data, i64 size, int send_flags = 0);

    Environment& environment_;  // only under the core's lock
    Completions& completions_;
    const bool sending_;
    std::vector<char> buffer_;
    std::thread thread_;

    std::mutex mutex_;  // guards the rest, and each job's `cursor` and `num_workers`
    std::condition_variable has_work_;
    int socket_ = -1;
    std::deque<JobPtr> queue_;  // a job stays at the front until its last byte has passed
    MaybeFault failure_;
    int splice_refusal_ = 0;  // the errno with which the kernel last refused to send pages in place
    bool warned_ = false;
};

}  // namespace kvferry
