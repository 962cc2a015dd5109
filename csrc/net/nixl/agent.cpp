#include "net/nixl/agent.h"

#include "copy/cuda/driver.h"

namespace kvferry::nixl {

Agent::Agent(const AgentSpec& spec, double spin_s)
    : api(spec.library), handle(reinterpret_cast<Handle>(spec.handle)), device_(spec.device), spin_s_(spin_s) {
    if (device_) const cuda::Scope reachable(*device_);
    thread_ = start_thread("kvferry-nixl", [this] { work(); });
}

Agent::~Agent() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    has_work_.notify_one();
    thread_.join();
}

void Agent::wake(const std::shared_ptr<Channel>& channel) {
    std::lock_guard lock(mutex_);
    if (!contains(woken_, channel)) woken_.push_back(channel);
    has_work_.notify_one();
}

void Agent::subscribe(const std::shared_ptr<Channel>& channel) {
    std::lock_guard lock(mutex_);
    erase_where(subscribers_, [](const auto& subscriber) { return subscriber.expired(); });
    subscribers_.push_back(channel);
}

void Agent::collect_mail() {
    Owned inbox(api.destroy_inbox);
    if (api.create_inbox(&inbox.handle) || api.fill_inbox(handle, inbox.handle, nullptr)) {
        throw fault("BackendError", "NIXL cannot fetch its notifications");
    }
    std::unique_lock lock(mutex_);
    const auto subscribers = subscribers_;
    lock.unlock();
    size_t num_senders = 0;
    api.num_senders(inbox.handle, &num_senders);
    for (size_t n = 0; n < num_senders; n++) {
        const char* sender = nullptr;
        size_t num_messages = 0;
        if (api.sender_at(inbox.handle, n, &sender) || api.num_messages(inbox.handle, sender, &num_messages)) continue;
        for (size_t index = 0; index < num_messages; index++) {
            const void* data = nullptr;
            size_t size = 0;
            if (api.message_at(inbox.handle, sender, index, &data, &size)) continue;
            for (const auto& subscriber : subscribers) {
                if (const auto channel = subscriber.lock()) channel->take_mail({static_cast<const char*>(data), size});
            }
        }
    }
}

void Agent::work() {
    std::optional<cuda::Scope> scope;  // UCX needs the context in order to recognise GPU memory
    if (device_) scope.emplace(*device_);
    std::vector<std::shared_ptr<Channel>> busy;
    double moved_at = 0;
    for (bool stopping = false; !stopping;) {
        bool moved = false;
        erase_where(busy, [&](const auto& channel) {
            const Channel::State state = channel->advance();
            moved |= state == Channel::kMoved;
            return state == Channel::kIdle;
        });
        std::unique_lock lock(mutex_);
        const auto called = [&] { return stopping_ || !woken_.empty(); };
        const double waited_s = monotonic() - moved_at;
        if (busy.empty()) {
            has_work_.wait(lock, called);
        } else if (!moved && waited_s >= spin_s_) {
            has_work_.wait_for(lock, std::chrono::duration<double>(nap_after(waited_s)), called);
        }
        if (moved || !woken_.empty()) moved_at = monotonic();
        for (auto& channel : woken_) {
            if (!contains(busy, channel)) busy.push_back(std::move(channel));
        }
        woken_.clear();
        stopping = stopping_;
    }
    for (const auto& channel : busy) channel->abandon();
}

}  // namespace kvferry::nixl
