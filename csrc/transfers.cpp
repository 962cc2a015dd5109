#include "transfers.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <climits>

#include "system.h"

namespace kvferry {
namespace {

void make_room(std::vector<TransferPtr>& list, size_t more) {
    if (list.capacity() < list.size() + more) list.reserve(2 * (list.size() + more));
}

}  // namespace

Transfers::Transfers(Environment& environment, MetricSettings settings, i64 limit)
    : environment_(environment),
      settings_(std::move(settings)),
      limit_(limit),
      peers_(settings_.max_peers, settings_.peer_idle_s) {
    for (Metrics& metrics : metrics_) metrics.buckets.resize(settings_.bucket_bounds_s.size() + 1);
}

void Transfers::begin(Transfer& transfer) {
    Metrics& metrics = metrics_[transfer.sending];
    if (metrics.in_flight >= limit_) {
        const char* kind = transfer.sending ? "send" : "receive";
        throw fault("BusyError", "this rank already has max_transfers (", limit_, ") ", kind, "s in flight");
    }
    std::lock_guard lock(ended_mutex_);
    make_room(unpublished_, in_flight() + 1);
    make_room(ended_, in_flight() + 1);
    metrics.in_flight++;
    transfer.number = next_number_++;
}

void Transfers::retract(const Transfer& transfer) { metrics_[transfer.sending].in_flight--; }

void Transfers::end(const TransferPtr& transfer) {
    if (std::exchange(transfer->ended, true)) return;
    const double now = environment_.now();
    Stats& stats = transfer->stats;
    stats.total_s = now - transfer->began;
    stats.phases = transfer->stopwatch.read(now);
    const double expected_s = transfer->stopwatch.seconds(kAdvance, now) + (transfer->kept ? stats.phases.peer : 0);
    transfer->slow = stats.total_s - expected_s > settings_.slow_s;
    unpublished_.push_back(transfer);
}

void Transfers::publish() {
    if (unpublished_.empty()) return;
    {
        std::lock_guard lock(ended_mutex_);  // so that `poll` lists a transfer that is seen to have ended
        for (const TransferPtr& transfer : unpublished_) {
            metrics_[transfer->sending].in_flight--;
            ended_.push_back(transfer);
            transfer->status = transfer->final_status();
        }
    }
    for (const TransferPtr& transfer : unpublished_) {
        if (transfer->has_sleepers) syscall(SYS_futex, &transfer->status, FUTEX_WAKE_PRIVATE, INT_MAX);
        try {
            if (transfer->awaited) environment_.emit(event::WakeAwaiters{transfer->number});
            report(*transfer);
            count(*transfer);
        } catch (const std::bad_alloc&) {
            continue;  // it has ended all the same
        }
    }
    unpublished_.clear();
}

std::vector<TransferPtr> Transfers::take_ended() {
    std::lock_guard lock(ended_mutex_);
    std::vector<TransferPtr> taken = ended_;
    ended_.clear();
    return taken;
}

void Transfers::report(const Transfer& transfer) {
    const Status status = transfer.final_status();
    if (!transfer.notes.logged && !transfer.notes.span && !transfer.slow && status != kFailed) return;
    std::vector<std::string> labels;
    for (const Peer& peer : transfer.peers) labels.push_back(peer.label);
    environment_.emit(event::TransferEnded{transfer.id, transfer.sending, status, transfer.fault, transfer.stats,
                                           transfer.notes, transfer.began, transfer.num_tokens, std::move(labels),
                                           transfer.slow});
}

void Transfers::count(const Transfer& transfer) {
    Metrics& metrics = metrics_[transfer.sending];
    const Stats& stats = transfer.stats;
    metrics.phases.add(stats.phases);
    metrics.num_slow += transfer.slow;
    peers_.count(transfer, transfer.began + stats.total_s);
    if (const MaybeFault& failure = transfer.fault) {
        metrics.outcomes[{transfer.final_status(),
                          contains(settings_.faults, failure->kind) ? failure->kind : "KVFerryError"}]++;
        return;
    }
    metrics.outcomes[{kDone, ""}]++;
    auto& [nbytes, fragments] = metrics.moved[contains(settings_.backends, stats.backend) ? stats.backend : "other"];
    __builtin_add_overflow(nbytes, stats.nbytes, &nbytes);  // a peer's figures may wrap a counter, but no more
    __builtin_add_overflow(fragments, stats.fragments, &fragments);
    const std::vector<double>& bounds = settings_.bucket_bounds_s;
    metrics.buckets[std::lower_bound(bounds.begin(), bounds.end(), stats.total_s) - bounds.begin()]++;
    metrics.seconds += stats.total_s;
}

void sleep_until_ended(Transfer& transfer, double seconds) {
    transfer.has_sleepers = true;
    const timespec limit = as_timespec(seconds);
    syscall(SYS_futex, &transfer.status, FUTEX_WAIT_PRIVATE, kPending, &limit);
}

}  // namespace kvferry
