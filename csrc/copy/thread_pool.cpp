#include "copy/thread_pool.h"

#include <limits>

#include "copy/host_loop.h"

namespace kvferry {
namespace {

constexpr i64 kSliceBytes = MiB;  // what a cancel may have to wait for

// Below both, a copy is quicker than waking a thread.
constexpr i64 kInlineBytes = 128 * KiB;
constexpr i64 kInlineFragments = 4096;

constexpr i64 kInlineBudget = 2 * MiB;  // bounds how long a burst of them keeps the core's lock

}  // namespace

void ThreadPool::start(const JobPtr& job) {
    const Copy& copy = job->copy;
    const bool tiny = copy.plan && copy.plan->nbytes <= kInlineBytes && copy.plan->num_fragments <= kInlineFragments;
    if (tiny && inline_bytes_ < kInlineBudget) {
        inline_bytes_ += copy.nbytes();
        run_copy(copy);
        completions_.report(job);
        return;
    }
    std::lock_guard lock(mutex_);
    try {
        if (closed_) throw link_closed();
        start_threads(queue_.empty() && copy.nbytes() <= kSliceBytes ? 1 : max_threads_);
    } catch (const Fault& failure) {
        completions_.report(job, failure);
        return;
    }
    job->queued_until = std::numeric_limits<double>::infinity();
    queue_.push(job, is_small(copy));
    if (copy.nbytes() > kSliceBytes) {
        has_work_.notify_all();
    } else {
        has_work_.notify_one();
    }
}

bool ThreadPool::cancel(const JobPtr& job) {
    std::lock_guard lock(mutex_);
    job->cancelled = true;
    if (!job->num_workers) completions_.report(job);
    return true;
}

void ThreadPool::close() {
    {
        std::lock_guard lock(mutex_);
        closed_ = true;
    }
    has_work_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    for (; !queue_.empty(); queue_.served(0, true)) completions_.report(queue_.front(), link_closed());
}

// Fewer threads than wanted will do, as long as there is one.
void ThreadPool::start_threads(i64 wanted) {
    threads_.reserve(max_threads_);
    try {
        while (length(threads_) < wanted) threads_.push_back(start_thread("kvferry-copy", [this] { work(); }));
    } catch (const Fault&) {
        if (threads_.empty()) throw;
    }
}

void ThreadPool::work() {
    become_batch_thread();
    std::unique_lock lock(mutex_);
    while (true) {
        has_work_.wait(lock, [&] { return closed_ || !queue_.empty(); });
        if (closed_) return;
        const JobPtr job = queue_.front();
        if (job->cancelled) {
            queue_.served(0, true);
            continue;
        }
        if (!job->cursor) job->queued_until = monotonic();
        const Copy slice = job->copy.slice(job->cursor, std::min(kSliceBytes, job->copy.nbytes() - job->cursor));
        job->cursor += slice.nbytes();
        queue_.served(slice.nbytes(), job->cursor == job->copy.nbytes());
        job->num_workers++;
        lock.unlock();
        run_copy(slice);
        note_activity();
        lock.lock();
        job->num_workers--;
        if (!job->num_workers && (job->cancelled || job->cursor == job->copy.nbytes())) completions_.report(job);
    }
}

}  // namespace kvferry
