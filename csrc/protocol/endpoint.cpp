#include "protocol/endpoint.h"

namespace kvferry {
namespace {

constexpr double kLongestTickS = 1;  // beyond it this rank was the frozen one, which says nothing of its links

constexpr i64 kMaxIdBytes = 2048;  // 512 characters
constexpr i64 kMaxTagBytes = 256;

// For the messages whose id is remembered.
void check_id(const std::string& id) {
    if (length(id) > kMaxIdBytes) throw fault("ProtocolError", "malformed message: its id is too long");
}

Fault out_of_turn(const char* who, const Message& message) {
    return fault("ProtocolError", who, " sent ", kMessageNames[message.index()], " out of turn");
}

}  // namespace

Endpoint::Endpoint(Environment& environment, EndpointSettings settings, MoverPtr copier, Region sum_buffer)
    : environment_(environment),
      settings_(std::move(settings)),
      resources_{environment, settings_.layout, copier, Checksums(copier, sum_buffer), settings_.timeout_s},
      sender_(environment,
              {settings_.rank, settings_.timeout_s, settings_.max_transfers, settings_.arbiter, settings_.sole_group}),
      receiver_(environment, {settings_.rank, settings_.timeout_s, settings_.max_transfers}),
      ticked_at_(0) {
    add_mover(std::move(copier));
}

i64 Endpoint::add_mover(MoverPtr mover) {
    movers_[next_mover_] = std::move(mover);
    return next_mover_++;
}

MoverPtr Endpoint::mover(i64 number) const {
    const MoverPtr* found = lookup(movers_, number);
    if (!found) throw link_closed();
    return *found;
}

void Endpoint::close_mover(i64 number) {
    if (number == kCopier || !movers_.count(number)) return;
    movers_.at(number)->close();
    movers_.erase(number);
}

i64 Endpoint::add_ring(i64 address, i64 num_slots, i64 slot_bytes) {
    rings_.emplace_back(address, num_slots, slot_bytes);
    return length(rings_) - 1;
}

void Endpoint::add_receiver(ConnectionId connection, ReceiverInfo info) {
    receivers_.emplace(connection, ReceiverConnection{std::move(info), connection, nullptr});
}

void Endpoint::add_sender(ConnectionId connection, SenderInfo info) {
    const auto sender = std::make_shared<SenderConnection>(SenderConnection{std::move(info), connection, nullptr});
    senders_.emplace(connection, sender);
    receiver_.meet(*sender);
}

bool Endpoint::set_outlet(ConnectionId connection, std::optional<ChunkSpec> spec) {
    ReceiverConnection* receiver = lookup(receivers_, connection);
    if (!receiver) return false;
    if (const auto old = std::exchange(receiver->packer, nullptr)) old->close();
    if (!spec) return true;
    const Packer::Settings settings{spec->mover ? mover(*spec->mover) : nullptr,
                                    spec->ring ? &ring(*spec->ring) : nullptr, spec->max_chunks,
                                    fitted_chunk_bytes(*spec)};
    receiver->packer = std::make_shared<Packer>(resources_, connection, settings);
    return true;
}

bool Endpoint::open_link(ConnectionId connection, LinkSpec spec) {
    const SenderPtr* sender = lookup(senders_, connection);
    if (!sender || (*sender)->link) return false;
    const ChunkSpec& chunks = spec.chunks;
    const Unpacker::Settings settings{mover(chunks.mover.value()), chunks.ring ? &ring(*chunks.ring) : nullptr,
                                      chunks.max_chunks, fitted_chunk_bytes(chunks), std::move(spec.windows)};
    (*sender)->link = std::make_unique<Link>(resources_, connection,
                                             Link::Settings{spec.backend, spec.transport, spec.staged, settings});
    return true;
}

// A route that has a fault may lack members. Any other is whole, or else refused.
bool Endpoint::add_route(std::string instance, RouteSpec spec, bool keep) {
    const auto route = std::make_shared<Route>();
    for (auto& [connection, target] : std::exchange(spec.members, {})) {
        const SenderPtr* sender = lookup(senders_, connection);
        if (!sender && (keep || !spec.fault)) return false;
        if (!sender) continue;
        route->members.push_back({*sender, std::nullopt});
        if (target) route->members.back().target.emplace(std::move(*target));
    }
    route->spec = std::move(spec);
    receiver_.add_route(instance, route, keep);
    return true;
}

void Endpoint::handle(ConnectionId connection, Message& message) {
    if (ReceiverConnection* receiver = lookup(receivers_, connection)) return handle_receiver(*receiver, message);
    if (const SenderPtr* sender = lookup(senders_, connection)) return handle_sender(**sender, message);
    throw out_of_turn("a peer", message);
}

void Endpoint::handle_receiver(ReceiverConnection& receiver, Message& message) {
    if (auto* ask = std::get_if<Ask>(&message)) {
        check_id(ask->id);
        if (length(ask->tag.data) > kMaxTagBytes)
            throw fault("ProtocolError", "malformed message: its tag is too long");
        sender_.ask(receiver, *ask);
    } else if (auto* commit = std::get_if<Commit>(&message)) {
        if (commit->report.nbytes && !std::exchange(receiver.announced, true)) {
            const Report& report = commit->report;
            environment_.emit(event::Log{event::Log::kInfo, text(receiver.name, " reads by ", report.backend, " (",
                                                                 report.transport, "), planner ", report.planner)});
        }
        sender_.commit(receiver, *commit);
    } else if (auto* gather = std::get_if<Gather>(&message); gather && receiver.packer) {
        if (sender_.serves(receiver, gather->id)) receiver.packer->gather(*gather);
    } else if (auto* release = std::get_if<Release>(&message); release && receiver.packer) {
        receiver.packer->release(*release);
    } else if (auto* abort = std::get_if<Abort>(&message)) {
        check_id(abort->id);
        sender_.abort(receiver, *abort);
    } else if (auto* withdraw = std::get_if<Withdraw>(&message)) {
        sender_.withdraw(receiver, withdraw->id);
    } else if (auto* renew = std::get_if<Renew>(&message)) {
        for (const std::string& id : renew->ids) sender_.renew(receiver, id);
    } else {
        throw out_of_turn("the receiver", message);
    }
}

void Endpoint::handle_sender(SenderConnection& sender, Message& message) {
    if (auto* blocks = std::get_if<Blocks>(&message)) {
        receiver_.blocks(sender.id, *blocks);
    } else if (auto* offer = std::get_if<Offer>(&message)) {
        receiver_.offered(sender.id, *offer);
    } else if (auto* held = std::get_if<Held>(&message)) {
        receiver_.held(sender.id, *held);
    } else if (auto* failed = std::get_if<Failed>(&message)) {
        receiver_.failed(sender.id, *failed);
    } else if (auto* packed = std::get_if<Packed>(&message); packed && sender.link) {
        sender.link->packed(*packed);
    } else if (auto* confirm = std::get_if<Confirm>(&message); confirm && sender.link) {
        sender.link->confirm(*confirm);
    } else if (auto* digest = std::get_if<Digest>(&message); digest && sender.link) {
        sender.link->digest(*digest);
    } else if (auto* draining = std::get_if<Draining>(&message)) {
        receiver_.turned_away(sender, *draining);
    } else {
        throw out_of_turn("the sender", message);
    }
}

// If it runs out of memory, it can be called again.
void Endpoint::lose(ConnectionId connection, const Fault& why, bool idle) {
    std::weak_ptr<void>& in_use = closing_links_[connection];
    if (ReceiverConnection* receiver = lookup(receivers_, connection)) {
        if (receiver->packer) in_use = receiver->packer;
        set_outlet(connection, std::nullopt);
        sender_.lose(*receiver, why, idle);
        receivers_.erase(connection);
    } else if (const SenderPtr* sender = lookup(senders_, connection)) {
        receiver_.lose(connection, why);
        if (const std::unique_ptr<Link> link = std::move((*sender)->link)) in_use = link->close();
        senders_.erase(connection);
    }
}

void Endpoint::drain() {
    sender_.drain();
    receiver_.drain();
}

void Endpoint::settle() {
    sender_.publish_advanced();
    for (Ring& each : rings_) each.serve();
    for (auto link = closing_links_.begin(); link != closing_links_.end();) {
        const bool released = link->second.expired();
        if (released) environment_.emit(event::Released{link->first});
        link = released ? closing_links_.erase(link) : std::next(link);
    }
}

void Endpoint::tick() {
    const double now = environment_.now();
    const double elapsed_s = std::min(now - std::exchange(ticked_at_, now), kLongestTickS);
    bool links_moved = false;
    for (const auto& [connection, sender] : senders_) {
        if (!sender->link) continue;
        sender->link->tick(elapsed_s);
        links_moved |= sender->link->moved();
    }
    for (Ring& each : rings_) each.tick();
    sender_.tick();
    receiver_.tick(links_moved);
}

Description Endpoint::describe() const {
    Description description{sender_.describe(), receiver_.describe(), {}, {}};
    for (const auto& [connection, sender] : senders_) {
        description.senders.emplace_back(sender->name, std::nullopt);
        if (sender->link) description.senders.back().second = sender->link->backend();
    }
    for (const auto& [connection, receiver] : receivers_) description.receivers.push_back(receiver.name);
    return description;
}

void Endpoint::close_movers() {
    for (const auto& [number, each] : movers_) each->close();
}

// A Python backend may bring a ring of its own, whose slots are smaller than a chunk.
i64 Endpoint::fitted_chunk_bytes(const ChunkSpec& spec) {
    return spec.ring ? std::min(spec.chunk_bytes, ring(*spec.ring).slot_bytes()) : spec.chunk_bytes;
}

}  // namespace kvferry
