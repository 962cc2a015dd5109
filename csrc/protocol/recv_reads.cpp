// How a request copies what its senders offer.
#include "protocol/codec.h"
#include "protocol/recv_state.h"

namespace kvferry {
namespace {

Link& link_of(const Route::Member& member) {
    if (!member.sender->link) throw fault("PeerLostError", "there is no link to ", member.sender->name);
    return *member.sender->link;
}

}  // namespace

void RecvStateMachine::read_offer(Request& request, Leg& leg, Offer& offer) {
    const Wanted& wanted = request.wanted;
    Transfer& transfer = *request.transfer;
    if (offer.num_tokens != wanted.range.num_tokens) {
        throw fault("PeerIncompatibleError", "tokens differs: ", wanted.range.num_tokens, " on the receiver, ",
                    offer.num_tokens, " on the sender");
    }
    if (length(offer.aux.data) > kMaxAuxBytes) throw fault("ProtocolError", "the sender's aux is over the limit");
    if (offer.complete && !offer.aux.data.empty()) {
        transfer.aux_bytes += length(offer.aux.data);
        transfer.aux.emplace_back(leg.member->sender->rank, std::move(offer.aux));
    }
    if (!leg.member->target) return;

    Target& target = *leg.member->target;
    const Link& link = link_of(*leg.member);
    if (transfer.stats.backend.empty()) {
        transfer.stats.backend = link.backend();
        transfer.stats.transport = link.transport();
    }
    for (BufferName& name : withheld(target, wanted, offer)) {
        if (!contains(transfer.skipped, name)) transfer.skipped.push_back(std::move(name));
    }
    for (const Piece& piece : leg.supply.take(target, wanted, offer, leg.route->spec.by_layer)) {
        if (!target.lanes) {
            environment_.emit(event::NeedPlan{request.name.instance, request.serial, leg.member->sender->id,
                                              piece.range, piece.dst_start(wanted), piece.selection,
                                              leg.supply.tables_of(target, piece), wanted.tables});
            leg.num_running++;
            request.num_plans++;
            continue;
        }
        Planned plan;
        const double began = environment_.now();
        transfer.stopwatch.enter(kPlan, began);
        plan.parts = leg.supply.plan(*target.lanes, wanted, piece);
        if (target.check_lanes) plan.check_parts = leg.supply.plan(*target.check_lanes, wanted, piece);
        plan.plan_s = environment_.now() - began;
        start_reads(request, leg, std::move(plan));
    }
}

void RecvStateMachine::planned(i64 serial, ConnectionId sender, Planned answer) {
    const RequestPtr request = request_of(serial);
    if (!request) return;
    attempt(*request, [&] {
        if (answer.fault) throw *answer.fault;
        request->num_plans--;
        Leg& leg = request->legs.at(sender);
        start_reads(*request, leg, std::move(answer));
        step_ended(*request, leg);
    });
}

void RecvStateMachine::start_reads(Request& request, Leg& leg, Planned plan) {
    Link& link = link_of(*leg.member);
    Stats& stats = request.transfer->stats;
    stats.plan_s += plan.plan_s;
    const std::vector<PlanPtr> reads = split_into_plans(std::move(plan.parts));
    if (reads.empty()) return;
    if (leg.member->target->checksums) {
        for (const PlanPtr& check : plan.check_parts ? split_into_plans(std::move(*plan.check_parts)) : reads) {
            leg.checks.push_back(check);
        }
    }
    stats.backend = link.backend();
    stats.transport = link.transport();
    leg.unconfirmed = true;
    for (const PlanPtr& read : reads) {
        i64& number = leg.reads.emplace_back(-1);
        number = link.read(request.name.id, read, request.writes, begin_copy(request, leg));
        leg.nbytes += read->nbytes;
        leg.fragments += read->num_fragments;
    }
}

// Counts a read or a check as running, and gives the callback for its end.
Done RecvStateMachine::begin_copy(Request& request, Leg& leg, bool is_check) {
    const double began = environment_.now();
    leg.num_running++;
    leg.copying.open(began);
    request.copying.open(began);
    note_phase(request, began);
    if (is_check) request.transfer->stopwatch.begin_job(began);
    return [this, serial = request.serial, sender = leg.member->sender->id, is_check](const MaybeFault& failure) {
        const RequestPtr live = request_of(serial);
        if (!live) return;
        const double now = environment_.now();
        Leg& its_leg = live->legs.at(sender);
        its_leg.copying.close(now);
        live->copying.close(now);
        if (is_check) live->transfer->stopwatch.end_job(0, now);
        attempt(*live, [&] {
            if (failure) throw *failure;
            step_ended(*live, its_leg);
        });
    };
}

void RecvStateMachine::step_ended(Request& request, Leg& leg) {
    if (--leg.num_running == 0) {
        leg.reads.clear();
        for (const PlanPtr& check : std::exchange(leg.checks, {})) {
            leg.reads.push_back(link_of(*leg.member).verify(request.name.id, check, begin_copy(request, leg, true)));
        }
    }
    commit_if_read(request, leg.member->sender->id, leg);
    advance(request);
}

Report RecvStateMachine::report(const Request& request, const Leg& leg) const {
    const Stats& stats = request.transfer->stats;
    const Link* link = leg.member->sender->link.get();
    const double now = environment_.now();
    return {leg.nbytes,
            leg.fragments,
            link ? link->backend() : stats.backend,
            link ? link->transport() : stats.transport,
            stats.planner,
            stats.plan_s,
            request.copying.seconds(now),
            request.transfer->stopwatch.read(now).staging};
}

}  // namespace kvferry
