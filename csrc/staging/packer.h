// The sender's end of a link: packs what the receiver asks for, a chunk at a time. Used under the core's lock.
//
// A job may go on reading a request's blocks after `drop`. That is harmless, since the commit is then refused.
#pragma once

#include <map>

#include "copy/work_queue.h"
#include "staging/resources.h"
#include "staging/ring.h"
#include "staging/send_window.h"

namespace kvferry {

class Packer : public RingUser, public std::enable_shared_from_this<Packer> {
public:
    struct Settings {
        MoverPtr outlet;  // pushes each chunk; null if the receiver pulls
        Ring* ring;       // if null, the outlet also packs
        i64 max_chunks;
        i64 chunk_bytes;
    };

    Packer(Resources& resources, ConnectionId connection, Settings settings)
        : resources_(resources),
          connection_(connection),
          settings_(std::move(settings)),
          window_(settings_.chunk_bytes, resources.copier->jitter_s()) {}
    ~Packer() override {
        if (settings_.ring) settings_.ring->release_all(*this);
    }

    // Throws Fault if the receiver asks for what it may not have.
    void gather(Gather& message);
    void release(const Release& message);
    void drop(const std::string& request);
    void close();

    void resume() override;
    bool can_give_back() const override { return true; }
    void give_back_if_stalled() override;

private:
    struct Read {
        i64 number;
        PlanPtr plan;  // null once its request is dropped
        i64 at = 0;
        std::shared_ptr<Checksums::Sum> sum;
    };
    using ReadPtr = std::shared_ptr<Read>;

    struct Span {
        ReadPtr read;
        i64 begin, end;

        i64 nbytes() const { return end - begin; }
    };

    struct Chunk {
        Span span;
        Slot slot;
        double began_at;
        JobPtr job;  // while it is being packed or pushed
        bool packed = false;
        bool revoked = false;
    };
    using ChunkPtr = std::shared_ptr<Chunk>;

    bool has_work();
    bool has_room() const;
    Span next_span();
    void pack(const ChunkPtr& chunk);
    void lend(const ChunkPtr& chunk);
    void free(Chunk& chunk);

    Resources& resources_;
    const ConnectionId connection_;
    const Settings settings_;
    SendWindow window_;
    std::map<std::string, std::vector<ReadPtr>> reads_;  // by request
    i64 num_reads_ = 0;
    WorkQueue<ReadPtr> queue_;
    std::deque<Span> owed_;  // to be packed again
    std::deque<ChunkPtr> packing_;
    std::map<i64, ChunkPtr> lent_;  // by tag, until the receiver releases it
    i64 next_tag_ = 0;
    double waiting_since_ = 0;  // for the receiver's next Release
    double patience_s_ = 0;
    bool closed_ = false;
};

}  // namespace kvferry
