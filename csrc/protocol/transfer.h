// One send or receive, as its caller sees it.
#pragma once

#include <atomic>

#include "common.h"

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
    KV_FIELDS(backend, transport, planner, nbytes, fragments, peers, plan_s, copy_s, total_s)
};

using BufferName = std::pair<i64, std::string>;  // layer and role

// The core's lock guards it while `status` is kPending. Afterwards nothing changes, and any thread may read it.
struct Transfer {
    i64 number = 0;
    std::string id;
    bool sending = false;
    i64 serial = -1;  // of a receive
    double began = 0;

    bool cancelled = false;  // by its own caller
    bool ended = false;      // `status` follows, once the last messages have left
    bool logged = false;     // Python wants to hear of its end, even if that is kDone
    bool awaited = false;

    MaybeFault fault;
    Stats stats;
    std::vector<std::pair<i64, Blob>> aux;  // by sending rank
    i64 aux_bytes = 0;
    std::vector<BufferName> skipped;

    bool seen = false;  // its caller knows that it has ended; the GIL guards this

    std::atomic<int> status{kPending};
    std::atomic<bool> has_sleepers{false};
    std::atomic<bool> lingers{false};  // it waits only for reads that cannot be stopped

    Status final_status() const { return !fault ? kDone : cancelled ? kCancelled : kFailed; }
};
using TransferPtr = std::shared_ptr<Transfer>;

// Stands for work that a caller had queued on a stream. 0 is none.
using FenceId = i64;

}  // namespace kvferry
