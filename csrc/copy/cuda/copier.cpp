#include "copy/cuda/copier.h"

namespace kvferry::cuda {
namespace {

constexpr i64 kSmallCopyBytes = 64 * MiB;
constexpr i64 kRunningBytes = 4096 * MiB;  // a launch cannot be taken back, so this bounds what a cancel waits for
constexpr i64 kBytesPerBlock = 16 * KiB;   // a small copy takes no more SMs than it can keep busy
constexpr i64 kBounceBytes = 16 * MiB;     // a chunk: each piece waits for a gap between the engine's kernels
constexpr i64 kCounterBytes = 128;
constexpr unsigned kThreadsPerBlock = 512;
constexpr unsigned kNonBlocking = 1;
constexpr int kMemoryTypeAttribute = 2;
constexpr unsigned kHostMemory = 1;

// Call it within a Scope.
bool is_pinned(i64 address) {
    unsigned type = 0;
    return address && !driver().pointer_attribute(&type, kMemoryTypeAttribute, address) && type == kHostMemory;
}

// The bits that are set in any address of one side. The kernel takes its widest access from them.
i64 address_bits(const Part& part, const Words& bases, const Words& offsets, i64 Loop::*stride) {
    i64 bits = 0;
    for (i64 base : bases) bits |= base;
    for (i64 offset : offsets) bits |= offset;
    for (const Loop& loop : part.loops) bits |= loop.*stride;
    return bits;
}

// Writes the plan as the kernel reads it, and returns the end. kernel.cu has the format.
i64* write_table(const Plan& plan, i64* out) {
    for (const Part& part : plan.parts) {
        *out++ = length(part.src_offsets);
        *out++ = length(part.src_bases);
        *out++ = part.run;
        *out++ = length(part.loops);
        *out++ = address_bits(part, part.src_bases, part.src_offsets, &Loop::src_stride);
        *out++ = address_bits(part, part.dst_bases, part.dst_offsets, &Loop::dst_stride);
        for (const Loop& loop : part.loops) {
            *out++ = loop.count;
            *out++ = loop.src_stride;
            *out++ = loop.dst_stride;
        }
        for (const Words* words : {&part.src_bases, &part.dst_bases, &part.src_offsets, &part.dst_offsets}) {
            out = std::copy(words->begin(), words->end(), out);
        }
    }
    return out;
}

}  // namespace

Copier::Copier(Completions& completions, Kernel kernel) : completions_(completions), kernel_(kernel) {
    try {
        allocate();
    } catch (...) {
        Copier::close();
        throw;
    }
}

void Copier::allocate() {
    const Scope scope(kernel_.ordinal);
    call(driver().alloc_host, &host_, kPinnedBytes + kAllTablesBytes);
    call(driver().alloc, &gpu_, kAllTablesBytes + 3 * kCounterBytes);  // the first are for `warm_up`'s upload
    call(driver().alloc, &bounce_, kBounceBytes);
    int lowest = 0;
    int highest = 0;
    call(driver().priority_range, &lowest, &highest);
    i64 offset = 0;
    i64 counters = gpu_ + kAllTablesBytes;
    for (Queue& queue : queues_) {
        call(driver().stream_create, &queue.stream, kNonBlocking, highest);
        counters += kCounterBytes;
        queue.counters = counters;
        call(driver().fill, queue.counters, 0, kCounterBytes, queue.stream);
        for (Table& table : queue.tables) {
            table.host = reinterpret_cast<i64*>(pinned_buffer() + kPinnedBytes + offset);
            table.gpu = gpu_ + offset;
            offset += kTableBytes;
        }
    }
}

void Copier::start(const JobPtr& job) {
    if (closed_) return completions_.report(job, link_closed());
    const bool is_staged = job->copy.src || job->copy.dst;
    queues_[!is_staged && job->copy.nbytes() > kSmallCopyBytes].waiting.push_back(job);
}

void Copier::flush() {
    for (Queue& queue : queues_) feed(queue);
}

bool Copier::cancel(const JobPtr& job) {
    job->cancelled = true;
    if (!job->num_workers) completions_.report(job);
    return true;
}

void Copier::poll() {
    for (Queue& queue : queues_) retire(queue);
}

// After a pause, the driver's first launch takes several times as long as the next. This one copies nothing.
void Copier::warm_up() {
    try {
        const Scope scope(kernel_.ordinal);
        call(driver().upload, gpu_ + kAllTablesBytes, host_, sizeof(i64), queues_[0].stream);
        launch_kernel(queues_[0], 0, {});
        Event(kernel_.ordinal, queues_[0].stream).passed();
    } catch (...) {
        return;  // a real copy will report it
    }
}

void Copier::close() {
    if (std::exchange(closed_, true)) return;
    std::optional<Scope> scope;
    try {
        scope.emplace(kernel_.ordinal);
    } catch (const Fault&) {
        return;  // the context is gone, and all that was in it
    }
    for (Queue& queue : queues_) {
        if (!queue.stream) continue;
        driver().stream_synchronize(queue.stream);
        driver().stream_destroy(queue.stream);
        for (const Launch& each : queue.running) report(each.jobs, link_closed());
        for (const JobPtr& job : queue.waiting) completions_.report(job, link_closed());
        queue.running.clear();
        queue.waiting.clear();
    }
    if (gpu_) driver().free(gpu_);
    if (bounce_) driver().free(bounce_);
    if (host_) driver().free_host(host_);
}

void Copier::feed(Queue& queue) {
    while (!queue.waiting.empty() && queue.running.size() < kMaxLaunches && queue.running_bytes < kRunningBytes) {
        const JobPtr first = std::move(queue.waiting.front());
        queue.waiting.pop_front();
        if (first->cancelled) continue;
        JobGroup jobs(first, first->copy);
        while (!queue.waiting.empty() && jobs.join(queue.waiting.front())) queue.waiting.pop_front();
        try {
            launch(queue, jobs);
        } catch (const Fault& failure) {
            report(jobs, failure);
        } catch (const std::bad_alloc&) {
            report(jobs, out_of_memory());
        }
    }
}

void Copier::launch(Queue& queue, const JobGroup& jobs) {
    const Copy& copy = jobs.copy();
    if (!copy.plan || copy.plan->num_words > kMaxPlanWords) {
        throw fault("BackendError", "a GPU copy needs a plan, of at most ", kMaxPlanWords / 2, " pairs of addresses");
    }
    const Scope scope(kernel_.ordinal);
    try {
        Table& table = uploaded(queue, copy.plan);
        const Copy range{nullptr, copy.begin, copy.end, copy.src, copy.dst};
        if (is_pinned(copy.src ? copy.src : copy.dst)) {
            launch_through_bounce(queue, table.gpu, range);
        } else {
            launch_kernel(queue, table.gpu, range);
        }
        queue.running.push_back({jobs, &table, Event(kernel_.ordinal, queue.stream)});
        table.num_launches++;
    } catch (...) {
        driver().stream_synchronize(queue.stream);  // the kernel may be running, with no event to say when it ends
        throw;
    }
    queue.running_bytes += copy.nbytes();
    for (const JobPtr& job : jobs) job->num_workers = 1;
}

void Copier::launch_through_bounce(const Queue& queue, i64 table, const Copy& copy) const {
    for (i64 offset = 0; offset < copy.nbytes(); offset += kBounceBytes) {
        Copy piece = copy.slice(offset, std::min(kBounceBytes, copy.nbytes() - offset));
        const i64 pinned = std::exchange(copy.src ? piece.src : piece.dst, bounce_);
        if (copy.src) call(driver().copy, bounce_, pinned, piece.nbytes(), queue.stream);
        launch_kernel(queue, table, piece);
        if (!copy.src) call(driver().copy, pinned, bounce_, piece.nbytes(), queue.stream);
    }
}

void Copier::launch_kernel(const Queue& queue, i64 table, Copy copy) const {
    i64 counters = queue.counters;
    void* arguments[] = {&table, &copy.begin, &copy.end, &copy.src, &copy.dst, &counters};
    const auto blocks = static_cast<unsigned>(std::min(kernel_.max_blocks, copy.nbytes() / kBytesPerBlock + 1));
    call(driver().launch, reinterpret_cast<Handle>(kernel_.function), blocks, 1u, 1u, kThreadsPerBlock, 1u, 1u, 0u,
         queue.stream, +arguments, nullptr);
}

void Copier::retire(Queue& queue) {
    for (; !queue.running.empty(); queue.running.pop_front()) {
        const Launch& oldest = queue.running.front();
        MaybeFault failure;
        try {
            const Scope scope(kernel_.ordinal);
            if (!oldest.event.passed()) return;
        } catch (const Fault& raised) {
            failure = raised;
        }
        note_activity();
        oldest.table->num_launches--;
        queue.running_bytes -= oldest.jobs.copy().nbytes();
        report(oldest.jobs, failure);
    }
}

void Copier::report(const JobGroup& jobs, const MaybeFault& failure) {
    for (const JobPtr& job : jobs) completions_.report(job, failure);
}

// There are as many tables as launches, so one is always free. One whose plan is gone is taken first.
Copier::Table& Copier::uploaded(Queue& queue, const PlanPtr& plan) {
    Table* free = nullptr;
    for (Table& table : queue.tables) {
        if (table.plan.lock() == plan) return table;
        if (!table.num_launches && (!free || !free->plan.expired())) free = &table;
    }
    free->plan.reset();
    const i64* end = write_table(*plan, free->host);
    call(driver().upload, free->gpu, free->host, (end - free->host) * sizeof(i64), queue.stream);
    free->plan = plan;
    return *free;
}

}  // namespace kvferry::cuda
