#include "staging/packer.h"

namespace kvferry {
namespace {

constexpr i64 kMaxReads = 1 << 22;
constexpr double kLeastPatienceS = 0.25;

}  // namespace

void Packer::gather(Gather& message) {
    if (std::max<i64>(num_reads_, queue_.size()) >= kMaxReads) {
        throw fault("ProtocolError", "the receiver has too many reads open");
    }
    auto read = std::make_shared<Read>();
    read->number = message.read;
    read->plan = checked_source_plan(std::move(message.parts), resources_.layout.regions);
    reads_[message.id].push_back(read);
    num_reads_++;
    if (!message.checksum) {
        queue_.push(read, read->plan->nbytes <= kSmallBytes);
        resume();
        return;
    }
    read->sum =
        resources_.checksums.start(read->plan, [this, number = read->number](i64 crc, const MaybeFault& failure) {
            if (failure) return resources_.environment.disconnect(connection_, *failure);
            resources_.environment.send(connection_, Digest{number, crc});
        });
}

void Packer::release(const Release& message) {
    auto lent = lent_.find(message.tag);
    if (lent == lent_.end()) return;
    const ChunkPtr chunk = lent->second;
    lent_.erase(lent);
    // A slow link is given twice the time that it has lately needed, so that it is not taken for a frozen one again.
    const double now = resources_.environment.now();
    patience_s_ = std::max(2 * (now - waiting_since_), 0.9 * patience_s_);
    waiting_since_ = now;
    window_.adapt(chunk->span.nbytes(), now - chunk->began_at);
    if (chunk->slot.revocable && !message.again) {
        resources_.environment.send(connection_, Confirm{message.tag, !chunk->revoked});
    }
    if (chunk->revoked || message.again) owed_.push_back(chunk->span);
    if (chunk->job && (message.again || !settings_.ring)) settings_.outlet->cancel(chunk->job);
    free(*chunk);
    resume();
}

void Packer::drop(const std::string& request) {
    auto found = reads_.find(request);
    if (found == reads_.end()) return;
    for (const ReadPtr& read : found->second) {
        read->plan = nullptr;
        read->sum = nullptr;
    }
    num_reads_ -= length(found->second);
    reads_.erase(found);
    for (const ChunkPtr& chunk : packing_) {
        if (chunk->job && !chunk->span.read->plan) resources_.copier->cancel(chunk->job);
    }
    for (const auto& [tag, chunk] : lent_) {
        if (chunk->job && !chunk->span.read->plan && !settings_.ring) settings_.outlet->cancel(chunk->job);
    }
}

void Packer::close() {
    closed_ = true;
    if (settings_.ring) settings_.ring->forget(*this);
    while (!reads_.empty()) drop(std::string(reads_.begin()->first));
    for (const auto& [tag, chunk] : lent_) free(*chunk);
    lent_.clear();
    resume();
}

// Lends the chunks that are packed, in order, and starts on more.
void Packer::resume() {
    while (true) {
        while (!packing_.empty() && packing_.front()->packed) {
            const ChunkPtr chunk = packing_.front();
            packing_.pop_front();
            if (chunk->span.read->plan) {
                lend(chunk);
            } else {
                free(*chunk);
            }
        }
        if (closed_ || !has_work()) return;
        if (!has_room()) return window_.pause(resources_.copier->max_joined());
        const std::optional<Slot> slot = settings_.ring ? settings_.ring->acquire(*this) : Slot{};
        if (!slot) return window_.pause(resources_.copier->max_joined());
        pack(std::make_shared<Chunk>(Chunk{next_span(), *slot, resources_.environment.now(), nullptr}));
    }
}

void Packer::give_back_if_stalled() {
    if (resources_.environment.now() - waiting_since_ < std::max(kLeastPatienceS, patience_s_)) return;
    for (const auto& [tag, chunk] : lent_) {
        if (!chunk->slot.revocable || chunk->revoked) continue;
        chunk->revoked = true;
        settings_.ring->release(chunk->slot.address);
    }
}

// Passes over what belongs to dropped requests.
bool Packer::has_work() {
    while (!owed_.empty() && !owed_.front().read->plan) owed_.pop_front();
    while (!queue_.empty() && !queue_.front()->plan) queue_.served(0, true);
    return !owed_.empty() || !queue_.empty();
}

bool Packer::has_room() const {
    const i64 num_chunks = length(packing_) + length(lent_);
    return num_chunks < settings_.max_chunks && window_.has_room();
}

Packer::Span Packer::next_span() {
    if (!owed_.empty()) {
        const Span span = owed_.front();
        owed_.pop_front();
        return span;
    }
    const ReadPtr read = queue_.front();
    const Span span{read, read->at, std::min(read->at + settings_.chunk_bytes, read->plan->nbytes)};
    read->at = span.end;
    queue_.served(span.nbytes(), span.end == read->plan->nbytes);
    return span;
}

void Packer::pack(const ChunkPtr& chunk) {
    const Span& span = chunk->span;
    window_.add(span.nbytes());
    packing_.push_back(chunk);
    chunk->packed = !settings_.ring;
    if (chunk->packed) return;
    const Copy copy{span.read->plan, span.begin, span.end, 0, chunk->slot.address};
    chunk->job = make_job(copy, {}, [self = shared_from_this(), chunk](const MaybeFault& failure) {
        chunk->job = nullptr;
        chunk->packed = true;
        if (failure) {
            self->resources_.environment.disconnect(self->connection_, *failure);
            self->close();
        } else {
            self->resume();
        }
    });
    resources_.copier->start(chunk->job);
}

void Packer::lend(const ChunkPtr& chunk) {
    Environment& environment = resources_.environment;
    const Span& span = chunk->span;
    const i64 nbytes = span.nbytes();
    const Packed packed{span.read->number, next_tag_++, span.begin, nbytes, chunk->slot.address, chunk->slot.revocable};
    if (lent_.empty()) waiting_since_ = environment.now();
    lent_[packed.tag] = chunk;
    if (!settings_.outlet) return environment.send(connection_, packed);

    const Copy copy =
        settings_.ring ? Copy{nullptr, 0, nbytes, packed.address, 0} : Copy{span.read->plan, span.begin, span.end};
    const ChunkLabel label{packed.read, packed.tag, nbytes};
    chunk->job = make_job(copy, label, [&environment, connection = connection_, chunk](const MaybeFault& failure) {
        chunk->job = nullptr;
        if (failure) environment.disconnect(connection, *failure);
    });
    settings_.outlet->start(chunk->job);
    settings_.outlet->once_started(
        [&environment, connection = connection_, packed] { environment.send(connection, packed); });
}

void Packer::free(Chunk& chunk) {
    window_.remove(chunk.span.nbytes());
    if (settings_.ring && !chunk.revoked) settings_.ring->release(chunk.slot.address);
}

}  // namespace kvferry
