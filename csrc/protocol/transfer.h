// One send or receive, as its caller sees it.
#pragma once

#include <atomic>

#include "protocol/stopwatch.h"

namespace kvferry {

enum Status : int { kPending, kDone, kFailed, kCancelled };

struct Stats {
    std::string backend, transport, planner;
    i64 nbytes = 0;
    i64 fragments = 0;
    std::vector<std::pair<i64, i64>> peers;  // bytes by rank
    double plan_s = 0;
    double copy_s = 0;
    double total_s = 0;
    Phases phases;
    KV_FIELDS(backend, transport, planner, nbytes, fragments, peers, plan_s, copy_s, total_s, phases)
};

// What Python wants said of a transfer.
struct Notes {
    std::optional<std::string> request_id;  // the engine's own, escaped
    bool logged = false;                    // its start and its end, even if that is kDone
    i64 span = 0;                           // Python's number for it, if it is traced
    KV_FIELDS(request_id, logged, span)
};

// The ranks on the other side that have one label.
struct Peer {
    std::string label;
    i64 nbytes = 0;
    double copy_s = 0;
    bool committed = false;  // known only to a sender
};

using BufferName = std::pair<i64, std::string>;  // layer and role

// The core's lock guards it while `status` is kPending. Afterwards nothing changes, and any thread may read it.
struct Transfer {
    i64 number = 0;
    std::string id;
    bool sending = false;
    i64 serial = -1;  // of a receive
    i64 num_tokens = 0;
    double began = 0;
    Notes notes;

    bool cancelled = false;  // by its own caller
    bool ended = false;      // `status` follows, once the last messages have left
    bool awaited = false;
    bool kept = false;  // a send with `keep_s`

    MaybeFault fault;
    Stats stats;
    Stopwatch stopwatch;
    bool slow = false;
    std::vector<Peer> peers;
    std::vector<std::pair<i64, Blob>> aux;  // by sending rank
    i64 aux_bytes = 0;
    std::vector<BufferName> skipped;

    bool seen = false;  // its caller knows that it has ended; the GIL guards this

    std::atomic<int> status{kPending};
    std::atomic<bool> has_sleepers{false};
    std::atomic<bool> lingers{false};  // it waits only for reads that cannot be stopped

    Status final_status() const { return !fault ? kDone : cancelled ? kCancelled : kFailed; }

    // For the end of a line of the log.
    std::string origin() const { return notes.request_id ? text(" (request_id '", *notes.request_id, "')") : ""; }
};
using TransferPtr = std::shared_ptr<Transfer>;

// Adds it if it is new.
inline Peer& peer_in(std::vector<Peer>& peers, std::string_view label) {
    for (Peer& peer : peers) {
        if (peer.label == label) return peer;
    }
    return peers.emplace_back(Peer{std::string(label)});
}

// Stands for work that a caller had queued on a stream. 0 is none.
using FenceId = i64;

}  // namespace kvferry
