#include "staging/unpacker.h"

namespace kvferry {
namespace {

constexpr double kInletPatienceS = 0.5;  // longer than TCP takes to repeat a lost packet

Fault unasked() { return fault("ProtocolError", "the sender packed more than it was asked for"); }

ChunkLabel label_of(const Packed& message) { return {message.read, message.tag, message.nbytes}; }

}  // namespace

void Unpacker::expect(i64 number, PlanPtr plan, PoolWritesPtr writes, Done done) {
    reads_.emplace(number, Read{std::move(plan), std::move(writes), std::move(done), 0, 0, {}});
    settings_.inlet->expect_jobs();
}

void Unpacker::close() {
    if (settings_.ring) settings_.ring->forget(*this);
    announced_.clear();
    reads_.clear();
    for (const auto& [tag, job] : landing_) settings_.inlet->cancel(job);
}

void Unpacker::packed(const Packed& message) {
    if (message.tag < next_tag_) return;
    if (message.tag != next_tag_) throw fault("ProtocolError", "the sender's chunk ", next_tag_, " went missing");
    const bool fits = 0 < message.nbytes && message.nbytes <= settings_.chunk_bytes;
    if (!fits || num_borrowed_ >= settings_.max_chunks) throw unasked();
    if (Read* read = lookup(reads_, message.read)) {
        const i64* owed = lookup(read->owed, message.begin);
        if (owed && *owed == message.nbytes) {
            read->owed.erase(message.begin);
        } else if (message.begin == read->announced && message.nbytes <= read->plan->nbytes - read->announced) {
            read->announced += message.nbytes;
        } else {
            throw unasked();
        }
    }
    announced_.push_back(std::make_shared<Chunk>(Chunk{message, locate(message)}));
    next_tag_++;
    num_borrowed_++;
    resume();
}

void Unpacker::confirm(const Confirm& message) {
    auto found = unconfirmed_.find(message.tag);
    if (found == unconfirmed_.end()) return;
    const ChunkPtr chunk = found->second;
    unconfirmed_.erase(found);
    if (!message.intact && chunk->unpacking) spoilt_.insert(message.tag);
    if (!message.intact || !chunk->unpacking) count(chunk->message, message.intact);
}

// While spoilt bytes are being unpacked, nothing is begun, so that their repeat cannot overtake them.
void Unpacker::resume() {
    while (!announced_.empty() && spoilt_.empty()) {
        const std::optional<Slot> slot = settings_.ring ? settings_.ring->acquire(*this) : Slot{};
        if (!slot) return;
        const ChunkPtr chunk = announced_.front();
        announced_.pop_front();
        chunk->slot = slot->address;
        if (settings_.ring) {
            fill_slot(chunk);
        } else if (reads_.count(chunk->message.read)) {
            unpack(settings_.inlet, chunk, chunk->source);
        } else {
            settings_.inlet->discard(label_of(chunk->message));
            release(*chunk);
        }
    }
}

void Unpacker::give_back_if_stalled() {
    if (!can_give_back()) return;
    const double now = resources_.environment.now();
    const i64 activity = settings_.inlet->activity();
    if (activity != inlet_activity_) inlet_quiet_since_ = now;
    inlet_activity_ = activity;
    if (now - inlet_quiet_since_ < kInletPatienceS) return;
    for (const auto& [tag, job] : landing_) settings_.inlet->cancel(job);
}

i64 Unpacker::locate(const Packed& message) const {
    if (!settings_.windows) return message.address;
    for (const auto& [remote, local] : *settings_.windows) {
        if (message.address >= remote.address && message.address - remote.address <= remote.nbytes - message.nbytes) {
            return local + (message.address - remote.address);
        }
    }
    throw fault("ProtocolError", "the sender named ", message.nbytes, " bytes outside the memory that it shares");
}

// The slot stays taken until the inlet has let go of it, whatever becomes of the request or the link.
void Unpacker::fill_slot(const ChunkPtr& chunk) {
    const Copy copy{nullptr, 0, chunk->message.nbytes, chunk->source, chunk->slot};
    const Read* read = lookup(reads_, chunk->message.read);
    const PoolWritesPtr writes = read ? read->writes : nullptr;
    const JobPtr job =
        make_job(copy, label_of(chunk->message), [self = shared_from_this(), chunk, writes](const MaybeFault& failure) {
            const JobPtr ended = self->landing_.extract(chunk->message.tag).mapped();
            if (writes) writes->end_job(ended->queued_until);
            self->landed(chunk, ended->cancelled, failure);
        });
    if (landing_.empty()) inlet_activity_ = -1;
    landing_[chunk->message.tag] = job;
    if (writes) writes->begin_job();
    settings_.inlet->start(job);
}

void Unpacker::landed(const ChunkPtr& chunk, bool given_up, const MaybeFault& failure) {
    if (failure) {
        resources_.environment.disconnect(connection_, *failure);
    } else if (given_up) {
        release(*chunk, true);
        count(chunk->message, false);
    } else if (reads_.count(chunk->message.read)) {
        settings_.ring->secure(chunk->slot);
        release(*chunk);
        return unpack(resources_.copier, chunk, chunk->slot);
    }
    retire(*chunk);
}

void Unpacker::unpack(const MoverPtr& mover, const ChunkPtr& chunk, i64 source) {
    const Packed& message = chunk->message;
    const Read& read = reads_.at(message.read);
    const Copy copy{read.plan, message.begin, message.begin + message.nbytes, source, 0};
    if (message.revocable) unconfirmed_[message.tag] = chunk;
    chunk->unpacking = true;
    read.writes->start(mover, copy, label_of(message), [self = shared_from_this(), chunk](const MaybeFault& failure) {
        self->unpacked(*chunk, failure);
    });
}

void Unpacker::unpacked(Chunk& chunk, const MaybeFault& failure) {
    chunk.unpacking = false;
    retire(chunk);
    if (failure) {
        forget(chunk.message.read);  // so that no Confirm makes the chunk count
        return resources_.environment.disconnect(connection_, *failure);
    }
    if (spoilt_.erase(chunk.message.tag)) return resume();
    if (!reads_.count(chunk.message.read)) return;
    num_unpacked_++;
    if (!unconfirmed_.count(chunk.message.tag)) count(chunk.message, true);
}

void Unpacker::count(const Packed& message, bool intact) {
    Read* read = lookup(reads_, message.read);
    if (!read) return;
    if (!intact) {
        read->owed[message.begin] = message.nbytes;
        return;
    }
    read->arrived += message.nbytes;
    if (read->arrived < read->plan->nbytes) return;
    const Done done = std::move(read->done);
    reads_.erase(message.read);
    done({});
}

void Unpacker::release(Chunk& chunk, bool again) {
    if (std::exchange(chunk.released, true)) return;
    num_borrowed_--;
    resources_.environment.send(connection_, Release{chunk.message.tag, again});
}

void Unpacker::retire(Chunk& chunk) {
    release(chunk);
    if (settings_.ring) settings_.ring->release(chunk.slot);
}

}  // namespace kvferry
