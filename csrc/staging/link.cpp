#include "staging/link.h"

namespace kvferry {
namespace {

bool changed(i64& known, i64 current) { return std::exchange(known, current) != current; }

}  // namespace

Link::Link(Resources& resources, ConnectionId connection, Settings settings)
    : resources_(resources),
      connection_(connection),
      backend_(settings.backend),
      transport_(settings.transport),
      staged_(settings.staged),
      inlet_(settings.chunks.inlet),
      unpacker_(std::make_shared<Unpacker>(resources, connection, std::move(settings.chunks))) {}

i64 Link::read(const std::string& request, const PlanPtr& plan, const PoolWritesPtr& writes, Done done) {
    const i64 number = next_number_++;
    if (staged_) {
        Gather gather{request, number, false, source_half(*plan)};
        unpacker_->expect(number, plan, writes, std::move(done));
        resources_.environment.send(connection_, std::move(gather));
    } else {
        auto ended = [mapping_in_use = unpacker_, &environment = resources_.environment, connection = connection_,
                      done](const MaybeFault& failure) {
            const bool link_broke = failure && failure->kind == "PeerLostError";
            if (link_broke) environment.disconnect(connection, *failure);  // so that the next request gets a new one
            done(failure);
        };
        writes->start(inlet_, Copy{plan, 0, plan->nbytes}, {}, ended);
    }
    return number;
}

i64 Link::verify(const std::string& request, const PlanPtr& plan, Done done) {
    const i64 number = next_number_++;
    auto sum = resources_.checksums.start(destination_half(*plan), [this, number](i64 crc, const MaybeFault& failure) {
        checks_.at(number).ours = crc;
        compare(number, failure);
    });
    resources_.environment.send(connection_, Gather{request, number, true, source_half(*plan)});
    checks_.emplace(number, Check{plan->nbytes, std::move(done), std::move(sum), {}, {}});
    return number;
}

void Link::forget(i64 number) {
    unpacker_->forget(number);
    checks_.erase(number);
}

void Link::packed(const Packed& message) {
    if (!staged_) throw fault("ProtocolError", "the sender packed a chunk on a link that is not staged");
    unpacker_->packed(message);
}

void Link::confirm(const Confirm& message) { unpacker_->confirm(message); }

void Link::digest(const Digest& message) {
    Check* check = lookup(checks_, message.read);
    if (!check) return;
    check->theirs = message.crc;
    compare(message.read, {});
}

void Link::tick(double elapsed_s) {
    // The inlet may be the copier, which other links keep busy too.
    const bool inlet_moved = changed(inlet_activity_, inlet_->activity()) && (!staged_ || unpacker_->awaits_bytes());
    const bool unpacked = changed(num_unpacked_, unpacker_->num_unpacked());
    const bool summed = changed(sum_activity_, resources_.checksums.activity()) && !checks_.empty();
    moved_ = inlet_moved || unpacked || summed;
    if (inlet_moved || unpacked) {
        starved_s_ = 0;
    } else if (unpacker_->awaits_bytes()) {
        starved_s_ += elapsed_s;
    }
    if (starved_s_ <= resources_.timeout_s) return;
    resources_.environment.disconnect(connection_, fault("BackendError", "no chunk has arrived by ", transport_,
                                                         " for ", resources_.timeout_s, " s"));
}

std::weak_ptr<void> Link::close() {
    checks_.clear();
    unpacker_->close();
    if (inlet_ != resources_.copier) inlet_->close();
    return unpacker_;
}

void Link::compare(i64 number, const MaybeFault& failure) {
    const Check& waiting = checks_.at(number);
    if (!failure && !(waiting.ours && waiting.theirs)) return;
    const Check check = std::move(checks_.extract(number).mapped());
    if (!failure && check.ours != check.theirs) {
        check.done(fault("ChecksumError", "the CRC-32 of ", check.nbytes, " bytes differs"));
    } else {
        check.done(failure);
    }
}

}  // namespace kvferry
