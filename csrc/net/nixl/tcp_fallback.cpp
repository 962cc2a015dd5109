#include "net/nixl/tcp_fallback.h"

#include <cstring>

namespace kvferry::nixl {
namespace {

constexpr i64 kPieceBytes = 60 * KiB;  // NIXL copies a message several times, and larger ones into fresh pages

struct PieceHead {
    i64 key, tag, offset;
};

i64 next_piece_size(const Job& job) { return std::min(kPieceBytes, job.copy.nbytes() - job.cursor); }

}  // namespace

void MailChannel::start(const JobPtr& job) {
    std::lock_guard lock(mutex_);
    if (failure_) return completions_.report(job, failure_);
    agent_.wake(shared_from_this());
    queue_.push_back(job);
}

bool MailChannel::cancel(const JobPtr& job) {
    std::lock_guard lock(mutex_);
    job->cancelled = true;
    completions_.report(job);
    return true;
}

void MailChannel::close() { fail(link_closed()); }

Channel::State MailChannel::advance(i64) {
    try {
        std::unique_lock lock(mutex_);
        while (!queue_.empty() && queue_.front()->cancelled) queue_.pop_front();
        if (queue_.empty()) return kIdle;
        const JobPtr job = queue_.front();
        if (!step(lock, *job)) return kWaiting;
        note_activity();
        if (job->cursor == job->copy.nbytes() && !failure_) {
            queue_.pop_front();
            completions_.report(job);
        }
    } catch (const Fault& why) {
        fail(why);
    } catch (const std::bad_alloc&) {
        fail(out_of_memory());
    }
    return kMoved;
}

void MailChannel::fail(const Fault& why) {
    std::lock_guard lock(mutex_);
    if (!failure_) failure_ = why;
    for (const JobPtr& job : queue_) completions_.report(job, failure_);
    queue_.clear();
}

bool MailOutlet::step(std::unique_lock<std::mutex>& lock, Job& job) {
    const PieceHead head{key_, job.label.tag, job.cursor};
    message_.assign(reinterpret_cast<const char*>(&head), sizeof head);
    message_.append(reinterpret_cast<const char*>(job.copy.src + job.cursor), next_piece_size(job));
    job.cursor += next_piece_size(job);
    lock.unlock();
    const int status = agent_.api.notify(agent_.handle, peer_.c_str(), message_.data(), message_.size(), nullptr);
    lock.lock();
    if (status < 0) throw fault("PeerLostError", "NIXL cannot reach the receiver: status ", status);
    return true;
}

void MailInlet::take_mail(std::string_view message) {
    PieceHead head;
    if (message.size() <= sizeof head) return;
    std::memcpy(&head, message.data(), sizeof head);
    message.remove_prefix(sizeof head);
    if (head.key != key_ || length(message) > room_) return;
    if (pieces_.emplace(std::pair(head.tag, head.offset), message).second) room_ -= length(message);
}

bool MailInlet::step(std::unique_lock<std::mutex>& lock, Job& job) {
    const std::pair wanted(job.label.tag, job.cursor);
    for (; !pieces_.empty() && pieces_.begin()->first < wanted; pieces_.erase(pieces_.begin())) {
        room_ += length(pieces_.begin()->second);  // it was used, or its chunk was given up
    }
    const std::string* piece = lookup(pieces_, wanted);
    if (!piece) {
        lock.unlock();
        agent_.collect_mail();
        lock.lock();
        return pieces_.count(wanted);
    }
    if (length(*piece) != next_piece_size(job)) {
        throw fault("ProtocolError", "the sender sent ", piece->size(), " bytes in place of ", next_piece_size(job));
    }
    std::memcpy(reinterpret_cast<void*>(job.copy.dst + job.cursor), piece->data(), piece->size());
    job.cursor += length(*piece);
    return true;
}

}  // namespace kvferry::nixl
