// Wire protocol 2. docs/contributing.md has the order of the messages, and how a later release may add to them.
#pragma once

#include <variant>

#include "planning/plan.h"

namespace kvferry {

// Either way. The first goes out at once, so that the peer learns how often it must beat.
struct Beat {
    double heartbeat_s = 0;
    KV_FIELDS(heartbeat_s)
};

// Either way, last. An idle receiver is still alive, so the requests of its DP group go on.
struct Bye {
    Fault fault;
    bool idle = false;
    KV_FIELDS(fault, idle)
};

// Either way: a message of kvferry/transfer/control/messages.py, which the core passes on unread.
struct Control {
    Blob body;
    KV_FIELDS(body)
};

// `serial` names this `receive` in the answers. With `hold`, it claims the request but wants no offer yet.
// Without, `tag` must equal the send's.
struct Ask {
    std::string id;
    i64 serial = 0;
    bool hold = false;
    bool wants_blocks = false;
    Blob tag;
    KV_FIELDS(id, serial, hold, wants_blocks, tag)
};

// More of a block table, from block `first` on. It precedes the Offer that needs it.
struct Blocks {
    i64 serial = 0;
    i64 group = 0;
    i64 first = 0;
    Words slots;
    KV_FIELDS(serial, group, first, slots)
};

// The first `num_tokens` tokens are ready in the sender's layers from `first` to `last`.
struct Ready {
    i64 first = 0;
    i64 last = 0;
    i64 num_tokens = 0;
    KV_FIELDS(first, last, num_tokens)
};

// All that the sender has ready. `excluded` numbers the sender's views.
// `lengths` is by the sender's group, and counts only for those with a length of their own.
// With `commit_last`, the receiver needs Held from every rank, read or not, and commits to this one only once it has
// all the others'. So this rank's send is the last of its DP group to be DONE.
struct Offer {
    i64 serial = 0;
    i64 num_tokens = 0;
    bool complete = false;
    std::vector<Ready> ready;
    Words excluded;
    Blob aux;
    Words lengths;
    bool commit_last = false;
    KV_FIELDS(serial, num_tokens, complete, ready, excluded, aux, lengths, commit_last)
};

// What a receiver read from one sender, for the sender's statistics.
struct Report {
    i64 nbytes = 0;
    i64 fragments = 0;
    std::string backend, transport, planner;
    double plan_s = 0;
    double copy_s = 0;
    double staging_s = 0;  // the part of `copy_s` in which none of the request's bytes moved
    KV_FIELDS(nbytes, fragments, backend, transport, planner, plan_s, copy_s, staging_s)
};

struct Commit {
    std::string id;
    i64 serial = 0;
    bool confirm = false;
    Report report;
    KV_FIELDS(id, serial, confirm, report)
};

// The sender held the blocks from its first offer until the commit.
struct Held {
    i64 serial = 0;
    KV_FIELDS(serial)
};

struct Failed {
    i64 serial = 0;
    Fault fault;
    KV_FIELDS(serial, fault)
};

// The receiver's transfer has failed, so the sender's does too.
struct Abort {
    std::string id;
    Fault fault;
    KV_FIELDS(id, fault)
};

// The receiver takes its Ask back, and the sender's transfer goes on.
struct Withdraw {
    std::string id;
    KV_FIELDS(id)
};

struct Renew {
    std::vector<std::string> ids;
    KV_FIELDS(ids)
};

// The source half of a plan. The sender packs it in chunks or, with `checksum`, answers with its Digest.
struct Gather {
    std::string id;
    i64 read = 0;
    bool checksum = false;
    std::vector<Part> parts;
    KV_FIELDS(id, read, checksum, parts)
};

// Bytes of a read, from `begin` on. Tags count a link's chunks, so a lost message shows. The sender may take a
// revocable chunk's slot back, so its bytes count only once a Confirm has answered its Release.
struct Packed {
    i64 read = 0;
    i64 tag = 0;
    i64 begin = 0;
    i64 nbytes = 0;
    i64 address = 0;
    bool revocable = false;
    KV_FIELDS(read, tag, begin, nbytes, address, revocable)
};

// The receiver is done with a chunk. With `again`, it gave up waiting for the bytes, and wants them packed anew.
struct Release {
    i64 tag = 0;
    bool again = false;
    KV_FIELDS(tag, again)
};

// A chunk that was not `intact` is packed anew.
struct Confirm {
    i64 tag = 0;
    bool intact = false;
    KV_FIELDS(tag, intact)
};

struct Digest {
    i64 read = 0;
    i64 crc = 0;
    KV_FIELDS(read, crc)
};

// The sender does not have the request, and takes no new ones. Unlike Failed, it leaves other DP groups in the running.
struct Draining {
    i64 serial = 0;
    KV_FIELDS(serial)
};

// A message's place here is its type on the wire. Those after the first `kNumRequired` are numbered from 128, and a
// peer that does not know one ignores it.
constexpr size_t kNumRequired = 17;
using Message = std::variant<Beat, Bye, Control, Ask, Blocks, Offer, Commit, Held, Failed, Abort, Withdraw, Renew,
                             Gather, Packed, Release, Confirm, Digest, Draining>;

constexpr const char* kMessageNames[] = {"Beat",   "Bye",    "Control", "Ask",     "Blocks",   "Offer",
                                         "Commit", "Held",   "Failed",  "Abort",   "Withdraw", "Renew",
                                         "Gather", "Packed", "Release", "Confirm", "Digest",   "Draining"};
static_assert(std::size(kMessageNames) == std::variant_size_v<Message>);

}  // namespace kvferry
