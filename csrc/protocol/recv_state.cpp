#include "protocol/recv_state.h"

namespace kvferry {
namespace {

constexpr double kHintPatienceS = 0.25;
constexpr i64 kIdsPerRenew = 1024;

// The host and port in a source, which label a sender that was never met.
std::string_view host_and_port(std::string_view entry) {
    if (const size_t slashes = entry.find("//"); slashes != entry.npos) entry.remove_prefix(slashes + 2);
    return entry.substr(0, entry.find('/'));
}

}  // namespace

RecvStateMachine::RecvStateMachine(Environment& environment, Settings settings)
    : environment_(environment),
      settings_(settings),
      renew_s_(std::min(1.0, settings.timeout_s / 4)),
      deadlines_(settings.timeout_s),
      hinted_(std::min(kHintPatienceS, settings.timeout_s / 4)),
      outcomes_(settings.timeout_s) {}

void RecvStateMachine::post(const TransferPtr& transfer, const RequestName& name, Wanted wanted,
                            std::optional<i64> hint, FenceId fence) {
    transfer->fault = refusal(name);
    if (transfer->fault) {
        peer_in(transfer->peers, label_of(name));
        return environment_.end(transfer);
    }
    const i64* held = lookup(serials_, name.key());
    if (draining_ && !held) throw refused_by_drain();
    auto writes = std::make_shared<PoolWrites>(environment_, transfer);
    const RequestPtr request = held ? request_of(*held) : open(name);
    num_holds_--;
    transfer->serial = request->serial;
    request->transfer = transfer;
    request->writes = std::move(writes);
    request->wanted = std::move(wanted);
    request->hint = hint;
    request->searches_all = held || !hint;
    if (fence) note_phase(*request, transfer->began);
    attempt(*request, [&] {
        deadlines_.put(request->serial, environment_.now());
        if (hint && request->broken.count(*hint)) throw request->broken.at(*hint);
        if (!request->searches_all) hinted_.put(request->serial, environment_.now());
        if (!fence) pass_fence(*transfer, {});
        if (!held) search(*request);
    });
}

void RecvStateMachine::hold(const RequestName& name) {
    if (serials_.count(name.key()) || refusal(name)) return;
    if (draining_) throw refused_by_drain();
    if (num_holds_ >= settings_.max_holds) {
        throw fault("BusyError", "this rank already holds max_transfers (", settings_.max_holds, ") offers");
    }
    const RequestPtr request = open(name);
    attempt(*request, [&] { search(*request); });
}

void RecvStateMachine::decline(const RequestName& name) {
    const i64* serial = lookup(serials_, name.key());
    if (!serial && refusal(name)) return;
    const RequestPtr request = serial ? request_of(*serial) : open(name);
    if (request->transfer) {
        throw fault("UsageError", "request '", name.id, "' is being received: cancel its Transfer instead");
    }
    give_up(*request, "declined");
}

void RecvStateMachine::pass_fence(const Transfer& transfer, const MaybeFault& failure) {
    const RequestPtr request = request_of(transfer.serial);
    if (!request) return;
    if (failure) return fail(*request, fault("BackendError", "the receiver's stream failed: ", failure->text));
    request->asking = true;
    if (transfer.stopwatch.phase() == kStream) note_phase(*request, environment_.now());
    for (const auto& [sender, leg] : request->legs) ask(*request, sender, leg);
}

void RecvStateMachine::cancel(Transfer& transfer) {
    const RequestPtr request = request_of(transfer.serial);
    if (!request) return;
    transfer.cancelled = true;
    give_up(*request, "cancelled");
}

void RecvStateMachine::cancel_all() {
    for (const RequestPtr& request : all_requests()) {
        if (request->transfer) {
            cancel(*request->transfer);
        } else {
            give_up(*request, "declined");
        }
    }
}

void RecvStateMachine::meet(const SenderConnection& sender) { renew_s_ = std::min(renew_s_, sender.timeout_s / 4); }

void RecvStateMachine::blocks(ConnectionId sender, const Blocks& message) {
    const RequestPtr request = request_of(message.serial);
    Leg* leg = request && request->asking ? lookup(request->legs, sender) : nullptr;
    if (!leg || !leg->member->target) return;
    attempt(*request, [&] { leg->supply.add(*leg->member->target, request->wanted, message); });
}

void RecvStateMachine::offered(ConnectionId sender, Offer& message) {
    const RequestPtr request = request_of(message.serial);
    Leg* leg = request && request->asking ? lookup(request->legs, sender) : nullptr;
    if (!leg || leg->final) return;
    attempt(*request, [&] {
        if (!request->route) choose(*request, leg->route);
        read_offer(*request, *leg, message);
        leg->final = message.complete;
        request->streams |= !message.complete;
        if (message.commit_last) request->last = sender;
        if (leg->final && --request->num_offering == 0) {
            for (auto& [each, its_leg] : request->legs) commit_if_read(*request, each, its_leg);
        }
        advance(*request);
    });
}

void RecvStateMachine::held(ConnectionId sender, const Held& message) {
    const RequestPtr request = request_of(message.serial);
    Leg* leg = request ? lookup(request->legs, sender) : nullptr;
    if (!leg || !leg->committed || !leg->unconfirmed) return;
    leg->unconfirmed = false;
    request->num_unsettled--;
    if (const std::optional<ConnectionId> last = request->last; last && last != sender) {
        commit_if_read(*request, *last, request->legs.at(*last));
    }
    advance(*request);
}

void RecvStateMachine::failed(ConnectionId sender, const Failed& message) {
    const RequestPtr request = request_of(message.serial);
    const Leg* leg = request ? lookup(request->legs, sender) : nullptr;
    if (leg && leg->is_needed()) fail(*request, message.fault);
}

// That DP group can never complete the request, just as if the rank had gone.
void RecvStateMachine::turned_away(const SenderConnection& sender, const Draining& message) {
    const RequestPtr request = request_of(message.serial);
    const Leg* leg = request ? lookup(request->legs, sender.id) : nullptr;
    if (!leg || !leg->is_needed()) return;
    break_route(*request, *leg->route,
                fault("BusyError", "the sender ", sender.label, " is draining, and will not send request '",
                      request->name.id, "'"));
}

void RecvStateMachine::lose(ConnectionId sender, const Fault& why) {
    for (auto& [instance, source] : sources_) {
        for (auto kept = source.routes.begin(); kept != source.routes.end();) {
            const auto& members = kept->second->members;
            const bool through = std::any_of(members.begin(), members.end(),
                                             [&](const Route::Member& member) { return member.sender->id == sender; });
            kept = through ? source.routes.erase(kept) : std::next(kept);
        }
    }
    for (const RequestPtr& request : all_requests()) {
        const Leg* leg = lookup(request->legs, sender);
        if (leg && leg->is_needed()) break_route(*request, *leg->route, why);
    }
}

void RecvStateMachine::tick(bool links_moved) {
    const double now = environment_.now();
    if (outcomes_.expire(now, kMaxOutcomes) && !std::exchange(overflowed_, true)) {
        environment_.emit(event::Log{event::Log::kWarning, text("over ", kMaxOutcomes, kForgottenEarly)});
    }
    // Waiting behind a link that moves is not a stall.
    for (auto entry = live_.begin(); links_moved && entry != live_.end(); ++entry) {
        const Request& request = *entry->second;
        const bool moves =
            request.copying.num_open && std::any_of(request.legs.begin(), request.legs.end(), [](auto& each) {
                const Link* link = each.second.member->sender->link.get();
                return each.second.num_running && link && link->moved();
            });
        if (moves) progressed(request);
    }
    while (const std::optional<i64> serial = deadlines_.lapsed(now)) {
        const RequestPtr request = live_.at(*serial);
        fail(*request, fault("TransferTimeoutError", "request '", request->name.id, "': no progress for ",
                             settings_.timeout_s, " s on the receiver, waiting for ", waiting_for(*request)));
    }
    while (const std::optional<i64> serial = hinted_.lapsed(now)) {
        const RequestPtr request = live_.at(*serial);
        hinted_.remove(*serial);
        request->searches_all = true;
        if (!request->route) search(*request);
    }
    if (!to_renew_.empty() && now - renewed_at_ >= renew_s_) renew();
}

std::vector<std::pair<std::string, std::string>> RecvStateMachine::describe() const {
    std::vector<std::pair<std::string, std::string>> requests;
    for (const auto& [serial, request] : live_) requests.emplace_back(request->name.id, waiting_for(*request));
    return requests;
}

RecvStateMachine::RequestPtr RecvStateMachine::request_of(i64 serial) const {
    const RequestPtr* request = lookup(live_, serial);
    return request ? *request : nullptr;
}

std::vector<RecvStateMachine::RequestPtr> RecvStateMachine::all_requests() const {
    std::vector<RequestPtr> requests;
    for (const auto& [serial, request] : live_) requests.push_back(request);
    return requests;
}

// Why `receive` of this request must fail at once, if it must.
MaybeFault RecvStateMachine::refusal(const RequestName& name) const {
    const std::string key = name.key();
    const auto* outcome = outcomes_.find(key);
    if (outcome && *outcome) return **outcome;
    const i64* serial = lookup(serials_, key);
    if (!outcome && !(serial && live_.at(*serial)->transfer)) return std::nullopt;
    return fault("OfferTakenError", "request '", name.id, "' was already received here");
}

// A new request, as a hold.
RecvStateMachine::RequestPtr RecvStateMachine::open(const RequestName& name) {
    const auto request = std::make_shared<Request>();
    request->name = name;
    request->serial = next_serial_++;
    Source& source = sources_[name.instance];
    try {
        to_renew_.insert(request->serial);
        live_[request->serial] = request;
        serials_[name.key()] = request->serial;
    } catch (const std::bad_alloc&) {
        to_renew_.erase(request->serial);
        live_.erase(request->serial);
        throw;
    }
    source.num_requests++;
    num_holds_++;
    return request;
}

void RecvStateMachine::ask(const Request& request, ConnectionId sender, const Leg& leg) {
    const bool wants_blocks = leg.member->target.has_value();
    environment_.send(sender, Ask{request.name.id, request.serial, !request.asking, wants_blocks, request.wanted.tag});
}

void RecvStateMachine::choose(Request& request, RoutePtr route) {
    request.route = std::move(route);
    sources_.at(request.name.instance).searching.erase(request.serial);
    for (auto leg = request.legs.begin(); leg != request.legs.end();) {
        const bool elsewhere = leg->second.route != request.route;
        if (elsewhere) environment_.send(leg->first, Withdraw{request.name.id});
        leg = elsewhere ? request.legs.erase(leg) : std::next(leg);
    }
    request.num_offering = request.num_unsettled = length(request.legs);
    if (const Fault* why = lookup(request.broken, request.route->spec.group)) throw *why;
    request.transfer->stats.planner = request.route->spec.planner;
    request.transfer->skipped = request.route->spec.skipped;
}

// Each leg as soon as its own reads have ended, so that its round trip overlaps the others' copies.
void RecvStateMachine::commit_if_read(Request& request, ConnectionId sender, Leg& leg) {
    if (request.num_offering || leg.num_running) return;
    if (request.last == sender && request.num_unsettled > 1) return;
    if (request.last) leg.unconfirmed = true;
    leg.committed = true;
    if (!leg.unconfirmed) request.num_unsettled--;
    environment_.send(sender, Commit{request.name.id, request.serial, leg.unconfirmed, report(request, leg)});
}

void RecvStateMachine::advance(Request& request) {
    if (request.num_unsettled) {
        note_phase(request, environment_.now());
        progressed(request);
    } else {
        end(request, {});
    }
}

void RecvStateMachine::note_phase(const Request& request, double now) {
    Phase phase = kPeer;
    if (!request.asking) {
        phase = kStream;
    } else if (request.copying.num_open) {
        phase = kStaging;
    } else if (request.num_plans) {
        phase = kPlan;
    } else if (request.streams && request.num_offering) {
        phase = kAdvance;
    }
    request.transfer->stopwatch.enter(phase, now);
}

// Those that were read or, after a failure, all that were asked.
void RecvStateMachine::name_peers(const Request& request, bool failed) {
    std::vector<Peer> peers;
    for (const auto& [sender, leg] : request.legs) {
        if (!failed && !leg.member->target) continue;
        Peer& peer = peer_in(peers, leg.member->sender->label);
        peer.nbytes += leg.nbytes;
        peer.copy_s = std::max(peer.copy_s, leg.copying.ended_s);
    }
    if (peers.empty()) peer_in(peers, label_of(request.name));
    request.transfer->peers = std::move(peers);
}

// Of the rank by which the caller named the instance.
std::string_view RecvStateMachine::label_of(const RequestName& name) const {
    if (const Source* source = lookup(sources_, name.instance)) {
        for (const auto& [group, route] : source->routes) {
            for (const Route::Member& member : route->members) {
                if (member.sender->name == name.entry) return member.sender->label;
            }
        }
    }
    return host_and_port(name.entry);
}

void RecvStateMachine::progressed(const Request& request) {
    deadlines_.put(request.serial, environment_.now());
    to_renew_.insert(request.serial);
}

void RecvStateMachine::give_up(Request& request, const char* how) {
    fail(request, fault("PeerCancelledError", "request '", request.name.id, "' was ", how, " by receiving rank ",
                        settings_.rank));
}

void RecvStateMachine::fail(Request& request, const Fault& why) {
    if (request.ended) return;
    const bool lost_the_claim = why.kind == "OfferTakenError";
    const Message message = lost_the_claim ? Message(Withdraw{request.name.id}) : Abort{request.name.id, why};
    for (const auto& [sender, leg] : request.legs) environment_.send(sender, message);
    if (!lost_the_claim && !request.route) abort_elsewhere(request, why);
    end(request, why);
}

// The caller keeps the request alive. What can run out of memory comes first, so that a second try can succeed.
void RecvStateMachine::end(Request& request, const MaybeFault& failure) {
    const std::string key = request.name.key();
    const TransferPtr& transfer = request.transfer;
    outcomes_.put(key, environment_.now(), transfer ? nullptr : std::make_shared<const Fault>(*failure));
    if (transfer) {
        transfer->fault = failure;
        transfer->stats.copy_s = request.copying.ended_s;
        transfer->stats.peers.reserve(request.legs.size());
        name_peers(request, failure.has_value());
    }
    for (const auto& [sender, leg] : request.legs) {
        Link* link = leg.member->sender->link.get();
        for (i64 n = 0; failure && link && n < length(leg.reads); n++) link->forget(leg.reads[n]);
        if (failure || !leg.member->target) continue;
        transfer->stats.peers.emplace_back(leg.member->sender->rank, leg.nbytes);
        transfer->stats.nbytes += leg.nbytes;
        transfer->stats.fragments += leg.fragments;
    }
    request.ended = true;
    Source& source = sources_.at(request.name.instance);
    source.searching.erase(request.serial);
    source.num_requests--;
    source.used_at = environment_.now();
    deadlines_.remove(request.serial);
    hinted_.remove(request.serial);
    to_renew_.erase(request.serial);
    serials_.erase(key);
    live_.erase(request.serial);
    if (transfer) {
        request.writes->finish();
    } else {
        num_holds_--;
    }
}

void RecvStateMachine::renew() {
    std::map<ConnectionId, Renew> batches;
    for (auto serial = to_renew_.begin(); serial != to_renew_.end();) {
        const Request& request = *live_.at(*serial);
        for (const auto& [sender, leg] : request.legs) {
            Renew& batch = batches[sender];
            batch.ids.push_back(request.name.id);
            if (length(batch.ids) == kIdsPerRenew) environment_.send(sender, std::exchange(batch, {}));
        }
        serial = request.asking ? to_renew_.erase(serial) : std::next(serial);
    }
    for (auto& [sender, batch] : batches) environment_.send(sender, std::move(batch));
    renewed_at_ = environment_.now();
}

std::string RecvStateMachine::waiting_for(const Request& request) {
    if (!request.asking) return request.transfer ? "the work queued on its stream" : "receive() or decline()";
    if (request.legs.empty()) return "all of the sender's ranks to join their leader and answer";
    std::string silent;
    i64 num_silent = 0;
    bool reading = false;
    for (const auto& [sender, leg] : request.legs) {
        reading |= leg.num_running > 0;
        if (!leg.final && num_silent++ < 4) silent += text(silent.empty() ? "" : ", ", leg.member->sender->name);
    }
    if (!num_silent) return reading ? "its copies" : "the senders to confirm that they still held the blocks";
    for (const auto& [group, why] : request.broken) silent += text("; DP group ", group, " is out: ", why.text);
    return text("the last offer of ", silent);
}

}  // namespace kvferry
