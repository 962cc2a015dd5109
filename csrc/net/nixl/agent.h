// A NIXL agent that Python has set up, and the threads that make all the core's calls to it. A post may do the whole
// copy, or wait for the agent's lock, so none is made under the core's.
#pragma once

#include <condition_variable>
#include <deque>

#include "copy/mover.h"
#include "library.h"
#include "system.h"

namespace kvferry::nixl {

using Handle = void*;

// The calls of libnixl_capi.so that move bytes.
struct Api : Library {
    static constexpr int kSuccess = 0, kInProgress = 1;  // failures are negative
    static constexpr int kHostMemory = 0, kGpuMemory = 1;
    static constexpr int kRead = 0;

    using Library::Library;

    Function<int, Handle*> create_list{*this, "nixl_capi_create_xfer_dlist"};
    Function<Handle, i64, size_t, i64> add_to_list{*this, "nixl_capi_xfer_dlist_add_desc"};
    Function<Handle> destroy_list{*this, "nixl_capi_destroy_xfer_dlist"};
    Function<Handle, int, Handle, Handle, const char*, Handle*, Handle> create{*this, "nixl_capi_create_xfer_req"};
    Function<Handle, Handle, Handle> post{*this, "nixl_capi_post_xfer_req"};
    Function<Handle, Handle> status{*this, "nixl_capi_get_xfer_status"};
    Function<Handle, Handle> release{*this, "nixl_capi_release_xfer_req"};
    Function<Handle> destroy{*this, "nixl_capi_destroy_xfer_req"};
    Function<Handle, const char*, const void*, size_t, Handle> notify{*this, "nixl_capi_gen_notif"};
    Function<Handle*> create_inbox{*this, "nixl_capi_create_notif_map"};
    Function<Handle> destroy_inbox{*this, "nixl_capi_destroy_notif_map"};
    Function<Handle, Handle, Handle> fill_inbox{*this, "nixl_capi_get_notifs"};
    Function<Handle, size_t*> num_senders{*this, "nixl_capi_notif_map_size"};
    Function<Handle, size_t, const char**> sender_at{*this, "nixl_capi_notif_map_get_agent_at"};
    Function<Handle, const char*, size_t*> num_messages{*this, "nixl_capi_notif_map_get_notifs_size"};
    Function<Handle, const char*, size_t, const void**, size_t*> message_at{*this, "nixl_capi_notif_map_get_notif"};
};

// A handle that is destroyed with its owner.
class Owned {
public:
    explicit Owned(const Library::Function<Handle>& destroy) : destroy_(destroy) {}
    Owned(const Owned&) = delete;
    ~Owned() {
        if (handle) destroy_(handle);
    }

    Handle handle = nullptr;

private:
    const Library::Function<Handle>& destroy_;
};

// One end of a link. `advance` and `take_mail` run on the agent's threads, which are numbered from 0.
class Channel : public Mover {
public:
    enum State { kIdle, kWaiting, kMoved };

    virtual State advance(i64 thread) = 0;
    virtual void take_mail(std::string_view) {}

    // The threads have ended, and the agent is about to be destroyed, which ends its reads.
    virtual void abandon() { close(); }
};

// Python keeps the agent until the core has stopped.
struct AgentSpec {
    std::string library;
    i64 handle = 0;
    std::optional<i64> device;
    i64 num_threads = 1;  // the agent has as many UCX workers, and NIXL gives each thread its own
    KV_FIELDS(library, handle, device, num_threads)
};

class Agent {
public:
    // For `spin_s` after each step, a thread polls without sleeping. Throws Fault.
    Agent(const AgentSpec& spec, double spin_s);
    ~Agent();

    const Api api;
    const Handle handle;

    i64 num_threads() const { return length(threads_); }

    // Each of the first `count` threads advances the channel until it is idle there.
    void wake(const std::shared_ptr<Channel>& channel, i64 count = 1);

    // A direct read is likely to start soon. The first thread wakes the others, which takes a while.
    void warm_up();

    // The channel gets each notification that arrives, for as long as it lives.
    void subscribe(const std::shared_ptr<Channel>& channel);

    // On one of the agent's threads. Throws Fault.
    void collect_mail();

private:
    struct Thread {
        std::mutex mutex;  // guards `woken`, and changes of `is_called`
        std::condition_variable has_work;
        std::atomic<bool> is_called{false};
        std::vector<std::shared_ptr<Channel>> woken;
        std::vector<std::shared_ptr<Channel>> busy;  // only the thread itself uses it, until it has ended
        std::thread thread;
    };

    void work(Thread& self, i64 number);
    static bool advance(Thread& self, i64 number);
    void rest(Thread& self, double waited_s) const;
    static void take_calls(Thread& self);
    static void call(Thread& thread, const std::shared_ptr<Channel>& channel);
    void stop();

    const std::optional<i64> device_;
    const double spin_s_;
    std::mutex mutex_;  // guards `subscribers_`
    std::vector<std::weak_ptr<Channel>> subscribers_;
    std::atomic<bool> stopping_{false}, warming_up_{false};
    std::deque<Thread> threads_;
};

}  // namespace kvferry::nixl
