#include "net/nixl/agent.h"

#include "copy/cuda/driver.h"

namespace kvferry::nixl {
namespace {

constexpr double kLingerS = 1e-3;  // how long a thread without work stays awake: waking it would take as long as a read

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
    stopping_ = true;
    for (Thread& each : threads_) call(each, nullptr);
    for (Thread& each : threads_) {
        if (each.thread.joinable()) each.thread.join();
    }
}

void Agent::wake(const std::shared_ptr<Channel>& channel, i64 count) {
    for (i64 n = 0; n < std::min(count, num_threads()); n++) call(threads_[n], channel);
}

void Agent::warm_up() {
    if (num_threads() == 1) return;
    warming_up_ = true;
    call(threads_[0], nullptr);
}

void Agent::call(Thread& thread, const std::shared_ptr<Channel>& channel) {
    std::unique_lock lock(thread.mutex);
    if (channel && !contains(thread.woken, channel)) thread.woken.push_back(channel);
    thread.is_called = true;
    lock.unlock();
    thread.has_work.notify_one();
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
    double moved_at = 0;
    while (true) {
        if (advance(self, number)) {
            moved_at = monotonic();
        } else {
            rest(self, monotonic() - moved_at);
        }
        if (!self.is_called) continue;
        take_calls(self);
        if (stopping_) return;
        if (warming_up_.exchange(false)) {
            for (Thread& each : threads_) call(each, nullptr);
        }
        moved_at = monotonic();
    }
}

// True if any channel moved.
bool Agent::advance(Thread& self, i64 number) {
    bool moved = false;
    erase_where(self.busy, [&](const auto& channel) {
        const Channel::State state = channel->advance(number);
        moved |= state == Channel::kMoved;
        return state == Channel::kIdle;
    });
    return moved;
}

// Sleeps unless it should spin: for a moment if reads are under way, and else until it is called.
void Agent::rest(Thread& self, double waited_s) const {
    if (waited_s < (self.busy.empty() ? std::min(spin_s_, kLingerS) : spin_s_)) return;
    std::unique_lock lock(self.mutex);
    const auto is_called = [&] { return self.is_called.load(); };
    if (self.busy.empty()) return self.has_work.wait(lock, is_called);
    self.has_work.wait_for(lock, std::chrono::duration<double>(nap_after(waited_s)), is_called);
}

void Agent::take_calls(Thread& self) {
    std::lock_guard lock(self.mutex);
    self.is_called = false;
    for (auto& channel : self.woken) {
        if (!contains(self.busy, channel)) self.busy.push_back(std::move(channel));
    }
    self.woken.clear();
}

}  // namespace kvferry::nixl
