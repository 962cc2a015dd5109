// What one `receive` wants, and which pieces of it one sender's offers make available.
#pragma once

#include "protocol/route.h"

namespace kvferry {

struct Wanted {
    TokenRange range;
    Words excluded;
    Tables tables;
    Words lengths;  // by group, for those that have their own
    Blob tag;
    KV_FIELDS(range, excluded, tables, lengths, tag)

    // The tokens that are wanted in group `n`. One with a length of its own comes whole.
    TokenRange range_in(const Layout& layout, i64 n) const;

    // Cuts the tables to the blocks that are needed. Throws Fault for the caller's mistake. It needs no lock.
    void check(const Layout& layout);
};

// Tokens [start, stop) of some layers, in some of the sender's groups.
struct Piece {
    enum Groups { kAll, kStreaming, kLast, kOwnLength };

    TokenRange range;
    Selection selection;
    Groups groups;       // all but kOwnLength are among those that hold the prompt
    i64 own_group = -1;  // with kOwnLength, the number of the one group

    bool takes(const Group& group, i64 number) const {
        if (group.is_excluded(selection.src_excluded)) return false;
        if (group.own_length || groups == kOwnLength) return number == own_group;
        return groups == kAll || group.streams() == (groups == kStreaming);
    }

    // Tokens before this one must not be written.
    i64 dst_start(const Wanted& wanted) const { return groups == kOwnLength ? 0 : wanted.range.start; }
};

// What one target has offered of one request so far. Methods throw Fault if the request must fail.
class Supply {
public:
    void add(const Target& target, const Wanted& wanted, const Blocks& blocks);

    // What is new in this offer.
    std::vector<Piece> take(const Target& target, const Wanted& wanted, const Offer& offer, bool by_layer);

    std::vector<Part> plan(std::vector<Lane>& lanes, const Wanted& wanted, const Piece& piece) const;

    // The sender's tables as a Python planner gets them.
    Tables tables_of(const Target& target, const Piece& piece) const;

private:
    std::vector<Words> tables_;
    Words taken_;  // tokens, in the order of the sender's layers; empty before any were
};

// The optional buffers that the sender excludes and this rank wants. Throws Fault for any other.
std::vector<BufferName> withheld(const Target& target, const Wanted& wanted, const Offer& offer);

}  // namespace kvferry
