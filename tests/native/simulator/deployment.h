// What a seed decides before anything runs: the ranks, their links, and the kind of trouble.
#pragma once

#include "random.h"

namespace kvferry::testing {

constexpr double kTimeoutS = 4;
constexpr i64 kMaxTokens = 8;
constexpr i64 kCellBytes = 4;

enum class Mood {
    kCalm,     // delays and stalls only: exactly one claimant is served
    kPolite,   // cancels too: no transfer needs a timeout
    kHostile,  // every fault
    kFrozen,   // peers of one rank freeze: its other peers are served all the same
    kBacklog,  // one slow link has more to move than fits in a timeout: all are served, in order
};
constexpr const char* kMoodNames[] = {"calm", "polite", "hostile", "frozen", "backlog"};

enum class Inlet {
    kCopier,  // the receiver's own, on mapped memory: shm and cuda_ipc
    kPuller,  // a device that reads the sender's memory: nixl
    kStream,  // the sender pushes: tcp
};

struct LinkKind {
    const char* name;
    Inlet inlet;
    bool staged, send_ring, receive_ring;
};

constexpr LinkKind kLinkKinds[] = {
    {"mapped", Inlet::kCopier, false, false, false},
    {"pulled", Inlet::kPuller, false, false, false},
    {"mapped ring", Inlet::kCopier, true, true, false},
    {"pulled from ring to ring", Inlet::kPuller, true, true, true},
    {"pushed", Inlet::kStream, true, false, false},
    {"pushed from a ring", Inlet::kStream, true, true, false},
    {"pushed into a ring", Inlet::kStream, true, false, true},
    {"pushed from ring to ring", Inlet::kStream, true, true, true},
};

struct Deployment {
    Mood mood = Mood::kCalm;
    i64 num_instances = 1;  // that send, each of `num_groups` DP groups of `group_size` ranks
    i64 num_groups = 1;
    i64 group_size = 1;
    Words claimant_sizes{1};
    i64 num_requests = 1;
    i64 max_transfers = 99;

    LinkKind link{};
    i64 chunk_bytes = 0;
    i64 max_chunks = 0;
    i64 send_slots = 0;
    i64 receive_slots = 0;
    i64 max_joined = 1;
    bool pulls_can_stop = true;
    bool checksums = false;
    bool python_plans = false;
    bool by_layer = false;

    double noise = 0;  // the chance that a message is dropped, and that it is repeated
    bool peers_lie = false;

    bool is_orderly() const { return mood == Mood::kBacklog; }
};

inline void draw_link(Deployment& drawn, Random& random) {
    drawn.link = kLinkKinds[random.below(std::size(kLinkKinds))];
    drawn.chunk_bytes = random.pick({7, 16, 16, 32, 64});
    drawn.max_chunks = random.pick({1, 2, 4, 8, 64});
    drawn.send_slots = random.pick({1, 2, 3, 6, 12});
    drawn.receive_slots = random.pick({1, 2, 3, 6, 12});
    drawn.max_joined = random.pick({1, 8});
    drawn.pulls_can_stop = drawn.mood == Mood::kFrozen || random.chance(0.5);
    drawn.checksums = !drawn.is_orderly() && random.chance(0.15);
    drawn.python_plans = !drawn.is_orderly() && random.chance(0.15);
    drawn.by_layer = random.chance(0.5);
}

inline Deployment draw_deployment(Random& random) {
    Deployment drawn;
    const i64 share = random.below(100);
    drawn.mood = share < 14   ? Mood::kCalm
                 : share < 40 ? Mood::kPolite
                 : share < 92 ? Mood::kHostile
                 : share < 98 ? Mood::kFrozen
                              : Mood::kBacklog;
    draw_link(drawn, random);
    if (drawn.mood == Mood::kBacklog) {
        drawn.num_requests = 10;
    } else if (drawn.mood == Mood::kFrozen) {
        const i64 num_peers = random.pick({2, 3, 4});
        drawn.num_requests = num_peers * random.pick({1, 2});
        if (random.chance(0.5)) {
            drawn.num_instances = num_peers;
        } else {
            drawn.claimant_sizes.assign(num_peers, 1);
        }
    } else {
        drawn.num_groups = random.pick({1, 1, 2});
        drawn.group_size = random.pick({1, 1, 2, 2, 2, 3});
        drawn.claimant_sizes = random.pick<Words>({{1}, {1}, {2}, {2}, {2}, {3}, {1, 1}, {1, 2}, {2, 2}});
        drawn.num_requests = random.pick({1, 1, 1, 1, 2});
    }
    if (drawn.mood == Mood::kHostile) {
        drawn.noise = random.pick({0.0, 0.0, 0.0, 0.01, 0.05});
        drawn.max_transfers = random.pick({1, 99, 99, 99});
    }
    return drawn;
}

}  // namespace kvferry::testing
