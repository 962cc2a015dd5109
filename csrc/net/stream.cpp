#include "net/stream.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "copy/host_loop.h"

namespace kvferry {
namespace {

constexpr i64 kLabelBytes = sizeof(ChunkLabel);  // a job's `cursor` counts these too
constexpr i64 kBufferBytes = 256 * KiB;          // small enough to stay in the cache between packing and sending
constexpr i64 kAtOnceBytes = 64 * KiB;           // up to here, moving the bytes is quicker than waking a thread
constexpr i64 kLongRun = 4 * KiB;                // from here on, the kernel takes runs quicker than they can be packed
constexpr i64 kInPlaceBytes = MiB;

i64 bytes_left(const Job& job) { return kLabelBytes + job.label.nbytes - job.cursor; }

// Throws Fault for the result of a call that moved nothing and cannot be repeated.
i64 checked(ssize_t moved) {
    if (moved > 0) return moved;
    if (moved < 0 && (errno == EINTR || errno == EAGAIN)) return 0;
    const int error = moved ? errno : ECONNRESET;
    const bool lost = error == ECONNRESET || error == EPIPE || error == ETIMEDOUT;
    throw fault(lost ? "PeerLostError" : "BackendError", "the data connection broke: ", error_text(error));
}

// The job's next runs, as far as they are long. A slot is one run.
std::vector<iovec> long_runs(const Job& job, bool sending) {
    const i64 at = std::max<i64>(job.cursor - kLabelBytes, 0);
    Copy copy = job.copy.slice(at, std::min(kInPlaceBytes, job.label.nbytes - at));
    if (const i64 slot = sending ? copy.src : copy.dst) return {{reinterpret_cast<void*>(slot), size_t(copy.nbytes())}};
    std::vector<iovec> runs;
    for_each_run(copy, [&](i64 src, i64 dst, i64 size, i64 run) {
        if (run >= kLongRun) runs.push_back({reinterpret_cast<void*>(sending ? src : dst), size_t(size)});
        return run >= kLongRun;
    });
    return runs;
}

// Lets go of a lock until it leaves its scope.
struct Unlocked {
    explicit Unlocked(std::unique_lock<std::mutex>& held) : lock(held) { lock.unlock(); }
    ~Unlocked() { lock.lock(); }
    std::unique_lock<std::mutex>& lock;
};

}  // namespace

Stream::Stream(Environment& environment, Completions& completions, bool sending)
    : environment_(environment), completions_(completions), sending_(sending) {}

void Stream::attach(int socket) {
    const Lock lock(mutex_);
    socket_ = socket;
    wake_thread();
}

void Stream::start(const JobPtr& job) {
    const Lock lock(mutex_);
    if (failure_) return completions_.report(job, failure_);
    if (splice_refusal_ && !std::exchange(warned_, true)) {
        environment_.emit(event::Log{event::Log::kWarning, text("tcp packs what it could send in place: cannot splice ",
                                                                "through a pipe: ", error_text(splice_refusal_))});
    }
    buffer_.resize(kBufferBytes);
    queue_.push_back(job);
    try {
        if (length(queue_) == 1 && socket_ >= 0 && job->label.nbytes <= kAtOnceBytes) try_at_once(*job);
    } catch (const Fault& why) {
        return fail(why);
    }
    if (bytes_left(*job)) return wake_thread();
    queue_.pop_back();
    completions_.report(job);
}

bool Stream::cancel(const JobPtr& job) {
    const Lock lock(mutex_);
    job->cancelled = true;
    if (!job->num_workers) completions_.report(job);
    return true;
}

void Stream::discard(ChunkLabel label) {
    const JobPtr job = make_job({}, label, [](const MaybeFault&) {});
    job->cancelled = true;
    start(job);
}

void Stream::close() {
    Lock lock(mutex_);
    if (!failure_) failure_ = link_closed();
    if (socket_ >= 0) ::shutdown(socket_, SHUT_RDWR);
    has_work_.notify_one();
    if (thread_.joinable()) {
        const Unlocked unlocked(lock);
        thread_.join();
    }
    fail(*failure_);
    socket_ = -1;
}

void Stream::wake_thread() {
    if (socket_ < 0 || queue_.empty()) return;
    try {
        if (!thread_.joinable()) thread_ = start_thread("kvferry-tcp", [this] { work(); });
    } catch (const Fault& why) {
        return fail(why);
    }
    has_work_.notify_one();
}

// Moves what it can without waiting. The thread is idle, so the buffer is free. Errors are left for it to find.
void Stream::try_at_once(Job& job) {
    const i64 size = bytes_left(job);
    if (sending_) pack(job, size, !job.cancelled);
    const ssize_t moved = sending_ ? ::send(socket_, buffer_.data(), size, MSG_NOSIGNAL | MSG_DONTWAIT)
                                   : ::recv(socket_, buffer_.data(), size, MSG_DONTWAIT);
    if (moved <= 0) return;
    if (!sending_) unpack(job, moved, !job.cancelled);
    job.cursor += moved;
    note_activity();
}

void Stream::work() {
    become_batch_thread();
    Lock lock(mutex_);
    while (true) {
        has_work_.wait(lock, [&] { return failure_ || !queue_.empty(); });
        if (failure_) return;
        const JobPtr job = queue_.front();
        try {
            step(lock, job);
        } catch (const Fault& why) {
            return fail(why);
        } catch (const std::bad_alloc&) {
            return fail(out_of_memory());
        }
        if (bytes_left(*job)) continue;
        queue_.pop_front();
        completions_.report(job);
    }
}

void Stream::step(Lock& lock, const JobPtr& job) {
    std::vector<iovec> runs = job->cancelled ? std::vector<iovec>{} : long_runs(*job, sending_);
    if (!runs.empty()) {
        if (job->cursor < kLabelBytes) return move_through_buffer(lock, job, kLabelBytes - job->cursor);
        if (!sending_) return receive_in_place(lock, job, runs);
        if (job->copy.src) return send_from_slot(lock, *job);
        if (send_in_place(lock, job, runs)) return;
    }
    move_through_buffer(lock, job, std::min(kBufferBytes, bytes_left(*job)));
}

void Stream::move_through_buffer(Lock& lock, const JobPtr& job, i64 size) {
    const bool packs = sending_ && !job->cancelled;
    if (sending_) touch(lock, job, [&] { pack(*job, size, packs); });
    {
        const Unlocked unlocked(lock);
        move_all(buffer_.data(), size, size < bytes_left(*job) ? MSG_MORE : 0);
    }
    const bool unpacks = !job->cancelled;
    if (!sending_) touch(lock, job, [&] { unpack(*job, size, unpacks); });
    job->cursor += size;
}

// The slot may be read after a cancel, but those bytes are not counted.
void Stream::send_from_slot(Lock& lock, Job& job) {
    const i64 size = std::min(kInPlaceBytes, bytes_left(job));
    {
        const Unlocked unlocked(lock);
        move_all(reinterpret_cast<char*>(job.copy.src + job.cursor - kLabelBytes), size);
    }
    job.cursor += size;
}

// Hands the socket the pool's own pages. They may be read after a cancel, but then the commit is refused.
// The pipe lives for one call, since all of a user's pipes share a quota. False if the kernel refuses.
bool Stream::send_in_place(Lock& lock, const JobPtr& job, const std::vector<iovec>& runs) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) {
        splice_refusal_ = errno;
        return false;
    }
    const Descriptor outlet(ends[0]), inlet(ends[1]);
    ssize_t lent = -1;
    int refusal = 0;
    touch(lock, job, [&] {
        if (fcntl(inlet.get(), F_SETPIPE_SZ, kInPlaceBytes) >= 0) {
            lent = vmsplice(inlet.get(), runs.data(), runs.size(), SPLICE_F_NONBLOCK);
        }
        if (lent <= 0) refusal = lent ? errno : EAGAIN;
    });
    for (ssize_t left = lent; left > 0 && !refusal;) {
        const Unlocked unlocked(lock);
        const ssize_t moved = splice(outlet.get(), nullptr, socket_, nullptr, left, 0);  // this thread blocks SIGPIPE
        if (moved < 0 && left == lent && (errno == EPERM || errno == ENOSYS || errno == EINVAL)) {
            refusal = errno;
        } else {
            left -= checked(moved);
            note_activity();
        }
    }
    if (refusal) {
        splice_refusal_ = refusal;
    } else {
        job->cursor += lent;
    }
    return !refusal;
}

// Takes what has arrived, or else waits for more.
void Stream::receive_in_place(Lock& lock, const JobPtr& job, std::vector<iovec>& runs) {
    msghdr message{};
    message.msg_iov = runs.data();
    message.msg_iovlen = runs.size();
    i64 moved = 0;
    touch(lock, job, [&] { moved = checked(recvmsg(socket_, &message, MSG_DONTWAIT)); });
    job->cursor += moved;
    if (moved) return note_activity();
    const Unlocked unlocked(lock);
    pollfd readable{socket_, POLLIN, 0};
    ::poll(&readable, 1, -1);
}

// A job's memory is touched only in `work`, which must not wait: a cancel takes effect when it returns.
template <typename Work>
void Stream::touch(Lock& lock, const JobPtr& job, Work work) {
    job->num_workers++;
    {
        const Unlocked unlocked(lock);
        work();
    }
    job->num_workers--;
    if (job->cancelled) completions_.report(job);
}

// The thread must not be touching any job.
void Stream::fail(const Fault& why) {
    if (!failure_) failure_ = why;
    if (socket_ >= 0) ::shutdown(socket_, SHUT_RDWR);
    for (const JobPtr& job : queue_) completions_.report(job, failure_);
    queue_.clear();
}

// These two move the job's next `size` bytes, label included, between the buffer and its memory.
void Stream::pack(const Job& job, i64 size, bool with_bytes) {
    const i64 head = std::max<i64>(std::min(kLabelBytes - job.cursor, size), 0);
    if (head) std::memcpy(buffer_.data(), reinterpret_cast<const char*>(&job.label) + job.cursor, head);
    if (!with_bytes || head == size) return;
    Copy copy = job.copy.slice(job.cursor + head - kLabelBytes, size - head);
    copy.dst = reinterpret_cast<i64>(buffer_.data() + head);
    run_copy(copy);
}

void Stream::unpack(const Job& job, i64 size, bool with_bytes) {
    const i64 head = std::max<i64>(std::min(kLabelBytes - job.cursor, size), 0);
    if (head && std::memcmp(buffer_.data(), reinterpret_cast<const char*>(&job.label) + job.cursor, head)) {
        throw fault("ProtocolError", "the data connection does not bring the chunk that was announced");
    }
    if (!with_bytes || head == size) return;
    Copy copy = job.copy.slice(job.cursor + head - kLabelBytes, size - head);
    copy.src = reinterpret_cast<i64>(buffer_.data() + head);
    run_copy(copy);
}

void Stream::move_all(char* data, i64 size, int send_flags) {
    for (i64 at = 0; at < size; note_activity()) {
        at += checked(sending_ ? ::send(socket_, data + at, size - at, MSG_NOSIGNAL | send_flags)
                               : ::recv(socket_, data + at, size - at, MSG_WAITALL));
    }
}

}  // namespace kvferry
