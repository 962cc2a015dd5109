// Compiles matched buffers into as few and as long runs as their two layouts allow.
#pragma once

#include "planning/plan.h"

namespace kvferry {

// An axis as (count, byte stride) digits, outer to inner.
using Digits = std::vector<std::pair<i64, i64>>;

// Turns (slot, row) into a byte offset. `token` is empty where every tile starts at row 0.
struct Locator {
    Digits block;
    Digits token;
    KV_FIELDS(block, token)
};

// A sender's buffer and the receiver's buffer of the same layer and role.
struct Match {
    i64 layer = 0;
    i64 src_view = 0;
    i64 dst_view = 0;
    i64 src_address = 0;
    i64 dst_address = 0;
    KV_FIELDS(layer, src_view, dst_view, src_address, dst_address)
};

// One tile of one box, in all the matches that are laid out alike: `loops` round one element, from each of `starts`.
struct Shape {
    Locator src, dst;
    i64 itemsize = 0;
    std::vector<Loop> loops;
    std::vector<std::pair<i64, i64>> starts;
    std::vector<Match> matches;
    KV_FIELDS(src, dst, itemsize, loops, starts, matches)
};

// Which matches a request copies.
struct Selection {
    std::optional<Words> layers;  // sorted; all if absent
    Words src_excluded;
    Words dst_excluded;
    KV_FIELDS(layers, src_excluded, dst_excluded)

    bool operator<(const Selection& other) const { return fields() < other.fields(); }
    bool takes(const Match& match) const;
};

// Parts without offsets, each of which copies one tile, and the locators that give their offsets.
struct Nests {
    Locator src, dst;
    std::vector<Part> parts;
};
using Template = std::vector<Nests>;

Template compile_template(const std::vector<Shape>& shapes, const Selection& selection);

// Orders the loops so that writes go forward, and joins those that continue each other on both sides, `run` included.
void merge_loops(std::vector<Loop>& loops, i64& run);

}  // namespace kvferry
