// The receiver's end of a staged link: brings in each chunk that the sender has packed, and scatters it.
// Used under the core's lock. Its jobs keep it alive.
#pragma once

#include <map>
#include <set>

#include "staging/pool_writes.h"
#include "staging/resources.h"
#include "staging/ring.h"

namespace kvferry {

// Memory of the sender that this rank may read, and the address by which its inlet does.
struct Window {
    Region remote;
    i64 local = 0;
    KV_FIELDS(remote, local)
};

class Unpacker : public RingUser, public std::enable_shared_from_this<Unpacker> {
public:
    struct Settings {
        MoverPtr inlet;
        Ring* ring;  // if null, the inlet also unpacks
        i64 max_chunks;
        i64 chunk_bytes;
        std::optional<std::vector<Window>> windows;  // absent if the inlet checks addresses itself, or uses none
    };

    Unpacker(Resources& resources, ConnectionId connection, Settings settings)
        : resources_(resources), connection_(connection), settings_(std::move(settings)) {}
    ~Unpacker() override {
        if (settings_.ring) settings_.ring->release_all(*this);
    }

    void expect(i64 number, PlanPtr plan, PoolWritesPtr writes, Done done);
    void forget(i64 number) { reads_.erase(number); }
    void close();

    // These throw Fault if the sender breaks the protocol.
    void packed(const Packed& message);
    void confirm(const Confirm& message);

    // Whether it waits for the bytes of a chunk that was announced.
    bool awaits_bytes() const { return num_borrowed_ > 0; }
    i64 num_unpacked() const { return num_unpacked_; }

    void resume() override;
    bool can_give_back() const override { return settings_.inlet->always_cancels(); }
    void give_back_if_stalled() override;

private:
    struct Read {
        PlanPtr plan;
        PoolWritesPtr writes;
        Done done;
        i64 announced = 0;
        i64 arrived = 0;
        std::map<i64, i64> owed;  // sizes by offset, of chunks that must come again
    };

    struct Chunk {
        Packed message;
        i64 source = 0;
        i64 slot = 0;
        bool released = false;
        bool unpacking = false;
    };
    using ChunkPtr = std::shared_ptr<Chunk>;

    i64 locate(const Packed& message) const;
    void fill_slot(const ChunkPtr& chunk);
    void landed(const ChunkPtr& chunk, bool given_up, const MaybeFault& failure);
    void unpack(const MoverPtr& mover, const ChunkPtr& chunk, i64 source);
    void unpacked(Chunk& chunk, const MaybeFault& failure);
    void count(const Packed& message, bool intact);
    void release(Chunk& chunk, bool again = false);
    void retire(Chunk& chunk);

    Resources& resources_;
    const ConnectionId connection_;
    const Settings settings_;
    std::map<i64, Read> reads_;
    std::deque<ChunkPtr> announced_;
    std::map<i64, JobPtr> landing_;        // by tag: on their way into a slot
    std::map<i64, ChunkPtr> unconfirmed_;  // by tag
    std::set<i64> spoilt_;                 // tags of chunks that were not intact, and are still being unpacked
    i64 next_tag_ = 0;
    i64 num_borrowed_ = 0;
    i64 num_unpacked_ = 0;
    i64 inlet_activity_ = -1;
    double inlet_quiet_since_ = 0;
};

}  // namespace kvferry
