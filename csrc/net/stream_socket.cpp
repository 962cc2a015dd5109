#include "net/stream_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "copy/host_loop.h"
#include "system.h"

namespace kvferry {
namespace {

constexpr i64 kBufferBytes = 256 * KiB;  // small enough to stay in the cache between packing and sending
constexpr i64 kLongRun = 4 * KiB;        // from here on, the kernel takes runs quicker than they can be packed

// Throws Fault for the result of a call that moved nothing and cannot be repeated.
i64 checked(ssize_t moved) {
    if (moved > 0) return moved;
    if (moved < 0 && (errno == EINTR || errno == EAGAIN)) return 0;
    const int error = moved ? errno : ECONNRESET;
    const bool lost = error == ECONNRESET || error == EPIPE || error == ETIMEDOUT;
    throw fault(lost ? "PeerLostError" : "BackendError", "the data connection broke: ", error_text(error));
}

i64 header_left(const Stripe& stripe) { return std::max<i64>(kHeaderBytes - stripe.cursor, 0); }

// What is left of the stripe behind its header.
Copy rest_of(const Stripe& stripe) {
    const i64 at = std::max<i64>(stripe.cursor - kHeaderBytes, 0);
    return stripe.copy.slice(at, stripe.copy.nbytes() - at);
}

// The copy's first runs, as far as they are long. A slot is one run.
std::vector<iovec> long_runs(const Copy& copy, bool sending) {
    if (const i64 slot = sending ? copy.src : copy.dst) return {{reinterpret_cast<void*>(slot), size_t(copy.nbytes())}};
    std::vector<iovec> runs;
    for_each_run(copy, [&](i64 src, i64 dst, i64 size, i64 run) {
        if (run >= kLongRun) runs.push_back({reinterpret_cast<void*>(sending ? src : dst), size_t(size)});
        return run >= kLongRun;
    });
    return runs;
}

}  // namespace

bool StreamSocket::greet() {
    char byte = 1;
    return ::send(fd_, &byte, 1, MSG_NOSIGNAL) == 1 && ::recv(fd_, &byte, 1, 0) == 1;
}

StripeHeader StreamSocket::read_header() {
    StripeHeader header;
    for (i64 at = 0; at < kHeaderBytes;) {
        at += checked(::recv(fd_, reinterpret_cast<char*>(&header) + at, kHeaderBytes - at, MSG_WAITALL));
    }
    return header;
}

void StreamSocket::move(Stripe& stripe) {
    while (stripe.bytes_left()) step(stripe);
}

void StreamSocket::try_at_once(Stripe& stripe) {
    const auto exchange_with_buffer = [&](i64 size) {
        pass_header(stripe, size);
        if (!stripe.job->cancelled) copy_bytes(stripe, size);
    };
    const i64 size = stripe.bytes_left();
    if (sending_) exchange_with_buffer(size);
    const ssize_t moved =
        sending_ ? ::send(fd_, buffer(), size, MSG_NOSIGNAL | MSG_DONTWAIT) : ::recv(fd_, buffer(), size, MSG_DONTWAIT);
    if (moved <= 0) return;
    if (!sending_) exchange_with_buffer(moved);
    stripe.cursor += moved;
    owner_.bytes_moved(stripe.job);
}

void StreamSocket::shut_down() { ::shutdown(fd_, SHUT_RDWR); }

void StreamSocket::step(Stripe& stripe) {
    std::vector<iovec> runs = stripe.job->cancelled ? std::vector<iovec>{} : long_runs(rest_of(stripe), sending_);
    if (!runs.empty()) {
        if (header_left(stripe)) return move_through_buffer(stripe, header_left(stripe));
        if (!sending_) return receive_in_place(stripe, runs);
        if (stripe.copy.src) return send_from_slot(stripe);
        if (send_in_place(stripe, runs)) return;
    }
    move_through_buffer(stripe, std::min(kBufferBytes + header_left(stripe), stripe.bytes_left()));
}

void StreamSocket::move_through_buffer(Stripe& stripe, i64 size) {
    const auto exchange_with_buffer = [&] {
        pass_header(stripe, size);
        touch(stripe, [&] { copy_bytes(stripe, size); });
    };
    if (sending_) exchange_with_buffer();
    move_all(stripe, buffer(), size, size < stripe.bytes_left() ? MSG_MORE : 0);
    if (!sending_) exchange_with_buffer();
    stripe.cursor += size;
}

// The slot may be read after a cancel, but those bytes are not counted.
void StreamSocket::send_from_slot(Stripe& stripe) {
    const Copy rest = rest_of(stripe);
    move_all(stripe, reinterpret_cast<char*>(rest.src), rest.nbytes());
    stripe.cursor += rest.nbytes();
}

// Hands the socket the pool's own pages. They may be read after a cancel, but then the commit is refused.
// The pipe lives for one call, since all of a user's pipes share a quota. False if nothing was sent.
bool StreamSocket::send_in_place(Stripe& stripe, const std::vector<iovec>& runs) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) {
        owner_.splice_refused(errno);
        return false;
    }
    const Descriptor outlet(ends[0]), inlet(ends[1]);
    ssize_t lent = -1;
    touch(stripe, [&] {
        if (fcntl(inlet.get(), F_SETPIPE_SZ, kStripeBytes) >= 0) {
            lent = vmsplice(inlet.get(), runs.data(), runs.size(), SPLICE_F_NONBLOCK);
        }
        if (lent <= 0) owner_.splice_refused(lent ? errno : EAGAIN);
    });
    if (lent <= 0) return false;
    for (ssize_t left = lent; left > 0; owner_.bytes_moved(stripe.job)) {
        const ssize_t moved = splice(outlet.get(), nullptr, fd_, nullptr, left, 0);  // this thread blocks SIGPIPE
        if (moved < 0 && left == lent && (errno == EPERM || errno == ENOSYS || errno == EINVAL)) {
            owner_.splice_refused(errno);
            return false;
        }
        left -= checked(moved);
    }
    stripe.cursor += lent;
    return true;
}

// Takes what has arrived, or else waits for more.
void StreamSocket::receive_in_place(Stripe& stripe, std::vector<iovec>& runs) {
    msghdr message{};
    message.msg_iov = runs.data();
    message.msg_iovlen = runs.size();
    i64 moved = 0;
    touch(stripe, [&] { moved = checked(recvmsg(fd_, &message, MSG_DONTWAIT)); });
    stripe.cursor += moved;
    if (moved) return owner_.bytes_moved(stripe.job);
    pollfd readable{fd_, POLLIN, 0};
    ::poll(&readable, 1, -1);
}

// Runs `work` unless the job is cancelled. It must not wait, since a cancel takes effect only when it returns.
template <typename Work>
void StreamSocket::touch(const Stripe& stripe, Work work) {
    if (!owner_.begin_touch(stripe.job)) return;
    try {
        work();
    } catch (...) {
        owner_.end_touch(stripe.job);
        throw;
    }
    owner_.end_touch(stripe.job);
}

char* StreamSocket::buffer() {
    buffer_.resize(kHeaderBytes + kBufferBytes);
    return buffer_.data();
}

// For these two, the buffer stands for the stripe's next `size` bytes. This one writes or checks the header's share.
void StreamSocket::pass_header(const Stripe& stripe, i64 size) {
    const i64 head = std::min(header_left(stripe), size);
    if (!head) return;
    const char* header = reinterpret_cast<const char*>(&stripe.header) + stripe.cursor;
    if (sending_) {
        std::memcpy(buffer(), header, head);
    } else if (std::memcmp(buffer(), header, head)) {
        throw unannounced_chunk();
    }
}

// Packs or unpacks the rest.
void StreamSocket::copy_bytes(const Stripe& stripe, i64 size) {
    const i64 head = header_left(stripe);
    if (size <= head) return;
    Copy copy = rest_of(stripe).slice(0, size - head);
    (sending_ ? copy.dst : copy.src) = reinterpret_cast<i64>(buffer() + head);
    run_copy(copy);
}

void StreamSocket::move_all(const Stripe& stripe, char* data, i64 size, int send_flags) {
    for (i64 at = 0; at < size; owner_.bytes_moved(stripe.job)) {
        at += checked(sending_ ? ::send(fd_, data + at, size - at, MSG_NOSIGNAL | send_flags)
                               : ::recv(fd_, data + at, size - at, MSG_WAITALL));
    }
}

}  // namespace kvferry
