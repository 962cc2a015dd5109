#include "net/nixl/agent.h"

#include "copy/cuda/driver.h"

namespace kvferry::nixl {
namespace {

constexpr double kLingerS = 2e-3;  // how long the thread that reads chunks stays awake for the next ones

}  // namespace

Agent::Agent(const AgentSpec& spec, double spin_s)
    : api(spec.library), handle(reinterpret_cast<Handle>(spec.handle)), device_(spec.device), spin_s_(spin_s) {
    if (device_) const cuda::Scope reachable(*device_);
    threads_.resize(spec.num_threads);
    try {
        for (i64 n = 0; n < num_threads(); n++) {
            threads_[n].thread = start_thread("kvferry-nixl", [this, n] { work(threads_[n], n); });
        }
    } catch (...) {
        stop();
        throw;
    }
}

Agent::~Agent() {
    stop();
    for (const Thread& each : threads_) {
        for (const auto& channel : each.busy) channel->abandon();
    }
}

void Agent::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    for (Thread& each : threads_) each.has_work.notify_one();
    for (Thread& each : threads_) {
        if (each.thread.joinable()) each.thread.join();
    }
}

void Agent::wake(const std::shared_ptr<Channel>& channel, i64 count) {
    for (i64 n = 0; n < std::min(count, num_threads()); n++) {
        Thread& thread = threads_[n];
        std::unique_lock lock(mutex_);
        if (!contains(thread.woken, channel)) thread.woken.push_back(channel);
        lock.unlock();
        thread.has_work.notify_one();
    }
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

void Agent::work(Thread& self, i64 number) {
    std::optional<cuda::Scope> scope;  // UCX needs the context in order to recognise GPU memory
    if (device_) scope.emplace(*device_);
    const double linger_s = number == 0 ? std::min(spin_s_, kLingerS) : 0;
    double moved_at = 0;
    for (bool stopping = false; !stopping;) {
        bool moved = false;
        erase_where(self.busy, [&](const auto& channel) {
            const Channel::State state = channel->advance(number);
            moved |= state == Channel::kMoved;
            return state == Channel::kIdle;
        });
        std::unique_lock lock(mutex_);
        const auto called = [&] { return stopping_ || !self.woken.empty(); };
        const double waited_s = monotonic() - moved_at;
        if (self.busy.empty()) {
            if (!moved && waited_s >= linger_s) self.has_work.wait(lock, called);
        } else if (!moved && waited_s >= spin_s_) {
            self.has_work.wait_for(lock, std::chrono::duration<double>(nap_after(waited_s)), called);
        }
        if (moved || !self.woken.empty()) moved_at = monotonic();
        for (auto& channel : self.woken) {
            if (!contains(self.busy, channel)) self.busy.push_back(std::move(channel));
        }
        self.woken.clear();
        stopping = stopping_;
    }
}

}  // namespace kvferry::nixl
