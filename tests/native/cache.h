// A small real cache, and what Python would tell the core of it.
#pragma once

#include "protocol/route.h"

namespace kvferry::testing {

constexpr i64 kLayers = 2;
constexpr i64 kRows = 2;  // tokens in a block

// Cells by layer, slot, row and column. A sender has one column, and a receiver one for each sending rank.
struct Cache {
    i64 address = 0;
    i64 num_slots = 0;
    i64 num_columns = 0;
    i64 cell_bytes = 0;

    i64 row_bytes() const { return num_columns * cell_bytes; }
    i64 layer_bytes() const { return num_slots * kRows * row_bytes(); }
    Region region() const { return {address, kLayers * layer_bytes()}; }

    i64 cell(const Words& table, i64 layer, i64 token, i64 column = 0) const {
        const i64 row = table[token / kRows] * kRows + token % kRows;
        return address + layer * layer_bytes() + row * row_bytes() + column * cell_bytes;
    }

    Group group() const { return {"kv", num_slots, kRows, 0, 1, 1, 1, 0, {0, 1}, {0}}; }
    Layout layout() const { return {{group()}, {0, 1}, {{0}}, {region()}}; }
};

inline char* bytes_at(i64 address) { return reinterpret_cast<char*>(address); }

inline LaneSpec lane_between(const Cache& src, const Cache& dst, i64 column) {
    Shape tile;
    tile.src.block = {{src.num_slots, kRows * src.row_bytes()}};
    tile.dst.block = {{dst.num_slots, kRows * dst.row_bytes()}};
    tile.itemsize = src.cell_bytes;
    tile.starts = {{0, column * dst.cell_bytes}};
    for (i64 layer = 0; layer < kLayers; layer++) {
        tile.matches.push_back(
            {layer, 0, 0, src.address + layer * src.layer_bytes(), dst.address + layer * dst.layer_bytes()});
    }
    Shape entry = tile;
    entry.src.token = {{kRows, src.row_bytes()}};
    entry.dst.token = {{kRows, dst.row_bytes()}};
    tile.loops = {{kRows, src.row_bytes(), dst.row_bytes()}};
    return {column, 0, 0, src.group(), dst.group(), kRows, {tile}, {entry}, true};
}

inline TargetSpec target_between(const Cache& src, const Cache& dst, i64 column, bool checksums) {
    const std::vector<SharedBuffer> shared{{{0, "kv"}, 0, 0, false}, {{1, "kv"}, 0, 0, false}};
    return {src.layout(), shared, checksums, std::vector{lane_between(src, dst, column)}, std::nullopt};
}

}  // namespace kvferry::testing
