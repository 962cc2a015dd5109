// A whole Core with a pool, and a thread that stands in for Python: it joins nodes by socket pairs when asked.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "cache.h"
#include "core.h"
#include "random.h"
#include "require.h"

namespace kvferry::testing {

struct LinkKind {
    const char* name;
    bool pushed;  // over a Stream
    bool send_ring, receive_ring;
    bool checksums;
    i64 num_sockets = 1;
};

struct NodeSettings {
    LinkKind link;
    i64 cell_bytes;
    i64 chunk_bytes;
    i64 num_slots;
    double timeout_s;
    double spin_s;
};

// Whether this thread runs the test's own code, and not the core's.
inline thread_local bool in_test_code = false;

class Node {
public:
    Node(std::deque<Node>& all, const NodeSettings& settings)
        : number(length(all)),
          all_(all),
          settings_(settings),
          cache_(make_cache()),
          core_(core_settings()),
          thread_([this] { answer_events(); }) {}

    // All nodes must have done each of these before any does the next, or is destroyed.
    void stop_answering() {
        stopping_ = true;
        thread_.join();
    }
    void stop_core() { core_.stop(); }

    // The next request makes a new connection.
    void hang_up_on(i64 sender) {
        const std::lock_guard lock(mutex_);
        if (const ConnectionId* connection = lookup(routes_, sender)) {
            core_.hang_up(*connection, {fault("PeerLostError", "hung up"), false});
        }
        routes_.erase(sender);
    }

    Core& core() { return core_; }
    const Cache& cache() const { return cache_; }
    RequestName name_of(const std::string& id) const { return {id, text(number), "entry"}; }

    const i64 number;

private:
    static constexpr i64 kRingSlots = 6;

    i64 allocate(i64 nbytes) {
        const std::lock_guard lock(mutex_);
        return reinterpret_cast<i64>(memory_.emplace_back(ceil_div(nbytes, 8)).data());
    }

    Cache make_cache() {
        Cache made{0, settings_.num_slots, 1, settings_.cell_bytes};
        made.address = allocate(made.region().nbytes);
        Random random(number);
        for (std::uint64_t& word : memory_.back()) word = random.next();
        return made;
    }

    CoreSettings core_settings() const {
        return {{cache_.layout(), 0, settings_.timeout_s, 1000, true, true}, {}, 60, settings_.spin_s, 2, std::nullopt};
    }

    void answer_events() {
        in_test_code = true;
        pollfd readable{static_cast<int>(core_.event_fd()), POLLIN, 0};
        while (!stopping_) {
            ::poll(&readable, 1, 10);
            for (const Event& event : core_.take_events()) answer(event);
        }
    }

    void answer(const Event& event) {
        if (const auto* need = std::get_if<event::NeedRoutes>(&event)) {
            route(all_[std::stoi(need->instance)]);
        } else if (const auto* aborts = std::get_if<event::NeedAborts>(&event)) {
            const std::optional<ConnectionId> connection = route(all_[std::stoi(aborts->instance)]);
            if (connection) run(&Endpoint::send_abort, *connection, Abort{aborts->id, aborts->fault});
        } else if (const auto* closed = std::get_if<event::Closed>(&event)) {
            const std::lock_guard lock(mutex_);
            for (auto kept = routes_.begin(); kept != routes_.end();) {
                kept = kept->second == closed->connection ? routes_.erase(kept) : std::next(kept);
            }
        } else if (const auto* released = std::get_if<event::Released>(&event)) {
            const std::lock_guard lock(mutex_);
            if (const i64* stream = lookup(streams_, released->connection)) run(&Endpoint::close_mover, *stream);
        }
    }

    template <typename Method, typename... Arguments>
    std::invoke_result_t<Method, Endpoint, Arguments...> run(Method method, Arguments... arguments) {
        return core_.with_endpoint([&](Endpoint& endpoint) { return (endpoint.*method)(arguments...); });
    }

    std::optional<ConnectionId> route(Node& sender) {
        {
            const std::lock_guard lock(mutex_);
            if (const ConnectionId* connection = lookup(routes_, sender.number)) return *connection;
        }
        const std::string instance = text(sender.number);
        try {
            const ConnectionId connection = dial(sender);
            RouteSpec spec{0, 1, {}, {}, "test", true, {}};
            spec.members.emplace_back(connection, target_between(sender.cache_, cache_, 0, settings_.link.checksums));
            const std::lock_guard lock(mutex_);
            if (!run(&Endpoint::add_route, instance, spec, true)) throw link_closed();
            return routes_[sender.number] = connection;
        } catch (const Fault& why) {  // one of the two is closed
            run(&Endpoint::add_route, instance, RouteSpec{0, 1, {}, why, "", false, {}}, false);
            return std::nullopt;
        }
    }

    ConnectionId dial(Node& sender) {
        const LinkKind& link = settings_.link;
        const auto [near, far] = socket_pair();
        Words near_data, far_data;
        for (i64 n = 0; n < link.num_sockets; n++) {
            const auto [near_end, far_end] = socket_pair();
            near_data.push_back(near_end);
            far_data.push_back(far_end);
        }
        const Region theirs = sender.ring_memory(link.send_ring);
        const ConnectionId accepted = sender.core_.adopt(far, "a receiver");
        sender.core_.add_receiver(accepted, {"a receiver", text(number), 0, 1, {}, "receiver"});
        sender.run(&Endpoint::set_outlet, accepted, sender.chunk_spec(accepted, theirs, far_data, true));

        const ConnectionId connection = core_.adopt(near, "a sender");
        core_.add_sender(connection, {"a sender", 0, settings_.timeout_s, "sender"});
        const ChunkSpec chunks = chunk_spec(connection, ring_memory(link.receive_ring), near_data, false);
        LinkSpec spec{"test", link.name, link.pushed || link.send_ring, chunks, std::nullopt};
        if (!link.pushed) {
            spec.chunks.mover = Endpoint::kCopier;
            spec.windows = {{theirs, theirs.address}};
        }
        run(&Endpoint::open_link, connection, spec);
        return connection;
    }

    // Each link has its own, since a slot that is taken from one peer and given to another is read racily by design.
    Region ring_memory(bool wanted) {
        const i64 nbytes = kRingSlots * settings_.chunk_bytes;
        return wanted ? Region{allocate(nbytes), nbytes} : Region{};
    }

    ChunkSpec chunk_spec(ConnectionId connection, Region ring, const Words& sockets, bool sending) {
        ChunkSpec spec{std::nullopt, std::nullopt, 8, settings_.chunk_bytes};
        if (ring.nbytes) spec.ring = run(&Endpoint::add_ring, ring.address, kRingSlots, settings_.chunk_bytes);
        if (!settings_.link.pushed) return spec;
        spec.mover = core_.add_stream(sending);
        for (i64 socket : sockets) core_.attach_stream(*spec.mover, socket);
        const std::lock_guard lock(mutex_);
        streams_[connection] = *spec.mover;
        return spec;
    }

    std::pair<int, int> socket_pair() {
        int ends[2];
        require(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "cannot make a socket pair: ", error_text(errno));
        for (int end : ends) sockets_.emplace_back(end);
        return {ends[0], ends[1]};
    }

    std::deque<Node>& all_;
    const NodeSettings settings_;
    std::deque<Descriptor> sockets_;  // only its own thread adds to them

    std::mutex mutex_;  // guards the next three
    std::deque<std::vector<std::uint64_t>> memory_;
    std::map<i64, ConnectionId> routes_;  // by the sender's number
    std::map<ConnectionId, i64> streams_;

    const Cache cache_;
    Core core_;
    std::atomic<bool> stopping_{false};
    std::thread thread_;
};

struct Nodes : std::deque<Node> {
    Nodes(i64 count, const NodeSettings& settings) {
        for (i64 n = 0; n < count; n++) emplace_back(*this, settings);
    }

    ~Nodes() {
        for (Node& node : *this) node.stop_answering();
        for (Node& node : *this) node.stop_core();
    }
};

}  // namespace kvferry::testing
