// The commands behind Transceiver's and Transfer's methods. What is slow in them comes before the lock.
#include "core.h"

namespace kvferry {

struct Core::Fence {
    explicit Fence(const std::optional<After>& after)
        : stream(after ? after->stream : std::nullopt),
          event(stream ? cuda::fence_on(*stream) : std::nullopt),
          id(after ? after->watched : 0) {}

    // Under the lock.
    FenceId number(FenceId& next) { return event ? id = next-- : id; }

    std::optional<cuda::Stream> stream;
    std::optional<cuda::Event> event;
    FenceId id;
};

TransferPtr Core::send(std::string id, Terms terms, Tables tables, Blob aux, bool streaming, std::optional<After> after,
                       std::optional<Notes> notes) {
    const double began = now();
    const i64 aux_bytes = length(aux.data);
    const i64 num_tokens = terms.num_tokens;
    auto readiness = std::make_unique<Readiness>(endpoint_.layout(), std::move(terms));
    Progress progress = readiness->begin(std::move(tables), std::move(aux), streaming);
    Fence fence(after);
    return post(std::move(id), true, notes, num_tokens, began, fence, [&](const TransferPtr& transfer) {
        transfer->aux_bytes = aux_bytes;
        endpoint_.sender().post(transfer, std::move(readiness), std::move(progress), fence.id);
    });
}

TransferPtr Core::receive(RequestName name, Wanted wanted, std::optional<i64> hint, std::optional<After> after,
                          std::optional<Notes> notes) {
    const double began = now();
    wanted.check(endpoint_.layout());
    Fence fence(after);
    return post(name.id, false, notes, wanted.range.num_tokens, began, fence, [&](const TransferPtr& transfer) {
        endpoint_.receiver().post(transfer, name, std::move(wanted), hint, fence.id);
    });
}

template <typename Post>
TransferPtr Core::post(std::string id, bool sending, std::optional<Notes>& notes, i64 num_tokens, double began,
                       Fence& fence, Post work) {
    const auto transfer = std::make_shared<Transfer>();
    transfer->id = std::move(id);
    transfer->sending = sending;
    if (notes) transfer->notes = std::move(*notes);
    transfer->num_tokens = num_tokens;
    transfer->began = began;
    transfer->stopwatch.start(began);
    const Command command(*this, true);
    check_open();
    transfers_.begin(*transfer);
    fence.number(next_fence_);
    try {
        if (transfer->notes.logged) {
            emit(event::Log{event::Log::kDebug,
                            text(sending ? "send '" : "receive '", transfer->id, "' began", transfer->origin())});
        }
        work(transfer);
        watch(transfer, fence);
    } catch (...) {
        give_up(*transfer);
        if (!transfer->ended) transfers_.retract(*transfer);
        throw;
    }
    return transfer;
}

void Core::advance(const TransferPtr& transfer, Advance change, std::optional<After> after) {
    Fence fence(after);
    const Command command(*this, true);
    const i64 aux_bytes = length(change.aux.data);
    endpoint_.sender().advance(*transfer, std::move(change), fence.number(next_fence_));
    if (!transfer->ended) transfer->aux_bytes = aux_bytes;
    watch(transfer, fence);
}

void Core::watch(const TransferPtr& transfer, Fence& fence) {
    if (fence.event) {
        auto passed = [this, transfer, id = fence.id](const MaybeFault& failure) {
            fence_passed(*transfer, id, failure);
        };
        fences_.watch(*fence.stream, std::move(*fence.event), std::move(passed));
        polling_ = true;
    } else if (fence.id) {
        emit(event::WatchFence{fence.id});
    }
}

void Core::pass_fence(const TransferPtr& transfer, FenceId fence, MaybeFault failure) {
    const Command command(*this);
    fence_passed(*transfer, fence, failure);
}

void Core::fence_passed(const Transfer& transfer, FenceId fence, const MaybeFault& failure) {
    if (transfer.sending) {
        endpoint_.sender().pass_fence(transfer, fence, failure);
    } else {
        endpoint_.receiver().pass_fence(transfer, failure);
    }
}

void Core::hold(RequestName name) {
    const Command command(*this, true);
    check_open();
    endpoint_.receiver().hold(name);
}

void Core::decline(RequestName name) {
    const Command command(*this);
    check_open();
    endpoint_.receiver().decline(name);
}

bool Core::drain(i64 num_aborts_sent) {
    const Command command(*this);
    if (closed_) return !transfers_.in_flight();
    if (!endpoint_.receiver().is_draining()) {
        emit(event::Log{event::Log::kInfo, text("draining: ", transfers_.metrics(true).in_flight, " sends, ",
                                                transfers_.metrics(false).in_flight, " receives and ",
                                                endpoint_.receiver().num_holds(), " holds are in flight")});
        endpoint_.drain();
    }
    const auto has_delivered = [](const auto& each) { return each.second.has_delivered(); };
    if (has_requests() || num_aborts_sent < num_aborts_needed_) return false;
    return std::all_of(connections_.begin(), connections_.end(), has_delivered);
}

void Core::cancel(const TransferPtr& transfer) {
    const Command command(*this);
    give_up(*transfer);
}

void Core::give_up(Transfer& transfer) {
    if (transfer.ended) return;
    if (transfer.sending) {
        endpoint_.sender().cancel(transfer);
    } else {
        endpoint_.receiver().cancel(transfer);
    }
}

bool Core::receivers_waiting(std::string id) {
    const Command command(*this, true);
    return endpoint_.sender().receivers_waiting(id);
}

void Core::wait(Transfer& transfer, double seconds, bool may_spin) const {
    const double began = now();
    const double spin_s = may_spin ? std::min(spin_s_, seconds) : 0;
    while (transfer.status == kPending && now() - began < spin_s) sched_yield();
    if (transfer.status == kPending) sleep_until_ended(transfer, seconds - spin_s);
}

bool Core::await(const TransferPtr& transfer) {
    const Command command(*this, true);
    if (transfer->status != kPending) return false;
    transfer->awaited = true;
    return true;
}

Snapshot Core::metrics() {
    const Command command(*this, true);
    return {transfers_.metrics(true), transfers_.metrics(false), transfers_.peers(), endpoint_.sender().offers(),
            endpoint_.receiver().is_draining()};
}

i64 Core::in_flight() {
    const Command command(*this, true);
    return transfers_.in_flight();
}

}  // namespace kvferry
