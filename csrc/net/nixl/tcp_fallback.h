// Chunks as NIXL notifications, for links on which UCX has nothing better than TCP. There UCX emulates a read in the
// sender's process, and aborts that process if the reader dies meanwhile.
#pragma once

#include <deque>
#include <map>

#include "net/nixl/agent.h"

namespace kvferry::nixl {

// What the two ends share. The mutex guards the jobs, and a slot is touched only under it, so a cancel is prompt.
class MailChannel : public Channel, public std::enable_shared_from_this<MailChannel> {
public:
    // `key` names the link in each notification.
    MailChannel(Agent& agent, Completions& completions, i64 key)
        : agent_(agent), completions_(completions), key_(key) {}

    void start(const JobPtr& job) override;
    bool cancel(const JobPtr& job) override;
    void close() override;
    State advance(i64 thread) override;

protected:
    // Moves some of the oldest job. It may let go of the lock. Throws Fault.
    virtual bool step(std::unique_lock<std::mutex>& lock, Job& job) = 0;

    Agent& agent_;
    Completions& completions_;
    const i64 key_;
    std::mutex mutex_;

private:
    void fail(const Fault& why);

    std::deque<JobPtr> queue_;
    MaybeFault failure_;
};

class MailOutlet : public MailChannel {
public:
    MailOutlet(Agent& agent, Completions& completions, i64 key, std::string peer)
        : MailChannel(agent, completions, key), peer_(std::move(peer)) {}

private:
    bool step(std::unique_lock<std::mutex>& lock, Job& job) override;

    const std::string peer_;
    std::string message_;
};

class MailInlet : public MailChannel {
public:
    // It keeps at most `max_bytes` that have come before their chunk was announced.
    MailInlet(Agent& agent, Completions& completions, i64 key, i64 max_bytes)
        : MailChannel(agent, completions, key), room_(max_bytes) {}

    void take_mail(std::string_view message) override;

private:
    bool step(std::unique_lock<std::mutex>& lock, Job& job) override;

    std::map<std::pair<i64, i64>, std::string> pieces_;  // by tag and offset; only the agent's thread uses it
    i64 room_;
};

}  // namespace kvferry::nixl
