// What a sender has ready of one request, as it grows. A call that throws Fault changes nothing.
#pragma once

#include "planning/layout.h"
#include "protocol/messages.h"

namespace kvferry {

// The arguments of `Transceiver.send` that no `advance` changes.
struct Terms {
    i64 num_tokens = 0;
    Words lengths = {};  // of the groups that have their own
    Words excluded = {};
    Blob tag = {};
    bool commit_last = false;
    double keep_s = 0;  // for which a lease that lapses before any receiver has come is renewed
    KV_FIELDS(num_tokens, lengths, excluded, tag, commit_last, keep_s)
};

// What one call made ready. The tables themselves stay with the Readiness, since their ready blocks never change.
struct Progress {
    bool complete = false;
    std::vector<Ready> ready;
    Words num_blocks;  // by group
};

// The arguments of `Transfer.advance`.
struct Advance {
    bool marks = false;  // whether `num_tokens` are now ready in the chosen layers
    i64 num_tokens = 0;
    std::optional<Words> layers;
    std::optional<i64> layers_below;
    Tables tables;
    Tables appended;  // to the tables
    Blob aux;         // all of it so far
    KV_FIELDS(marks, num_tokens, layers, layers_below, tables, appended, aux)
};

class Readiness {
public:
    Readiness(const Layout& layout, Terms terms);

    Progress begin(Tables tables, Blob aux, bool streaming);

    // Nothing if the offer was already complete.
    std::optional<Progress> advance(Advance change);

    const Terms& terms() const { return terms_; }
    const Words& table(i64 group) const { return tables_[group]; }
    i64 num_blocks() const { return num_blocks_; }  // in all its tables, that have a slot
    Offer offer(i64 serial, const Progress& progress) const;

private:
    Progress update(Words ready, bool complete, Tables tables, Tables appended, Blob aux);
    void store(Tables tables, const Tables& appended, bool complete);
    i64 tokens_in(i64 group) const;
    i64 ready_in(const Group& group, const Words& ready) const;

    const Layout& layout_;
    const Terms terms_;
    std::vector<Words> tables_;  // without spare blocks
    Words num_offered_;          // blocks by group
    Words ready_;                // tokens, in the order of the layout's layers
    i64 num_blocks_ = 0;
    bool complete_ = false;
    Blob aux_;
};

}  // namespace kvferry
