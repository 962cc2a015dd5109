#include "net/nixl/reader.h"

namespace kvferry::nixl {
namespace {

constexpr i64 kBatchFragments = 512;
constexpr i64 kMaxBatches = 4;  // a link has the bytes of this many under way, however many threads share them

struct Fragment {
    i64 src, dst, size;
};

std::vector<Fragment> joined_fragments(const Copy& copy, const Words& borders) {
    const auto is_border = [&](i64 address) { return std::binary_search(borders.begin(), borders.end(), address); };
    std::vector<Fragment> fragments;
    for_each_run(copy, [&](i64 src, i64 dst, i64 size, i64) {
        Fragment* last = fragments.empty() ? nullptr : &fragments.back();
        const bool follows = last && src == last->src + last->size && dst == last->dst + last->size;
        if (follows && !is_border(src) && !is_border(dst)) {
            last->size += size;
        } else {
            fragments.push_back({src, dst, size});
        }
        return true;
    });
    return fragments;
}

// A whole number of runs, if they are all alike.
i64 batch_size(const Job& job, i64 most) {
    const i64 left = job.copy.nbytes() - job.cursor;
    if (!job.copy.plan) return left;
    const i64 run = job.copy.plan->nbytes / job.copy.plan->num_fragments;
    return std::min(left, run * std::clamp<i64>(most / run, 1, kBatchFragments));
}

}  // namespace

Reader::Reader(Agent& agent, Completions& completions, ReaderSpec spec, Words borders)
    : agent_(agent),
      completions_(completions),
      spec_(std::move(spec)),
      borders_(std::move(borders)),
      batches_a_thread_(std::max<i64>(2, kMaxBatches / agent.num_threads())),
      batch_bytes_(kMaxBatches * spec_.batch_bytes / (batches_a_thread_ * agent.num_threads())),
      posted_(agent.num_threads()) {
    std::sort(borders_.begin(), borders_.end());
}

void Reader::start(const JobPtr& job) {
    std::lock_guard lock(mutex_);
    if (closed_) return completions_.report(job, link_closed());
    const bool is_divisible = job->copy.plan && !is_small(job->copy);
    agent_.wake(shared_from_this(), is_divisible ? job->copy.plan->num_fragments : 1);
    queue_.push(job, is_small(job->copy));
}

bool Reader::cancel(const JobPtr& job) {
    std::lock_guard lock(mutex_);
    job->cancelled = true;
    if (!job->num_workers) completions_.report(job);
    return !job->num_workers;
}

void Reader::close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    queue_.remove_where([&](const JobPtr& job) {
        if (job->cancelled.exchange(true)) return true;
        job->fault = link_closed();
        if (!job->num_workers) completions_.report(job, job->fault);
        return true;
    });
}

Channel::State Reader::advance(i64 thread) {
    std::list<Batch>& posted = posted_[thread];
    bool moved = length(posted) < batches_a_thread_ && post_next(posted);
    for (auto batch = posted.begin(); batch != posted.end();) {
        if (batch->status == Api::kInProgress) batch->status = agent_.api.status(agent_.handle, batch->request);
        if (batch->status == Api::kInProgress) {
            ++batch;
            continue;
        }
        // NIXL checks the ranges when a request is made, so what fails later is the connection.
        MaybeFault failure;
        if (batch->status)
            failure = fault("PeerLostError", "a NIXL read from the sender failed: status ", batch->status);
        finish(*batch, failure);
        batch = posted.erase(batch);
        moved = true;
    }
    if (moved) return kMoved;
    return posted.empty() ? kIdle : kWaiting;
}

void Reader::abandon() {
    close();
    for (std::list<Batch>& posted : posted_) {
        for (Batch& batch : posted) finish(batch, link_closed());
        posted.clear();
    }
}

// Chunks are joined only on a GPU. On the host a post may do the whole copy, and unpacking should not wait for several.
std::optional<JobGroup> Reader::take_next() {
    std::lock_guard lock(mutex_);
    while (!queue_.empty() && queue_.front()->cancelled) queue_.served(0, true);
    if (queue_.empty()) return std::nullopt;
    const auto take = [this](i64 nbytes) {
        Job& job = *queue_.front();
        job.cursor += nbytes;
        job.num_workers++;
        queue_.served(nbytes, job.cursor == job.copy.nbytes());
    };
    const JobPtr first = queue_.front();
    const i64 nbytes = batch_size(*first, batch_bytes_);
    JobGroup jobs(first, first->copy.slice(first->cursor, nbytes));
    take(nbytes);
    if (!spec_.device || first->copy.plan) return jobs;
    while (jobs.copy().nbytes() < spec_.batch_bytes && !queue_.empty() && jobs.join(queue_.front())) {
        take(queue_.front()->copy.nbytes());
    }
    return jobs;
}

// False if nothing is left to post.
bool Reader::post_next(std::list<Batch>& posted) {
    const std::optional<JobGroup> jobs = take_next();
    if (!jobs) return false;
    Batch batch{*jobs};
    try {
        std::list<Batch> added{batch};
        post(added.front());
        posted.splice(posted.end(), added);
    } catch (const Fault& failure) {
        finish(batch, failure);
    } catch (const std::bad_alloc&) {
        finish(batch, out_of_memory());
    }
    return true;
}

void Reader::post(Batch& batch) {
    const Api& api = agent_.api;
    const auto check = [](int status) {
        if (status) throw fault("BackendError", "NIXL cannot make a read from the sender: status ", status);
    };
    Owned local(api.destroy_list), remote(api.destroy_list);
    check(api.create_list(spec_.device ? Api::kGpuMemory : Api::kHostMemory, &local.handle));
    check(api.create_list(spec_.their_device ? Api::kGpuMemory : Api::kHostMemory, &remote.handle));
    for (const Fragment& fragment : joined_fragments(batch.jobs.copy(), borders_)) {
        check(api.add_to_list(local.handle, fragment.dst, fragment.size, spec_.device.value_or(0)));
        check(api.add_to_list(remote.handle, fragment.src, fragment.size, spec_.their_device.value_or(0)));
    }
    check(api.create(agent_.handle, Api::kRead, local.handle, remote.handle, spec_.peer.c_str(), &batch.request,
                     nullptr));
    batch.status = api.post(agent_.handle, batch.request, nullptr);
}

void Reader::finish(Batch& batch, const MaybeFault& failure) {
    if (batch.request) {
        agent_.api.release(agent_.handle, batch.request);
        agent_.api.destroy(batch.request);
    }
    note_activity();
    std::lock_guard lock(mutex_);
    for (const JobPtr& job : batch.jobs) {
        if (failure) {
            job->fault = failure;
            job->cancelled = true;
        }
        if (--job->num_workers) continue;
        if (job->cancelled || job->cursor == job->copy.nbytes()) completions_.report(job, job->fault);
    }
}

}  // namespace kvferry::nixl
