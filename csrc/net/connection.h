// A control socket whose peer has proved the key: frames in and out, with no waiting. Used under the core's lock.
//
// Python owns the descriptor, and closes it after event::Closed. So it can also close it in a forked child.
#pragma once

#include "protocol/codec.h"

namespace kvferry {

class Connection {
public:
    Connection(int fd, std::string peer, double heartbeat_s, double now);

    int fd() const { return fd_; }

    void queue(const Message& message);

    // Writes what the socket takes.
    void flush(double now);
    bool has_backlog() const { return written_ < outbox_.size(); }

    // `has_delivered` is false until the peer's machine has acknowledged all that was queued before `must_deliver`.
    // From then on, closing the socket cannot lose it.
    void must_deliver() { owed_ = num_queued_; }
    bool has_delivered() const;

    // Reads what has come. Throws Fault if the peer has gone.
    void receive(double now);

    // The next message that has come whole. Throws Fault if it is malformed.
    std::optional<Message> next_message();

    void pace(const Beat& beat);
    bool is_due_to_beat(double now) const { return now - told_at_ > beat_s_ && !has_backlog(); }

    // Why the peer is given up, if it is. `slack_s` is the time until the next call.
    MaybeFault verdict(double now, double slack_s) const;

    // This rank was the frozen one, so the silence says nothing of the peer.
    void forgive_silence(double now) { heard_at_ = told_at_ = now; }

    // Says why, as far as the socket takes it, and then no more.
    void hang_up(const Bye& bye, double now);

    std::string name;
    std::optional<Bye> ending;  // it is closed before the core's lock is let go
    bool watches_writable = false;

private:
    const int fd_;
    const double heartbeat_s_;
    double beat_s_, heard_at_, told_at_;
    std::string inbox_, outbox_;
    size_t parsed_ = 0;
    size_t written_ = 0;
    i64 num_queued_ = 0, owed_ = 0;  // bytes, from the first
    bool mute_ = false;
};

}  // namespace kvferry
