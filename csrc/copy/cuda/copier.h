// The copier for GPU memory: one launch for a copy or for a few neighbouring chunks, polled by the progress thread.
// Used under the core's lock.
//
// A kernel that reached into a pinned ring would keep its SMs from the engine for as long as PCIe takes. So it uses a
// bounce buffer on the GPU in the ring's place, and a copy engine moves the bytes between the two.
#pragma once

#include <array>
#include <deque>

#include "copy/cuda/driver.h"
#include "copy/job_group.h"

namespace kvferry::cuda {

// The kernel of kvferry/native/cuda/kernel.cu, which Python has compiled and loaded for the life of the process.
struct Kernel {
    i64 ordinal = 0;
    i64 function = 0;
    i64 max_blocks = 0;
    KV_FIELDS(ordinal, function, max_blocks)
};

class Copier : public Mover {
public:
    // Allocates all that it will need, since an allocation waits for the whole device. Throws Fault.
    Copier(Completions& completions, Kernel kernel);
    ~Copier() override { Copier::close(); }

    void start(const JobPtr& job) override;
    void flush() override;
    bool cancel(const JobPtr& job) override;
    void poll() override;
    bool needs_polling() const override { return !queues_[0].running.empty() || !queues_[1].running.empty(); }
    i64 max_joined() const override { return JobGroup::kMaxJobs; }
    double jitter_s() const override { return 0.025; }  // the engine's kernels, and other processes' time slices
    void warm_up() override;
    void close() override;

    // kPinnedBytes of host memory that the kernel can write, until `close`.
    i64 pinned_buffer() const { return reinterpret_cast<i64>(host_); }
    static constexpr i64 kPinnedBytes = 256 * KiB;

private:
    static constexpr int kMaxLaunches = 8;
    static constexpr i64 kTableBytes = kMaxPlanWords * sizeof(i64);
    static constexpr i64 kAllTablesBytes = 2 * kMaxLaunches * kTableBytes;

    // Where a plan lies on the host and on the GPU. It stays there for the plan's other chunks.
    struct Table {
        i64* host = nullptr;
        i64 gpu = 0;
        std::weak_ptr<const Plan> plan;
        int num_launches = 0;
    };

    struct Launch {
        JobGroup jobs;
        Table* table;
        Event event;
    };

    struct Queue {
        Handle stream = nullptr;
        i64 counters = 0;  // the kernel's, on the GPU
        std::array<Table, kMaxLaunches> tables;
        std::deque<JobPtr> waiting;
        std::deque<Launch> running;
        i64 running_bytes = 0;
    };

    void allocate();
    void feed(Queue& queue);
    void launch(Queue& queue, const JobGroup& jobs);
    void report(const JobGroup& jobs, const MaybeFault& failure);
    void retire(Queue& queue);
    void launch_through_bounce(const Queue& queue, i64 table, const Copy& copy) const;
    void launch_kernel(const Queue& queue, i64 table, Copy copy) const;
    static Table& uploaded(Queue& queue, const PlanPtr& plan);

    Completions& completions_;
    const Kernel kernel_;
    void* host_ = nullptr;
    i64 gpu_ = 0;
    i64 bounce_ = 0;               // for the first queue alone, whose stream orders its uses
    std::array<Queue, 2> queues_;  // small copies and chunks have the first, and so never wait for a large copy
    bool closed_ = false;
};

}  // namespace kvferry::cuda
