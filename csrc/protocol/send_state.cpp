#include "protocol/send_state.h"

namespace kvferry {
namespace {

constexpr i64 kSlotsPerFrame = 32 * KiB;
constexpr i64 kMaxReportedBytes = i64{1} << 50;
constexpr double kMaxReportedS = 1e9;

Fault offer_taken(const std::string& id) {
    return fault("OfferTakenError", "request '", id, "' was claimed by another receive");
}

// A tag may stand for a prompt, and an error may reach a client, so it shows neither tag.
Fault tag_differs(const std::string& id, const Blob& sent, const Blob& asked) {
    const char* how = sent.data.empty()    ? "only the receiver has one"
                      : asked.data.empty() ? "only the sender has one"
                                           : "the two sides mean different requests";
    return fault("PeerIncompatibleError", "request '", id, "': tag differs: ", how);
}

size_t hash_of(const std::string& claimant) { return claimant.empty() ? 0 : std::hash<std::string>()(claimant) | 1; }

std::string listed(Words numbers) {
    std::sort(numbers.begin(), numbers.end());
    std::string out;
    for (i64 number : numbers) out += text(out.empty() ? "" : ", ", number);
    return text("[", out, "]");
}

// A peer may report anything, even NaN.
double within(double seconds, double most) { return seconds > 0 ? std::min(seconds, most) : 0; }

// A sender's figures are those that its receivers reported.
void add_report(Stats& stats, i64 rank, const Report& report) {
    const i64 nbytes = std::clamp<i64>(report.nbytes, 0, kMaxReportedBytes);
    stats.peers.emplace_back(rank, nbytes);
    stats.nbytes += nbytes;
    stats.fragments += std::clamp<i64>(report.fragments, 0, nbytes);
    stats.plan_s = std::max(stats.plan_s, report.plan_s);
    stats.copy_s = std::max(stats.copy_s, report.copy_s);
    if (!nbytes && stats.nbytes) return;
    stats.backend = report.backend;
    stats.transport = report.transport;
    stats.planner = report.planner;
}

}  // namespace

SendStateMachine::Claim* SendStateMachine::Request::claim_of(const ReceiverConnection& receiver) {
    for (Claim& claim : claims) {
        if (claim.receiver == &receiver) return &claim;
    }
    return nullptr;
}

// A rank has a connection for each spelling of a source, and only one of them may receive the request.
bool SendStateMachine::Request::is_asked_elsewhere(const ReceiverConnection& receiver) const {
    return std::any_of(claims.begin(), claims.end(), [&](const Claim& claim) {
        const ReceiverConnection& other = *claim.receiver;
        return !claim.ask.hold && &other != &receiver && other.rank == receiver.rank &&
               other.claimant == receiver.claimant;
    });
}

bool SendStateMachine::Request::is_kept(double now) const {
    return transfer && claims.empty() && reports.empty() && now - transfer->began < readiness->terms().keep_s;
}

const Fault* SendStateMachine::Request::fault_of(const std::string& claimant) const {
    for (const auto& [quitter, why] : quitters) {
        if (quitter == claimant) return &why;
    }
    return nullptr;
}

SendStateMachine::SendStateMachine(Environment& environment, Settings settings)
    : environment_(environment), settings_(settings), leases_(settings.timeout_s), outcomes_(settings.timeout_s) {}

void SendStateMachine::post(const TransferPtr& transfer, std::unique_ptr<Readiness> readiness, Progress progress,
                            FenceId fence) {
    const std::string& id = transfer->id;
    const Request* known = lookup(live_, id);
    const Outcome* outcome = outcomes_.find(id);
    if ((known && known->transfer) || (outcome && outcome->posted)) {
        throw fault("UsageError", "id '", id, "' was already sent; a retry takes a new id");
    }
    if (draining_) throw refused_by_drain();
    if (outcome) {
        if (outcome->peer) peer_in(transfer->peers, *outcome->peer);
        transfer->fault = outcome->fault ? *outcome->fault : offer_taken(id);
        outcomes_.put(id, environment_.now(), {outcome->fault, outcome->winner, true, nullptr});
        return environment_.end(transfer);
    }
    std::list<double> began{transfer->began};
    const Phase phase = progress.complete ? kStream : kAdvance;
    leases_.put(id, environment_.now());
    Request& request = entry(id);
    request.pending.push_back({fence, std::move(progress)});
    request.began = began.begin();
    began_.splice(began_.end(), began);
    num_blocks_ += readiness->num_blocks();
    transfer->stopwatch.enter(phase, transfer->began);
    transfer->kept = readiness->terms().keep_s > 0;
    request.transfer = transfer;
    request.readiness = std::move(readiness);
    if (refusal_) return end(request, refusal_);
    arbitrate(request);
    if (check_tags(request)) publish(request);
}

void SendStateMachine::advance(const Transfer& transfer, Advance change, FenceId fence) {
    if (transfer.ended) return;
    Request& request = live_.at(transfer.id);
    std::list<Pending> added(1);  // first, so that nothing can fail once the readiness has changed
    if (!request.claims.empty()) advanced_.push_back(request.id);
    const i64 num_blocks = request.readiness->num_blocks();
    std::optional<Progress> progress = request.readiness->advance(std::move(change));
    if (!progress) return;
    num_blocks_ += request.readiness->num_blocks() - num_blocks;
    added.front() = {fence, std::move(*progress)};
    request.pending.splice(request.pending.end(), added);
    if (request.claims.empty()) publish(request);
}

void SendStateMachine::publish_advanced() {
    for (const std::string& id : advanced_) {
        if (Request* request = lookup(live_, id)) publish(*request);
    }
    advanced_.clear();
}

void SendStateMachine::pass_fence(const Transfer& transfer, FenceId fence, const MaybeFault& failure) {
    if (transfer.ended) return;
    Request& request = live_.at(transfer.id);
    if (failure) return end(request, fault("BackendError", "the sender's stream failed: ", failure->text));
    for (Pending& pending : request.pending) {
        if (pending.fence != fence) continue;
        pending.fence = 0;
        break;
    }
    publish(request);
}

void SendStateMachine::cancel(Transfer& transfer) {
    Request* request = lookup(live_, transfer.id);
    if (!request || request->transfer.get() != &transfer) return;
    transfer.cancelled = true;
    end(*request,
        fault("PeerCancelledError", "request '", transfer.id, "' was cancelled by sending rank ", settings_.rank));
}

void SendStateMachine::cancel_all() {
    std::map<i64, TransferPtr> oldest_first;
    for (const auto& [id, request] : live_) {
        if (request.transfer) oldest_first[request.transfer->number] = request.transfer;
    }
    for (const auto& [number, transfer] : oldest_first) cancel(*transfer);
}

void SendStateMachine::refuse_all(const Fault& why) {
    refusal_ = why;
    for (auto next = live_.begin(); next != live_.end();) {
        Request& request = (next++)->second;
        if (request.transfer) end(request, why);
    }
}

void SendStateMachine::drain() {
    draining_ = true;
    for (auto next = live_.begin(); next != live_.end();) {
        Request& request = next->second;
        while (!request.transfer && !request.claims.empty()) {
            const Claim& claim = request.claims.back();
            turn_away(*claim.receiver, claim.ask);
            remove_claim(request, *claim.receiver);
        }
        next = request.transfer ? std::next(next) : live_.erase(next);
    }
}

// The Failed is for a receiver that does not know Draining. Any other has ended the request by then.
void SendStateMachine::turn_away(const ReceiverConnection& receiver, const Ask& ask) {
    environment_.send(receiver.id, Draining{ask.serial});
    if (!settings_.sole_group) return;
    const Fault why = fault("BusyError", "the sender is draining, and will not send request '", ask.id, "'");
    environment_.send(receiver.id, Failed{ask.serial, why});
}

void SendStateMachine::ask(ReceiverConnection& receiver, const Ask& message) {
    const auto fail = [&](const Fault& why) { environment_.send(receiver.id, Failed{message.serial, why}); };
    if (receiver.refusal) {
        fail(*receiver.refusal);
        return abort(receiver, {message.id, *receiver.refusal});
    }
    if (const Outcome* outcome = outcomes_.find(message.id)) {
        const bool own = !outcome->winner || outcome->winner == hash_of(receiver.claimant);
        return fail(own && outcome->fault ? *outcome->fault : offer_taken(message.id));
    }
    if (draining_ && !live_.count(message.id)) return turn_away(receiver, message);
    Request& request = entry(message.id);
    if (!request.open_to(receiver.claimant) || request.reports.count(receiver.rank))
        return fail(offer_taken(message.id));
    if (!message.hold && request.is_asked_elsewhere(receiver)) return fail(offer_taken(message.id));
    if (const Fault* why = request.fault_of(receiver.claimant)) return fail(*why);
    if (!request.claim_of(receiver)) {
        if (receiver.num_claims >= settings_.max_claims) {
            fail(fault("BusyError", "the sender's max_transfers, ", settings_.max_claims, ", is reached"));
            return settle(request);
        }
        peer_in(request.peers, receiver.label);
        request.claims.push_back({&receiver, {}, {}});
        receiver.num_claims++;
    }
    *request.claim_of(receiver) = {&receiver, message, {}};
    arbitrate(request);
    if (!check_tags(request)) return;
    renew(receiver, message.id);
    if (Claim* claim = request.claim_of(receiver)) offer(request, *claim);
}

void SendStateMachine::commit(ReceiverConnection& receiver, const Commit& message) {
    Request* request = lookup(live_, message.id);
    const Claim* claim = request ? request->claim_of(receiver) : nullptr;
    if (!claim || claim->ask.serial != message.serial) return;  // a duplicate, or it was told of a failure
    if (!request->offered || !request->offered->complete) return;
    if (message.confirm) environment_.send(receiver.id, Held{message.serial});
    const double offered_at = claim->offered_at;
    award(*request, receiver.claimant);
    remove_claim(*request, receiver);
    request->reports[receiver.rank] = message.report;
    Peer& peer = peer_in(request->peers, receiver.label);
    peer.committed = true;
    peer.nbytes =
        std::min(peer.nbytes + std::clamp<i64>(message.report.nbytes, 0, kMaxReportedBytes), kMaxReportedBytes);
    peer.copy_s = std::max(peer.copy_s, within(message.report.copy_s, kMaxReportedS));
    if (length(request->reports) >= receiver.group_size) {
        explain_wait(*request->transfer, offered_at, message.report);
        return end(*request, {});
    }
    leases_.put(request->id, environment_.now());
}

void SendStateMachine::abort(ReceiverConnection& receiver, const Abort& message) {
    if (outcomes_.find(message.id)) return;
    Request& request = entry(message.id);
    if (!request.open_to(receiver.claimant)) return;
    peer_in(request.peers, receiver.label);
    dismiss(request, receiver.claimant, message.fault);
    settle(request);
}

void SendStateMachine::withdraw(ReceiverConnection& receiver, const std::string& id) {
    Request* request = lookup(live_, id);
    if (!request || !request->claim_of(receiver)) return;
    remove_claim(*request, receiver);
    settle(*request);
}

void SendStateMachine::renew(ReceiverConnection& receiver, const std::string& id) {
    if (serves(receiver, id)) leases_.put(id, environment_.now());
}

// Requests that its group has claimed fail too, even if this rank had not asked for them yet. Not so a request that
// another DP group may hold: the rank may have left because it got the request there.
void SendStateMachine::lose(ReceiverConnection& receiver, const Fault& why, bool idle) {
    for (auto next = live_.begin(); next != live_.end();) {
        Request& request = (next++)->second;
        bool claimed = request.winner == receiver.claimant;
        bool replaced = false;
        for (const Claim& claim : request.claims) {
            if (claim.receiver->claimant != receiver.claimant) continue;
            claimed = true;
            replaced |= claim.receiver->rank == receiver.rank;
        }
        const bool ours = request.transfer || settings_.sole_group;
        const bool needed = ours && claimed && !idle && !replaced && !request.reports.count(receiver.rank);
        if (needed || request.claim_of(receiver)) abort(receiver, {request.id, why});
    }
}

void SendStateMachine::tick() {
    const double now = environment_.now();
    while (const std::optional<std::string> id = outcomes_.lapsed(now)) {
        const Outcome* outcome = outcomes_.find(*id);
        if (now < outcome->kept_until) {
            outcomes_.put(*id, now, *outcome);
        } else {
            outcomes_.remove(*id);
        }
    }
    if (outcomes_.expire(now, kMaxOutcomes) && !std::exchange(overflowed_, true)) {
        environment_.emit(event::Log{event::Log::kWarning, text("over ", kMaxOutcomes, kForgottenEarly)});
    }
    while (const std::optional<std::string> id = leases_.lapsed(now)) {
        if (Request* request = lookup(live_, *id)) {
            if (request->is_kept(now)) {
                leases_.put(*id, now);
                continue;
            }
            end(*request, fault("TransferTimeoutError", "request '", *id, "': no progress for ", settings_.timeout_s,
                                " s on the sender, waiting for ", waiting_for(*request)));
        }
        leases_.remove(*id);
    }
}

bool SendStateMachine::serves(const ReceiverConnection& receiver, const std::string& id) {
    Request* request = lookup(live_, id);
    return request && request->transfer && request->claim_of(receiver);
}

bool SendStateMachine::receivers_waiting(const std::string& id) {
    const Request* request = lookup(live_, id);
    if (!request) return false;
    std::map<std::string, i64> num_asking;  // `ask` admits each rank once
    for (const Claim& claim : request->claims) {
        if (!claim.ask.hold && ++num_asking[claim.receiver->claimant] >= claim.receiver->group_size) return true;
    }
    return false;
}

Offers SendStateMachine::offers() const {
    return {num_blocks_, began_.empty() ? 0 : environment_.now() - began_.front()};
}

std::vector<std::pair<std::string, std::string>> SendStateMachine::describe() const {
    std::vector<std::pair<std::string, std::string>> requests;
    for (const auto& [id, request] : live_) requests.emplace_back(id, waiting_for(request));
    return requests;
}

SendStateMachine::Request& SendStateMachine::entry(const std::string& id) {
    Request& request = live_[id];
    request.id = id;
    return request;
}

// Offers what the caller has marked ready, as far as its streams have got.
void SendStateMachine::publish(Request& request) {
    if (request.pending.empty() || request.pending.front().fence) return;
    for (; !request.pending.empty() && !request.pending.front().fence; request.pending.pop_front()) {
        request.offered = std::move(request.pending.front().progress);
    }
    const double now = environment_.now();
    if (request.offered->complete) request.transfer->stopwatch.enter(kPeer, now);
    leases_.put(request.id, now);
    for (Claim& claim : request.claims) offer(request, claim);
}

void SendStateMachine::offer(const Request& request, Claim& claim) {
    if (!request.offered || claim.ask.hold) return;
    claim.offered_at = environment_.now();
    const Words& num_blocks = request.offered->num_blocks;
    claim.num_sent.resize(num_blocks.size());
    for (i64 group = 0; claim.ask.wants_blocks && group < length(num_blocks); group++) {
        const auto slots = request.readiness->table(group).begin();
        for (i64& sent = claim.num_sent[group]; sent < num_blocks[group];) {
            const i64 end = std::min(sent + kSlotsPerFrame, num_blocks[group]);
            environment_.send(claim.receiver->id,
                              Blocks{claim.ask.serial, group, sent, Words(slots + sent, slots + end)});
            sent = end;
        }
    }
    environment_.send(claim.receiver->id, request.readiness->offer(claim.ask.serial, *request.offered));
}

// What the last receiver to commit did since its last offer. It reports on all offers, so a stream's are scaled down.
void SendStateMachine::explain_wait(Transfer& transfer, double offered_at, const Report& report) {
    const double now = environment_.now();
    const double waited_s = std::min(now - offered_at, transfer.stopwatch.seconds(kPeer, now));
    const double plan_s = within(report.plan_s, kMaxReportedS);
    const double reading_s = within(report.copy_s, kMaxReportedS);
    const double staging_s = within(report.staging_s, reading_s);
    const double scale = plan_s + reading_s > waited_s ? waited_s / (plan_s + reading_s) : 1;
    transfer.stopwatch.reassign(kPeer, kPlan, scale * plan_s);
    transfer.stopwatch.reassign(kPeer, kStaging, scale * staging_s);
    transfer.stopwatch.reassign(kPeer, kCopy, scale * (reading_s - staging_s));
}

void SendStateMachine::arbitrate(Request& request) {
    if (!settings_.arbiter || request.claims.empty()) return;
    if (request.transfer || settings_.sole_group) award(request, request.claims.front().receiver->claimant);
}

void SendStateMachine::award(Request& request, const std::string& claimant) {
    if (!request.winner.empty()) return;
    request.winner = claimant;
    request.quitters.clear();
    if (length(request.claims) == 1) return;
    refuse(request, offer_taken(request.id), [&](const std::string& other) { return other != request.winner; });
}

// A claimant with another tag is offered nothing, and counts as having given up. False if that has ended the request.
bool SendStateMachine::check_tags(Request& request) {
    if (!request.transfer || request.claims.empty()) return true;
    const Blob& tag = request.readiness->terms().tag;
    const auto differs = [&](const Claim& claim) { return !claim.ask.hold && claim.ask.tag.data != tag.data; };
    while (!request.claims.empty()) {
        const auto claim = std::find_if(request.claims.begin(), request.claims.end(), differs);
        if (claim == request.claims.end()) return true;
        dismiss(request, claim->receiver->claimant, tag_differs(request.id, tag, claim->ask.tag));
    }
    settle(request);
    return false;
}

void SendStateMachine::dismiss(Request& request, const std::string& claimant, const Fault& why) {
    if (!request.fault_of(claimant)) request.quitters.emplace_back(claimant, why);
    refuse(request, why, [&](const std::string& each) { return each == claimant; });
}

// After a claimant has left. The request may be gone afterwards.
void SendStateMachine::settle(Request& request) {
    if (!request.claims.empty()) return;
    if (!request.quitters.empty()) {
        const auto& [claimant, why] = request.quitters.back();
        // A later claimant has lost no peer, so it is told what the arbiter tells it: that the offer was taken.
        if (request.winner.empty() && why.kind == "PeerLostError") request.winner = claimant;
        end(request, why);
    } else if (!request.transfer) {
        live_.erase(std::string(request.id));
    } else if (request.reports.empty()) {
        request.winner.clear();
    }
}

template <typename Predicate>
void SendStateMachine::refuse(Request& request, const Fault& why, Predicate chosen) {
    for (i64 n = length(request.claims) - 1; n >= 0; n--) {
        ReceiverConnection& receiver = *request.claims[n].receiver;
        if (!chosen(receiver.claimant)) continue;
        environment_.send(receiver.id, Failed{request.claims[n].ask.serial, why});
        remove_claim(request, receiver);
    }
}

void SendStateMachine::remove_claim(Request& request, ReceiverConnection& receiver) {
    erase_where(request.claims, [&](const Claim& claim) { return claim.receiver == &receiver; });
    receiver.num_claims--;
    if (receiver.packer) receiver.packer->drop(request.id);
}

void SendStateMachine::end(Request& request, MaybeFault failure) {
    if (!request.claims.empty()) {
        refuse(request, failure ? *failure : offer_taken(request.id), [](const std::string&) { return true; });
    }
    const auto remembered = failure ? std::make_shared<const Fault>(*failure) : nullptr;
    const bool names_peer = !request.transfer && !request.peers.empty();
    const auto peer = names_peer ? std::make_shared<const std::string>(request.peers.back().label) : nullptr;
    Outcome outcome{remembered, hash_of(request.winner), request.transfer != nullptr, peer};
    if (request.transfer && request.transfer->kept) {
        outcome.kept_until = request.transfer->began + request.readiness->terms().keep_s + settings_.timeout_s;
    }
    outcomes_.put(request.id, environment_.now(), std::move(outcome));
    if (const TransferPtr& transfer = request.transfer) {
        for (const auto& [rank, report] : request.reports) add_report(transfer->stats, rank, report);
        if (!failure) erase_where(request.peers, [](const Peer& each) { return !each.committed; });
        transfer->peers = std::move(request.peers);
        transfer->fault = std::move(failure);
        began_.erase(request.began);
        num_blocks_ -= request.readiness->num_blocks();
        environment_.end(transfer);
    }
    leases_.remove(request.id);
    live_.erase(live_.find(request.id));
}

std::string SendStateMachine::waiting_for(const Request& request) {
    if (!request.transfer) return "send()";
    if (!request.offered) return "the work queued on its stream";
    if (!request.offered->complete) return "advance()";
    Words ranks;
    if (request.claims.empty()) {
        for (const auto& [rank, report] : request.reports) ranks.push_back(rank);
        return ranks.empty() ? "a receiver" : text("more receivers than ranks ", listed(ranks));
    }
    for (const Claim& claim : request.claims) {
        if (!claim.ask.hold) ranks.push_back(claim.receiver->rank);
    }
    return ranks.empty() ? "a receiver that holds the offer" : text("the commit of receiving ranks ", listed(ranks));
}

}  // namespace kvferry
