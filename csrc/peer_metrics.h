// Counters by peer, in a table of bounded size. Used under the core's lock.
#pragma once

#include <map>

#include "protocol/transfer.h"

namespace kvferry {

// Of one kind of transfer with one peer.
struct PeerCounters {
    i64 done = 0;
    i64 failed = 0;
    i64 cancelled = 0;
    i64 nbytes = 0;
    double copy_s = 0;
    KV_FIELDS(done, failed, cancelled, nbytes, copy_s)
};

struct PeerEntry {
    std::optional<PeerCounters> sends, receives;
    double used_at = 0;
    KV_FIELDS(sends, receives)
};

class PeerMetrics {
public:
    using Table = std::map<std::string, PeerEntry>;  // by label

    // In a full table, a peer that has had no transfer for `idle_s` makes room. If there is none, a new one is "other".
    PeerMetrics(i64 max_peers, double idle_s) : max_peers_(max_peers), idle_s_(idle_s) {}

    void count(const Transfer& transfer, double now) {
        for (const Peer& peer : transfer.peers) {
            PeerEntry& entry = entry_of(peer.label, now);
            entry.used_at = now;
            std::optional<PeerCounters>& counters = transfer.sending ? entry.sends : entry.receives;
            if (!counters) counters.emplace();
            (!transfer.fault ? counters->done : transfer.cancelled ? counters->cancelled : counters->failed)++;
            if (transfer.fault) continue;
            __builtin_add_overflow(counters->nbytes, peer.nbytes, &counters->nbytes);
            counters->copy_s += std::min(peer.copy_s, transfer.stats.total_s);
        }
    }

    const Table& table() const { return table_; }

private:
    static constexpr char kOther[] = "other";

    PeerEntry& entry_of(const std::string& label, double now) {
        if (PeerEntry* known = lookup(table_, label)) return *known;
        const bool has_room = length(table_) - static_cast<i64>(table_.count(kOther)) < max_peers_;
        return table_[has_room || evict(now) ? label : kOther];
    }

    bool evict(double now) {
        auto oldest = table_.end();
        for (auto each = table_.begin(); each != table_.end(); ++each) {
            if (each->first == kOther || now - each->second.used_at < idle_s_) continue;
            if (oldest == table_.end() || each->second.used_at < oldest->second.used_at) oldest = each;
        }
        if (oldest == table_.end()) return false;
        table_.erase(oldest);
        return true;
    }

    const i64 max_peers_;
    const double idle_s_;
    Table table_;
};

}  // namespace kvferry
