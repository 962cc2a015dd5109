// One rank's end of the protocol: both state machines, its peers, and their links. It does no I/O, and is used under
// the core's lock. A call that names a connection which is lost does nothing, and returns false where it can.
#pragma once

#include "protocol/recv_state.h"
#include "protocol/send_state.h"

namespace kvferry {

struct EndpointSettings {
    Layout layout;
    i64 rank = 0;
    double timeout_s = 0;
    i64 max_transfers = 0;
    bool arbiter = false;     // it is the first rank of its DP group
    bool sole_group = false;  // its instance has no other
    KV_FIELDS(layout, rank, timeout_s, max_transfers, arbiter, sole_group)
};

// One end of a link. Movers and rings are named by the numbers that `add_mover` and `add_ring` gave.
struct ChunkSpec {
    std::optional<i64> mover;
    std::optional<i64> ring;
    i64 max_chunks = 0;
    i64 chunk_bytes = 0;
    KV_FIELDS(mover, ring, max_chunks, chunk_bytes)
};

struct LinkSpec {
    std::string backend, transport;
    bool staged = false;
    ChunkSpec chunks;
    std::optional<std::vector<Window>> windows;
    KV_FIELDS(backend, transport, staged, chunks, windows)
};

struct Description {
    std::vector<std::pair<std::string, std::string>> sends, receives;         // id, and what it waits for
    std::vector<std::pair<std::string, std::optional<std::string>>> senders;  // address and backend
    std::vector<std::string> receivers;
    KV_FIELDS(sends, receives, senders, receivers)
};

class Endpoint {
public:
    static constexpr i64 kCopier = 0;  // the number of the copier among the movers

    // The copier can write `sum_buffer`, which is host memory.
    Endpoint(Environment& environment, EndpointSettings settings, MoverPtr copier, Region sum_buffer);

    const Layout& layout() const { return settings_.layout; }  // it never changes, so it needs no lock
    SendStateMachine& sender() { return sender_; }
    RecvStateMachine& receiver() { return receiver_; }

    i64 add_mover(MoverPtr mover);
    MoverPtr mover(i64 number) const;
    void close_mover(i64 number);
    i64 add_ring(i64 address, i64 num_slots, i64 slot_bytes);
    Ring& ring(i64 number) { return rings_.at(number); }

    // The connection must be open. No request's message may come before this.
    void add_receiver(ConnectionId connection, ReceiverInfo info);
    void add_sender(ConnectionId connection, SenderInfo info);

    // Replaces the connection's packer. Without a spec it has none.
    bool set_outlet(ConnectionId connection, std::optional<ChunkSpec> spec);
    bool open_link(ConnectionId connection, LinkSpec spec);
    bool add_route(std::string instance, RouteSpec spec, bool keep);

    // For a sender that event::NeedAborts has not listed as told.
    void send_abort(ConnectionId connection, Abort message) { environment_.send(connection, message); }

    // Throws Fault if the peer breaks the protocol. The caller then closes the connection.
    void handle(ConnectionId connection, Message& message);
    void lose(ConnectionId connection, const Fault& why, bool idle);

    // From now on, new requests are refused.
    void drain();

    // Call it after anything else, before the lock is let go.
    void settle();
    void tick();

    Description describe() const;

    // Ends every job, for good. Their `done` must not be called afterwards.
    void close_movers();

private:
    void handle_receiver(ReceiverConnection& receiver, Message& message);
    void handle_sender(SenderConnection& sender, Message& message);
    i64 fitted_chunk_bytes(const ChunkSpec& spec);

    Environment& environment_;
    const EndpointSettings settings_;
    Resources resources_;
    std::map<i64, MoverPtr> movers_;
    i64 next_mover_ = kCopier;
    std::deque<Ring> rings_;
    std::map<ConnectionId, ReceiverConnection> receivers_;
    std::map<ConnectionId, SenderPtr> senders_;
    std::map<ConnectionId, std::weak_ptr<void>> closing_links_;
    SendStateMachine sender_;
    RecvStateMachine receiver_;
    double ticked_at_;
};

}  // namespace kvferry
