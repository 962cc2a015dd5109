#include "core.h"

#include <sys/prctl.h>

#include "copy/thread_pool.h"

namespace kvferry {
namespace {

constexpr double kTickS = 0.05;
constexpr double kExpectS = 500e-6;  // longer than a caller's checks take
constexpr size_t kReserveBytes = MiB;
constexpr int kLockSpins = 2000;
constexpr i64 kMaxGatheredEvents = 64;

MoverPtr make_copier(Completions& completions, const CoreSettings& settings) {
    if (settings.kernel) return std::make_shared<cuda::Copier>(completions, *settings.kernel);
    return std::make_shared<ThreadPool>(completions, settings.copy_threads);
}

Region sum_buffer(const MoverPtr& copier, std::unique_ptr<char[]>& on_host) {
    constexpr i64 kBytes = cuda::Copier::kPinnedBytes;
    if (const auto* gpu = dynamic_cast<const cuda::Copier*>(copier.get())) return {gpu->pinned_buffer(), kBytes};
    on_host.reset(new char[kBytes]);  // its pages are touched only if checksums are used
    return {reinterpret_cast<i64>(on_host.get()), kBytes};
}

Fault fault_of(const std::exception_ptr& raised) {
    try {
        std::rethrow_exception(raised);
    } catch (const Fault& why) {
        return why;
    } catch (const std::bad_alloc&) {
        return out_of_memory();
    } catch (const std::exception& error) {
        return fault("KVFerryError", "an internal error: ", error.what());
    }
}

bool names(const Fault& why, const Connection& connection) { return why.text.find(connection.name) != why.text.npos; }

}  // namespace

Core::Command::Command(Core& core, bool quick) : core_(core), quick_(quick) {
    core.num_callers_++;
    int tries = 0;
    while (tries < kLockSpins && !core.mutex_.try_lock()) tries++;  // going to sleep would take longer
    if (tries == kLockSpins) core.mutex_.lock();
    core.num_callers_--;
}

Core::Command::~Command() {
    bool wake = !quick_ || core_.spin_s_ > 0 || core_.polling_;
    try {
        if (!quick_ || !core_.ending_.empty() || core_.transfers_.has_unpublished()) core_.settle();
    } catch (...) {
        core_.interruption_ = std::current_exception();
    }
    wake |= !core_.unflushed_.empty() || core_.endpoint_.sender().has_advanced() || core_.interruption_;
    core_.mutex_.unlock();
    if (wake) core_.poller_.wake();
}

Core::Core(CoreSettings settings)
    : heartbeat_s_(settings.heartbeat_s),
      spin_s_(settings.spin_s),
      has_events_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      completions_([this] { poller_.wake(); }),
      copier_(make_copier(completions_, settings)),
      transfers_(*this, std::move(settings.metrics), settings.endpoint.max_transfers),
      plugin_jobs_(*this, completions_),
      endpoint_(*this, std::move(settings.endpoint), copier_, sum_buffer(copier_, host_sum_buffer_)),
      ticked_at_(monotonic()) {
    reserve_.reserve(kReserveBytes);
    thread_ = start_thread("kvferry-core", [this] { run(); });
}

ConnectionId Core::adopt(i64 fd, std::string name) {
    const Command command(*this);
    check_open();
    const ConnectionId id = next_connection_++;
    for (Words* list : {&unflushed_, &ending_}) list->reserve(2 * connections_.size() + 2);
    connections_.try_emplace(id, static_cast<int>(fd), std::move(name), heartbeat_s_, now());
    try {
        poller_.watch(EPOLL_CTL_ADD, static_cast<int>(fd), id, false);
    } catch (...) {
        connections_.erase(id);
        throw;
    }
    send(id, Beat{heartbeat_s_});
    return id;
}

void Core::tell(ConnectionId connection, Blob body) {
    const Command command(*this);
    if (length(body.data) + 8 <= kMaxControlFrame) return send(connection, Control{std::move(body)});
    disconnect(connection, fault("ProtocolError", "a message of ", body.data.size(), " bytes is over the limit of ",
                                 kMaxControlFrame));
}

void Core::hang_up(ConnectionId connection, Bye bye) {
    const Command command(*this);
    mark_ending(connection, std::move(bye));
}

void Core::add_receiver(ConnectionId connection, ReceiverInfo info) {
    const Command command(*this);
    if (connections_.count(connection)) endpoint_.add_receiver(connection, std::move(info));
}

void Core::add_sender(ConnectionId connection, SenderInfo info) {
    const Command command(*this);
    if (connections_.count(connection)) endpoint_.add_sender(connection, std::move(info));
}

void Core::rename(ConnectionId connection, std::string name) {
    const Command command(*this, true);
    if (Connection* found = lookup(connections_, connection)) found->name = std::move(name);
}

std::vector<Event> Core::take_events() {
    const Command command(*this, true);
    eventfd_t ignored;
    if (std::exchange(announced_, false) && !stopped_) eventfd_read(has_events_.get(), &ignored);
    return std::exchange(events_, {});
}

void Core::expect_receive() {
    if (spin_s_ <= 0 || !poller_.is_asleep()) return;
    receive_expected_ = true;
    poller_.wake();
}

void Core::close(Fault why) {
    const Command command(*this);
    if (closed_) return;
    endpoint_.sender().cancel_all();
    endpoint_.receiver().cancel_all();
    for (const auto& [id, connection] : connections_) mark_ending(id, {why, false});
    settle();
    emit(event::Closing{});
    closed_ = true;
}

void Core::stop() {
    {
        const Command command(*this);
        if (std::exchange(stopped_, true)) return;
        closed_ = true;
    }
    thread_.join();
    std::unique_lock lock(mutex_);
    endpoint_.close_movers();
    plugin_jobs_.end_all();
    fences_.clear();
    copies_.clear();
    auto agents = std::exchange(nixl_agents_, {});
    lock.unlock();
    agents.clear();  // a thread may be inside NIXL
    lock.lock();
    while (const JobPtr job = completions_.take()) job->done = nullptr;
    events_.clear();
    poller_.close();
    has_events_.close();
}

void Core::send(ConnectionId id, const Message& message) {
    Connection* connection = lookup(connections_, id);
    if (!connection) return;
    const bool is_listed = connection->has_backlog();
    try {
        connection->queue(message);
    } catch (const std::bad_alloc&) {
        reserve_ = std::vector<char>();
        return mark_ending(id, {out_of_memory(), false});
    }
    const bool is_abort = std::holds_alternative<Abort>(message);  // it may follow its request's end
    if (is_abort || (has_requests() && !std::holds_alternative<Beat>(message))) connection->must_deliver();
    if (!is_listed && connection->has_backlog()) unflushed_.push_back(id);
}

void Core::disconnect(ConnectionId id, const Fault& why) {
    const Connection* connection = lookup(connections_, id);
    if (!connection) return;
    if (why.kind != "PeerLostError" || names(why, *connection)) return mark_ending(id, {why, false});
    mark_ending(id, {fault("PeerLostError", "lost the connection to ", connection->name, ": ", why.text), false});
}

void Core::emit(Event event) {
    if (stopped_) return;
    const auto* ended = std::get_if<event::TransferEnded>(&event);
    const bool can_wait = ended && ended->can_wait() && !endpoint_.receiver().is_draining();
    events_.push_back(std::move(event));
    num_aborts_needed_ += std::holds_alternative<event::NeedAborts>(events_.back());
    if (!can_wait || length(events_) >= kMaxGatheredEvents) announce_events();
}

void Core::announce_events() {
    if (!events_.empty() && !std::exchange(announced_, true)) eventfd_write(has_events_.get(), 1);
}

// The progress thread. It spins only while transfers are in flight, and for `spin_s_` after something has happened.
void Core::run() {
    prctl(PR_SET_TIMERSLACK, 1000);  // nanoseconds; the default would multiply a short nap
    epoll_event ready[Poller::kMaxReady];
    double active_at = 0;
    double expected_until = 0;
    double wait_s = 0;
    bool spin = false;
    while (true) {
        const auto [num_ready, happened] = poller_.wait(ready, wait_s, spin);
        if (receive_expected_.exchange(false)) {
            expected_until = now() + kExpectS;
            warm_up();
        }
        for (int n = 0; n < kLockSpins && num_callers_; n++) sched_yield();
        std::lock_guard lock(mutex_);
        if (stopped_) return;
        try {
            step(ready, num_ready);
        } catch (...) {
            interruption_ = std::current_exception();
        }
        if (interruption_) recover();
        const double time = now();
        if (happened) active_at = time;
        const double quiet_s = time - active_at;
        const double spin_left_s = transfers_.in_flight() ? spin_s_ - quiet_s : expected_until - time;
        spin = spin_left_s > 0;
        wait_s = ticked_at_ + kTickS - time;
        if (spin) wait_s = std::min(wait_s, spin_left_s);
        if (polling_) wait_s = spin ? 0 : std::min(wait_s, nap_after(quiet_s));
    }
}

void Core::warm_up() {
    std::unique_lock lock(mutex_);
    for (auto& [handle, agent] : nixl_agents_) agent.warm_up();
    lock.unlock();
    copier_->warm_up();
}

void Core::step(const epoll_event* ready, int num_ready) {
    for (int n = 0; n < num_ready; n++) {
        const auto id = static_cast<ConnectionId>(ready[n].data.u64);
        if (ready[n].events & EPOLLOUT) flush(id);
        if (ready[n].events != EPOLLOUT) read_from(id);
    }
    const double time = now();
    if (time - ticked_at_ >= kTickS) tick(time);
    const bool fences_left = fences_.poll();
    copier_->poll();
    run_completions();
    settle();
    polling_ = fences_left || copier_->needs_polling();
}

// The callback is destroyed here, under the lock, even if a mover's thread still refers to its job.
void Core::run_completions() {
    while (const JobPtr job = completions_.take()) std::exchange(job->done, nullptr)(job->fault);
}

void Core::read_from(ConnectionId id) {
    Connection* connection = lookup(connections_, id);
    if (!connection) return;
    try {
        connection->receive(now());
        while (!connection->ending) {
            std::optional<Message> message = connection->next_message();
            if (!message) break;
            handle(id, *connection, *message);
        }
    } catch (...) {
        reserve_ = std::vector<char>();
        disconnect(id, fault_of(std::current_exception()));
    }
}

void Core::handle(ConnectionId id, Connection& connection, Message& message) {
    if (auto* beat = std::get_if<Beat>(&message)) {
        connection.pace(*beat);
    } else if (auto* control = std::get_if<Control>(&message)) {
        emit(event::Control{id, std::move(control->body)});
    } else if (auto* bye = std::get_if<Bye>(&message)) {
        const bool about_us = bye->fault.kind == "PeerLostError" && !names(bye->fault, connection);
        if (about_us) bye->fault.text = text(connection.name, " has hung up, saying: ", bye->fault.text);
        mark_ending(id, std::move(*bye));
    } else {
        endpoint_.handle(id, message);
    }
}

void Core::tick(double time) {
    const bool overslept = time - std::exchange(ticked_at_, time) > std::max(heartbeat_s_ / 2, 3 * kTickS);
    for (auto& [id, connection] : connections_) {
        if (overslept || connection.is_due_to_beat(time)) send(id, Beat{heartbeat_s_});
        if (overslept) connection.forgive_silence(time);
        if (const MaybeFault why = connection.verdict(time, kTickS)) disconnect(id, *why);
    }
    endpoint_.tick();
    announce_events();
    try {
        reserve_.reserve(kReserveBytes);
    } catch (const std::bad_alloc&) {
        return;  // memory is still short
    }
}

// A caller learns of a transfer's end only after its last messages are written, so it may exit at once.
void Core::settle() {
    do {
        for (; !ending_.empty(); ending_.erase(ending_.begin())) finish(ending_.front());
        endpoint_.settle();
        copier_->flush();
        for (; !unflushed_.empty(); unflushed_.pop_back()) flush(unflushed_.back());
    } while (!ending_.empty());
    transfers_.publish();
}

void Core::flush(ConnectionId id) {
    Connection* connection = lookup(connections_, id);
    if (!connection) return;
    connection->flush(now());
    if (connection->watches_writable == connection->has_backlog()) return;
    connection->watches_writable = connection->has_backlog();
    poller_.watch(EPOLL_CTL_MOD, connection->fd(), id, connection->watches_writable);
}

void Core::mark_ending(ConnectionId id, Bye bye) {
    Connection* connection = lookup(connections_, id);
    if (!connection || connection->ending) return;
    ending_.push_back(id);
    connection->ending = std::move(bye);
}

// If it runs out of memory, it can be called again.
void Core::finish(ConnectionId id) {
    Connection& connection = connections_.at(id);
    const Bye& bye = *connection.ending;
    poller_.watch(EPOLL_CTL_DEL, connection.fd(), id, false);
    connection.hang_up(bye, now());
    endpoint_.lose(id, bye.fault, bye.idle);
    emit(event::Closed{id, bye.fault});
    connections_.erase(id);
}

// A step was cut short, most likely for lack of memory, so any link may have missed a step. All are made anew.
void Core::recover() noexcept {
    reserve_ = std::vector<char>();
    try {
        for (const auto& [id, connection] : connections_) mark_ending(id, {fault_of(interruption_), false});
        settle();
        interruption_ = nullptr;
    } catch (...) {
        return;  // the next step tries again
    }
}

void Core::check_open() const {
    if (closed_) throw fault("UsageError", "this Transceiver is closed");
}

}  // namespace kvferry
