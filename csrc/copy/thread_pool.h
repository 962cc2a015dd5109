// The copier for host memory. Its threads start with the first copy that needs them, and share each copy by the slice.
#pragma once

#include <condition_variable>

#include "copy/mover.h"
#include "copy/work_queue.h"
#include "system.h"

namespace kvferry {

class ThreadPool : public Mover {
public:
    ThreadPool(Completions& completions, i64 max_threads) : completions_(completions), max_threads_(max_threads) {}
    ~ThreadPool() override { ThreadPool::close(); }

    void start(const JobPtr& job) override;
    bool cancel(const JobPtr& job) override;
    void poll() override { inline_bytes_ = 0; }
    void close() override;

private:
    void start_threads(i64 wanted);
    void work();

    Completions& completions_;
    const i64 max_threads_;
    std::vector<std::thread> threads_;
    i64 inline_bytes_ = 0;  // copied under the core's lock since the last poll

    std::mutex mutex_;  // guards the rest, and each job's `cursor` and `num_workers`
    std::condition_variable has_work_;
    WorkQueue<JobPtr> queue_;
    bool closed_ = false;
};

}  // namespace kvferry
