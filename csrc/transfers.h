// Where transfers begin and end: their count, their metrics, and the list that `poll` drains.
#pragma once

#include <map>
#include <mutex>

#include "peer_metrics.h"
#include "protocol/environment.h"

namespace kvferry {

// Of one kind of transfer: sends or receives.
struct Metrics {
    i64 in_flight = 0;
    std::map<std::pair<i64, std::string>, i64> outcomes;  // by status and kind of fault
    std::map<std::string, std::pair<i64, i64>> moved;     // bytes and fragments, by backend
    Words buckets;                                        // of DONE transfers, by their time
    double seconds = 0;
    Phases phases;  // of all that have ended
    i64 num_slow = 0;
    KV_FIELDS(in_flight, outcomes, moved, buckets, seconds, phases, num_slow)
};

struct MetricSettings {
    std::vector<double> bucket_bounds_s;
    std::vector<std::string> backends;  // a sender's label is its receiver's word, so any other becomes "other"
    std::vector<std::string> faults;    // and any other of these "KVFerryError"
    double slow_s = std::numeric_limits<double>::infinity();
    i64 max_peers = 0;
    double peer_idle_s = 0;
    KV_FIELDS(bucket_bounds_s, backends, faults, slow_s, max_peers, peer_idle_s)
};

// Used under the core's lock, but for `take_ended`.
class Transfers {
public:
    Transfers(Environment& environment, MetricSettings settings, i64 limit);

    // Throws Fault at the limit. `retract` undoes it, for a transfer that could not be posted after all.
    void begin(Transfer& transfer);
    void retract(const Transfer& transfer);

    // It allocates nothing.
    void end(const TransferPtr& transfer);

    // Shows callers the status of those that have ended.
    void publish();
    bool has_unpublished() const { return !unpublished_.empty(); }

    // Those that were published since the last call. Any thread may call it.
    std::vector<TransferPtr> take_ended();

    i64 in_flight() const { return metrics_[0].in_flight + metrics_[1].in_flight; }
    const Metrics& metrics(bool sending) const { return metrics_[sending]; }
    const PeerMetrics::Table& peers() const { return peers_.table(); }

private:
    void count(const Transfer& transfer);
    void report(const Transfer& transfer);

    Environment& environment_;
    const MetricSettings settings_;
    const i64 limit_;
    i64 next_number_ = 0;
    Metrics metrics_[2];  // of receives, and of sends
    PeerMetrics peers_;
    std::vector<TransferPtr> unpublished_;
    std::mutex ended_mutex_;
    std::vector<TransferPtr> ended_;
};

// Sleeps until the transfer's status is not kPending, `seconds` have passed, or a signal has come. It needs no lock.
void sleep_until_ended(Transfer& transfer, double seconds);

}  // namespace kvferry
