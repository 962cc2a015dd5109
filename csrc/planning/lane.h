// The copy between one sending group and one receiving group. Python matches the buffers, once a peer; a lane pairs
// the slots of each request. The built-in planners' `pair` and the core both use it. One thread at a time.
#pragma once

#include <map>

#include "planning/layout.h"
#include "planning/template.h"

namespace kvferry {

struct LaneSpec {
    i64 src_rank = 0;
    i64 src_number = 0;  // of the group in its layout
    i64 dst_number = 0;
    Group src, dst;
    i64 tile = 1;  // the most entries that never straddle a block, a cp stripe or a split axis on either side
    std::vector<Shape> tile_shapes;
    std::vector<Shape> entry_shapes;  // for an edge that lies inside a tile
    bool merges_rows = false;         // join blocks that follow each other on both sides
    KV_FIELDS(src_rank, src_number, dst_number, src, dst, tile, tile_shapes, entry_shapes, merges_rows)
};

// Tokens [start, stop) of a prompt of `num_tokens`.
struct TokenRange {
    i64 start = 0;
    i64 stop = 0;
    i64 num_tokens = 0;
    KV_FIELDS(start, stop, num_tokens)
};

class Lane {
public:
    explicit Lane(LaneSpec spec) : spec_(std::move(spec)) {}

    const LaneSpec& spec() const { return spec_; }

    // Appends to `out`. Throws Fault if the sender lacks a wanted block.
    void plan(const Words& src_slots, const Words& dst_slots, TokenRange range, const Selection& selection,
              std::vector<Part>& out);

private:
    // The (slot, row) of each wanted tile, on both sides.
    struct Places {
        Words src_slots, src_rows, dst_slots, dst_rows;
    };

    // Entries [first, last), which follow each other.
    struct Run {
        i64 first = 0;
        i64 last = 0;
        bool needed = true;        // if not, blocks that the sender lacks are left out
        bool ends_prompt = false;  // the rest of its last tile may be written
    };

    void refuse_evicted(const Words& dst_slots, i64 first, i64 last, i64 num_tokens) const;
    void plan_run(const Words& src_slots, const Words& dst_slots, Run run, const Selection& selection,
                  std::vector<Part>& out);
    const Template& compiled(i64 tile, const Selection& selection);
    Places places(const Words& src_slots, const Words& dst_slots, i64 begin, i64 end, i64 tile, bool needed) const;
    void append(const Places& places, i64 tile, const Selection& selection, std::vector<Part>& out);
    template <typename Visit>
    void for_each_tile(i64 begin, i64 end, i64 tile, Visit visit) const;
    template <typename... Pieces>
    [[noreturn, gnu::noinline]] void refuse(const Pieces&... why) const;

    LaneSpec spec_;
    std::map<Selection, Template> of_tiles_, of_entries_;
};

}  // namespace kvferry
