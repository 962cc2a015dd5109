#include "net/stream.h"

#include <cstring>

namespace kvferry {
namespace {

constexpr i64 kAtOnceBytes = 64 * KiB;  // up to here, moving the bytes is quicker than waking a thread
constexpr i64 kMaxLead = 1 << 20;       // no sender is this many stripes ahead of what it has announced

bool fits_at_once(const Job& job) { return job.label.nbytes <= kAtOnceBytes; }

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
    if (failure_) return;
    Worker& worker = workers_.emplace_back(static_cast<Owner&>(*this), socket, sending_, workers_.empty());
    if (worker.is_first) return wake_worker();
    worker.busy = true;
    try {
        start_worker(worker);
    } catch (...) {
        workers_.pop_back();
        throw;
    }
}

void Stream::start(const JobPtr& job) {
    const Lock lock(mutex_);
    if (failure_) return completions_.report(job, failure_);
    try {
        emit_events();
        enqueue(job);
        if (length(queue_) == 1 && fits_at_once(*job)) try_at_once();
    } catch (const Fault& why) {
        fail(why);
    } catch (const std::bad_alloc&) {
        fail(out_of_memory());
    }
    if (failure_) return completions_.report(job, failure_);
    job_started_.notify_all();
    wake_worker();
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
    fail(link_closed());
    for (Worker& worker : workers_) {
        const Unlocked unlocked(lock);
        if (worker.thread.joinable()) worker.thread.join();
    }
    workers_.clear();
}

// What the threads have found out waits for a call that holds the core's lock.
void Stream::emit_events() {
    if (splice_refusal_ && !std::exchange(warned_, true)) {
        environment_.emit(event::Log{event::Log::kWarning, text("tcp packs what it could send in place: cannot splice ",
                                                                "through a pipe: ", error_text(splice_refusal_))});
    }
    if (socket_count_.wanted() > num_asked_for_) {
        num_asked_for_ = socket_count_.wanted();
        environment_.emit(event::NeedSockets{number, num_asked_for_});
    }
}

void Stream::enqueue(const JobPtr& job) {
    queue_.push_back(job);
    oldest_ = queue_.front().get();
    for (i64 at = 0; at < job->label.nbytes; at += kStripeBytes) {
        const StripeHeader header{job->label, next_stripe_++};
        const Copy copy = job->copy.slice(at, std::min(kStripeBytes, job->label.nbytes - at));
        waiting_.emplace(header.number, Stripe{job, header, copy});
    }
}

// For the only job, which is small.
void Stream::try_at_once() {
    if (workers_.empty() || workers_.front().busy) return;
    Stripe& stripe = waiting_.begin()->second;
    workers_.front().socket.try_at_once(stripe);
    if (stripe.bytes_left()) return;
    finish(stripe);
    waiting_.clear();
}

// Wakes one, which wakes the next if it leaves work. So a job wakes no more threads than it can use.
void Stream::wake_worker() {
    for (Worker& worker : workers_) {
        if (worker.busy || next_for(worker) == waiting_.end()) continue;
        try {
            if (!worker.thread.joinable()) start_worker(worker);
        } catch (const Fault& why) {
            return fail(why);
        } catch (const std::bad_alloc&) {
            return fail(out_of_memory());
        }
        return worker.has_work.notify_one();
    }
}

void Stream::start_worker(Worker& worker) {
    worker.thread = start_thread("kvferry-tcp", [this, &worker] { work(worker); });
}

void Stream::work(Worker& worker) {
    become_batch_thread();
    Lock lock(mutex_);
    if (!worker.is_first && !join(lock, worker)) return;
    while (true) {
        worker.busy = false;
        worker.has_work.wait(lock, [&] { return failure_ || next_for(worker) != waiting_.end(); });
        if (failure_) return;
        worker.busy = true;
        try {
            move_stripe(lock, worker);
        } catch (const Fault& why) {
            return fail(why);
        } catch (const std::bad_alloc&) {
            return fail(out_of_memory());
        }
    }
}

// False if the other end has declined the socket.
bool Stream::join(Lock& lock, Worker& worker) {
    {
        const Unlocked unlocked(lock);
        if (!worker.socket.greet()) return false;
    }
    num_joined_++;
    return true;
}

// A receiver knows which stripe comes next only if that is a small job, which no other socket may bring.
void Stream::move_stripe(Lock& lock, Worker& worker) {
    const auto next = next_for(worker);
    const bool is_known = sending_ || fits_at_once(*next->second.job);
    Stripe stripe = is_known ? std::move(waiting_.extract(next).mapped()) : take_arriving(lock, worker);
    wake_worker();
    {
        const Unlocked unlocked(lock);
        worker.socket.move(stripe);
    }
    if (!failure_) finish(stripe);
}

// The oldest stripe that the worker's socket may carry.
Stream::Stripes::iterator Stream::next_for(const Worker& worker) {
    if (worker.is_first) return waiting_.begin();
    return std::find_if(waiting_.begin(), waiting_.end(), [](auto& entry) { return !fits_at_once(*entry.second.job); });
}

// The stripe whose header comes next on the worker's socket. It may have overtaken the start of its job.
Stripe Stream::take_arriving(Lock& lock, Worker& worker) {
    wake_worker();
    StripeHeader header;
    {
        const Unlocked unlocked(lock);
        header = worker.socket.read_header();
    }
    if (header.number > next_stripe_ + kMaxLead) throw unannounced_chunk();
    job_started_.wait(lock, [&] { return failure_ || header.number < next_stripe_; });
    if (failure_) throw *failure_;
    const auto found = waiting_.find(header.number);
    if (found == waiting_.end() || std::memcmp(&header, &found->second.header, kHeaderBytes)) throw unannounced_chunk();
    Stripe stripe = std::move(waiting_.extract(found).mapped());
    stripe.cursor = kHeaderBytes;
    return stripe;
}

void Stream::finish(const Stripe& stripe) {
    stripe.job->cursor += stripe.copy.nbytes();
    if (!sending_ && !fits_at_once(*stripe.job)) socket_count_.count(stripe.copy.nbytes(), num_joined_, monotonic());
    while (!queue_.empty() && queue_.front()->cursor == queue_.front()->label.nbytes) {
        completions_.report(queue_.front());
        queue_.pop_front();
    }
    oldest_ = queue_.empty() ? nullptr : queue_.front().get();
    if (queue_.empty()) socket_count_.pause();
}

// A job that a thread is touching ends when that is over.
void Stream::fail(const Fault& why) {
    if (!failure_) failure_ = why;
    for (Worker& worker : workers_) {
        worker.socket.shut_down();
        worker.has_work.notify_one();
    }
    job_started_.notify_all();
    for (const JobPtr& job : queue_) {
        if (!job->num_workers) completions_.report(job, failure_);
    }
    queue_.clear();
    waiting_.clear();
}

bool Stream::begin_touch(const JobPtr& job) {
    const Lock lock(mutex_);
    if (failure_) throw *failure_;
    if (job->cancelled) return false;
    job->num_workers++;
    return true;
}

void Stream::end_touch(const JobPtr& job) {
    const Lock lock(mutex_);
    job->num_workers--;
    if (!job->num_workers && (failure_ || job->cancelled)) completions_.report(job, failure_);
}

void Stream::bytes_moved(const JobPtr& job) {
    if (job.get() == oldest_) note_activity();
}

}  // namespace kvferry
