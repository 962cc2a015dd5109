// One blocking socket of a Stream: moves stripes of jobs, each behind its header. One thread uses it at a time.
//
// Long runs move in place, and short ones through a buffer. A cancelled job's bytes still pass, but not its memory's.
#pragma once

#include <sys/uio.h>

#include "copy/mover.h"

namespace kvferry {

constexpr i64 kStripeBytes = MiB;

// Both ends cut the same jobs into the same stripes, and number those through the stream's life.
struct StripeHeader {
    ChunkLabel label;
    i64 number = 0;
};
constexpr i64 kHeaderBytes = sizeof(StripeHeader);

// At most kStripeBytes of a job.
struct Stripe {
    JobPtr job;
    StripeHeader header;
    Copy copy;
    i64 cursor = 0;  // counts the header too

    i64 bytes_left() const { return kHeaderBytes + copy.nbytes() - cursor; }
};

inline Fault unannounced_chunk() {
    return fault("ProtocolError", "the data connection does not bring the chunk that was announced");
}

class StreamSocket {
public:
    class Owner {
    public:
        // A job's memory is touched only between these two, and without waiting. `begin_touch` is false if the job is
        // cancelled, and throws Fault if the stream has failed. Then no `end_touch` follows.
        virtual bool begin_touch(const JobPtr& job) = 0;
        virtual void end_touch(const JobPtr& job) = 0;

        virtual void bytes_moved(const JobPtr& job) = 0;
        virtual void splice_refused(int error) = 0;

    protected:
        ~Owner() = default;
    };

    StreamSocket(Owner& owner, int fd, bool sending) : owner_(owner), fd_(fd), sending_(sending) {}

    // Exchanges a byte with the other end. False if that has hung up instead.
    bool greet();

    // These throw Fault. `move` returns when the rest of the stripe has passed.
    StripeHeader read_header();
    void move(Stripe& stripe);

    // Moves what it can of a small stripe without waiting, and leaves I/O errors for `move` to find. The caller keeps
    // the job from being cancelled meanwhile. Throws Fault if another stripe arrives.
    void try_at_once(Stripe& stripe);

    // Any thread may call it. It ends all waits, now and later.
    void shut_down();

private:
    void step(Stripe& stripe);
    void move_through_buffer(Stripe& stripe, i64 size);
    void send_from_slot(Stripe& stripe);
    bool send_in_place(Stripe& stripe, const std::vector<iovec>& runs);
    void receive_in_place(Stripe& stripe, std::vector<iovec>& runs);
    template <typename Work>
    void touch(const Stripe& stripe, Work work);

    char* buffer();
    void pass_header(const Stripe& stripe, i64 size);
    void copy_bytes(const Stripe& stripe, i64 size);
    void move_all(const Stripe& stripe, char* data, i64 size, int send_flags = 0);

    Owner& owner_;
    const int fd_;
    const bool sending_;
    std::vector<char> buffer_;  // empty until it is needed
};

}  // namespace kvferry
