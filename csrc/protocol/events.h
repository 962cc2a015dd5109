// What the core tells Python. None of these is needed by a transfer on a warm link with a built-in backend and planner.
// kvferry/native/events.py has the same structs in the same order.
#pragma once

#include <variant>

#include "planning/lane.h"
#include "protocol/transfer.h"

namespace kvferry {
namespace event {

struct Log {
    static constexpr i64 kDebug = 10, kInfo = 20, kWarning = 30;
    i64 level;
    std::string text;
    KV_FIELDS(level, text)
};

struct Control {
    ConnectionId connection;
    Blob body;
    KV_FIELDS(connection, body)
};

// The core has let go of the socket.
struct Closed {
    ConnectionId connection;
    Fault fault;
    KV_FIELDS(connection, fault)
};

// After Closed: no job of the connection's link touches any memory any more.
struct Released {
    ConnectionId connection;
    KV_FIELDS(connection)
};

// A request lacks routes to these DP groups of an instance; to all of them if the list is empty.
struct NeedRoutes {
    std::string instance, entry;
    i64 serial;
    Words groups;
    KV_FIELDS(instance, entry, serial, groups)
};

// A request failed before its DP group was known, and some of the instance's ranks have yet to hear of it.
struct NeedAborts {
    std::string instance, entry, id;
    Fault fault;
    std::vector<std::string> told;
    KV_FIELDS(instance, entry, id, fault, told)
};

struct NeedPlan {
    std::string instance;
    i64 serial;
    ConnectionId connection;
    TokenRange range;
    i64 dst_start;
    Selection selection;
    Tables src_tables, dst_tables;
    KV_FIELDS(instance, serial, connection, range, dst_start, selection, src_tables, dst_tables)
};

struct WatchFence {
    FenceId fence;
    KV_FIELDS(fence)
};

// For a Python backend's inlet or outlet. A job of 0 bytes only asks to be ended once those before it have started.
struct StartJob {
    i64 mover, job, tag;
    std::vector<Part> parts;
    i64 begin, end, src, dst;
    KV_FIELDS(mover, job, tag, parts, begin, end, src, dst)
};

struct CancelJob {
    i64 job;
    KV_FIELDS(job)
};

struct Discard {
    i64 mover, nbytes;
    KV_FIELDS(mover, nbytes)
};

// Of a copy that Python started.
struct CopyEnded {
    i64 copy;
    MaybeFault fault;
    KV_FIELDS(copy, fault)
};

// For the log, the timing file and tracing.
struct TransferEnded {
    std::string id;
    bool sending;
    i64 status;
    MaybeFault fault;
    Stats stats;
    Notes notes;
    double began;
    i64 num_tokens;
    std::vector<std::string> peers;  // labels
    bool slow;
    KV_FIELDS(id, sending, status, fault, stats, notes, began, num_tokens, peers, slow)

    // Only its span is wanted, which has its own times.
    bool can_wait() const { return !notes.logged && !slow && status != kFailed; }
};

struct WakeAwaiters {
    i64 transfer;
    KV_FIELDS(transfer)
};

// The Transceiver is closed. It follows each connection's Closed.
struct Closing {
    KV_FIELDS()
};

// A tcp link's receiving end is busy, and wants to try this many sockets in all.
struct NeedSockets {
    i64 mover, num_sockets;
    KV_FIELDS(mover, num_sockets)
};

}  // namespace event

using Event =
    std::variant<event::Log, event::Control, event::Closed, event::Released, event::NeedRoutes, event::NeedAborts,
                 event::NeedPlan, event::WatchFence, event::StartJob, event::CancelJob, event::Discard,
                 event::CopyEnded, event::TransferEnded, event::WakeAwaiters, event::Closing, event::NeedSockets>;

}  // namespace kvferry
