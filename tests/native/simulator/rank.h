// A real Endpoint, with a model of what the Core puts round it: a clock, connections and transfers.
#pragma once

#include "protocol/codec.h"
#include "protocol/endpoint.h"
#include "simulator/movers.h"
#include "simulator/request.h"

namespace kvferry::testing {

constexpr i64 kMaxBlocks = kMaxTokens / kRows;

inline bool lies_in(const Region& region, i64 address, i64 nbytes) {
    return address >= region.address && address + nbytes <= region.address + region.nbytes;
}

class Rank;

// One end of a connection.
struct End : Gate {
    Rank* owner = nullptr;
    End* far = nullptr;
    ConnectionId id = 0;
    std::deque<std::string> inbox;  // frames on their way here; an empty one is the news that the connection is cut
    std::shared_ptr<DataPath> path;
    MoverPtr mover;
    std::optional<i64> mover_number;
    MaybeFault ending;
    bool severed = false;
    bool lost = false;
    bool released = false;
};

class Rank : public Host, public Environment {
public:
    // One `send` or `receive`.
    struct Call {
        Request* request = nullptr;
        TransferPtr transfer;
        Words table;
        double touched_at = 0;  // when anything last happened that may count as progress
    };

    Rank(World& in, std::string own_name, i64 own_rank, i64 num_columns, i64 ring_slots)
        : Host(in),
          name(std::move(own_name)),
          rank(own_rank),
          cache(make_cache(in, num_columns)),
          ring{in.allocate(ring_slots * in.deployment.chunk_bytes), ring_slots * in.deployment.chunk_bytes},
          sum_buffer_{in.allocate(kSumBytes), kSumBytes},
          copier_(std::make_shared<Copier>(*this)),
          endpoint_(*this, settings(), copier_, sum_buffer_),
          slots_(in.random.shuffled(cache.num_slots)),
          now_(86400.0 * in.random.below(3)) {  // no two clocks need agree
        endpoint_.add_ring(ring.address, ring_slots, in.deployment.chunk_bytes);
    }

    ~Rank() override {
        for (const JobPtr& job : jobs) job->done = nullptr;
    }

    // Or declines, before `receive`.
    virtual void cancel(Request& request) = 0;

    void tick(double seconds) {
        now_ += seconds;
        if (dead || stalled) return;
        if (std::exchange(moved, false)) touch_receives();
        endpoint_.tick();
        settle();
        for (const auto& [id, call] : calls) {
            const bool is_over = call.transfer->ended || call.transfer->fault;
            require(is_over || now_ - call.touched_at < kTimeoutS, "promise 4: ", id, " outlived its timeout");
        }
    }

    void settle() override {
        do {
            while (!ending_.empty()) hang_up(*ending_.front());
            endpoint_.settle();
        } while (!ending_.empty());
    }

    // What Core::read_from does with a whole frame.
    void handle(End& end, std::string_view frame) {
        try {
            std::optional<Message> message = decode(frame);
            if (!message || std::holds_alternative<Beat>(*message)) return;
            if (const Bye* bye = std::get_if<Bye>(&*message)) return disconnect(end.id, bye->fault);
            note_incoming(*message);
            endpoint_.handle(end.id, *message);
        } catch (const Fault& why) {
            disconnect(end.id, why);
        }
    }

    // Each end gets some of what was on its way, and finds out in its own time.
    void sever(End& end) {
        if (end.severed) return;
        for (End* each : {&end, end.far}) each->inbox.resize(world.random.below(length(each->inbox) + 1));
        close(end);
    }

    bool is_waiting() const {
        return !dead &&
               std::any_of(calls.begin(), calls.end(), [](auto& call) { return !call.second.transfer->ended; });
    }

    void check_nothing_is_left() {
        const Description left = endpoint_.describe();
        require(left.sends.empty() && left.receives.empty(), "a state machine of ", name, " still holds a request");
        require(!endpoint_.ring(0).slots_in_use(), name, " has leaked a slot of its ring");
        for (const JobPtr& job : jobs) require(!job->done, "a job of ", name, " never ends");
        for (const End& end : ends) require(end.lost == end.released, "a link of ", name, " is never released");
        const std::string_view pool(bytes_at(cache.address), cache.region().nbytes);
        require(pool.find_first_not_of(kPoison) == pool.npos, "promise 2: the free blocks of ", name, " were written");
    }

    double now() const override { return now_; }

    void send(ConnectionId connection, const Message& message) override {
        End& end = ends.at(connection);
        note_outgoing(end, message);
        if (end.severed) return;
        if (tape) return encode(message, *tape);
        std::string frame;
        encode(message, frame);
        post(*end.far, std::move(frame));
    }

    void disconnect(ConnectionId connection, const Fault& why) override {
        End& end = ends.at(connection);
        if (end.ending) return;
        end.ending = why;
        ending_.push_back(&end);
    }

    void emit(Event event) override {
        if (const auto* released = std::get_if<event::Released>(&event)) ends.at(released->connection).released = true;
    }

    // The caller takes its blocks back at once.
    void end(const TransferPtr& transfer) override {
        require(!std::exchange(transfer->ended, true), "promise 4: ", transfer->id, " ended twice");
        Call& call = calls.at(transfer->id);
        world.counts[text("outcome: ", transfer->fault ? transfer->fault->kind : "DONE")]++;
        ended.push_back(call.request->number);
        if (!transfer->fault && !world.deployment.peers_lie) check_done(call);
        take_back(call);
    }

    const std::string name;
    const i64 rank;
    const Cache cache;
    const Region ring;
    std::deque<End> ends;  // by id
    std::map<std::string, Call> calls;
    Words ended;                  // the numbers of its requests, in the order in which they did
    std::string* tape = nullptr;  // takes its frames in place of the peer

protected:
    virtual void note_incoming(const Message& message) = 0;
    virtual void note_outgoing(const End& end, const Message& message) = 0;
    virtual void check_done(const Call& call) = 0;

    virtual void take_back(const Call& call) {
        for (i64 layer = 0; layer < kLayers; layer++) {
            for (i64 token = 0; token < kMaxTokens; token++) {
                std::memset(bytes_at(cache.cell(call.table, layer, token)), kPoison, cache.row_bytes());
            }
        }
    }

    Call& begin(Request& request, bool sending) {
        const auto first = slots_.begin() + request.number * kMaxBlocks;
        Call& call = calls[request.id] = {&request, std::make_shared<Transfer>(), {first, first + kMaxBlocks}, now_};
        call.transfer->id = request.id;
        call.transfer->sending = sending;
        return call;
    }

    void later(std::function<void()> action) { world.later({this, std::move(action)}); }

    void touch(const std::string& id) {
        if (Call* call = lookup(calls, id)) call->touched_at = now_;
    }

    void touch_receives() {
        for (auto& [id, call] : calls) {
            if (!call.transfer->sending) call.touched_at = now_;
        }
    }

    End& add_end(std::shared_ptr<DataPath> path) {
        End& end = ends.emplace_back();
        end.owner = this;
        end.id = length(ends) - 1;
        end.path = std::move(path);
        return end;
    }

    ChunkSpec chunk_spec(End& end, bool has_ring) {
        if (end.mover) end.mover_number = endpoint_.add_mover(end.mover);
        const std::optional<i64> ring_number = has_ring ? std::optional<i64>(0) : std::nullopt;
        return {end.mover_number, ring_number, world.deployment.max_chunks, world.deployment.chunk_bytes};
    }

    bool is_scratch(i64 address, i64 nbytes) const {
        return lies_in(ring, address, nbytes) || lies_in(sum_buffer_, address, nbytes);
    }

    const Region sum_buffer_;
    const std::shared_ptr<Copier> copier_;
    Endpoint endpoint_;

private:
    static constexpr i64 kSumBytes = 24;

    static Cache make_cache(World& world, i64 num_columns) {
        Cache made{0, world.deployment.num_requests * kMaxBlocks + 1, num_columns, kCellBytes};
        made.address = world.allocate(made.region().nbytes);
        return made;
    }

    EndpointSettings settings() const {
        const Deployment& deployment = world.deployment;
        return {cache.layout(), rank, kTimeoutS, deployment.max_transfers, rank == 0, deployment.num_groups == 1};
    }

    void post(End& to, std::string frame) {
        to.inbox.push_back(std::move(frame));
        expect_delivery(to);
    }

    void expect_delivery(End& to) {
        world.later({to.owner, [&to] { to.owner->deliver(to); }, {&to}});
    }

    void deliver(End& end) {
        if (end.inbox.empty() || end.ending) return;
        const std::string frame = std::move(end.inbox.front());
        end.inbox.pop_front();
        if (frame.empty()) return disconnect(end.id, fault("PeerLostError", "the connection was cut"));
        require(whole_frame_size(frame) == length(frame), "a frame does not have the size that it states");
        const double noise = world.deployment.noise;
        if (noise && world.random.chance(noise)) {
            world.counts["fault: drop"]++;
            return;
        }
        if (noise && world.random.chance(noise)) {
            world.counts["fault: duplicate"]++;
            end.inbox.insert(end.inbox.begin() + world.random.below(length(end.inbox) + 1), frame);
            expect_delivery(end);
        }
        handle(end, frame);
    }

    void close(End& end) {
        for (End* each : {&end, end.far}) {
            each->severed = true;
            post(*each, "");
        }
        end.path->shut();
    }

    void hang_up(End& end) {
        ending_.pop_front();
        send(end.id, Bye{*end.ending, false});
        if (!end.severed) close(end);
        end.lost = true;
        endpoint_.lose(end.id, *end.ending, false);
        if (end.mover_number) later([this, &end] { endpoint_.close_mover(*end.mover_number); });
    }

    const Words slots_;
    double now_;
    std::deque<End*> ending_;
};

}  // namespace kvferry::testing
