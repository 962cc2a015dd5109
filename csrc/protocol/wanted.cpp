#include "protocol/wanted.h"

namespace kvferry {
namespace {

std::optional<i64> repeated_slot(Words slots, i64 num_slots) {
    if (num_slots / 512 > length(slots)) {  // clearing a bit for each slot would cost more than sorting
        std::sort(slots.begin(), slots.end());
        auto twice = std::adjacent_find(std::lower_bound(slots.begin(), slots.end(), 0), slots.end());
        return twice == slots.end() ? std::nullopt : std::optional(*twice);
    }
    std::vector<bool> seen(num_slots);
    for (i64 slot : slots) {
        if (slot < 0) continue;
        if (seen[slot]) return slot;
        seen[slot] = true;
    }
    return std::nullopt;
}

// Two wanted blocks in one slot would overwrite each other. Blocks that are not wanted may share one.
void refuse_repeats(const Layout& layout, const Words& sharing, const Wanted& wanted) {
    Words slots;
    i64 num_slots = 0;
    for (i64 n : sharing) {
        const Group& group = layout.groups[n];
        if (!wanted.tables[n]) continue;
        const Words& table = *wanted.tables[n];
        const TokenRange range = wanted.range_in(layout, n);
        const i64 start = range.start / group.tokens_per_entry;
        const i64 oldest = std::max(start, group.oldest(range.num_tokens));
        const i64 first = std::min(group.rows ? group.held(oldest) / group.rows : 0, length(table));
        slots.insert(slots.end(), table.begin() + first, table.end());
        const i64 num_sinks = group.held(group.num_sink_entries());
        if (group.held(start) < num_sinks) {
            const i64 end = std::min(ceil_div(num_sinks, group.rows), first);
            slots.insert(slots.end(), table.begin() + std::min(group.held(start) / group.rows, end),
                         table.begin() + end);
        }
        num_slots = std::max(num_slots, group.num_slots);
    }
    const std::optional<i64> slot = repeated_slot(std::move(slots), num_slots);
    if (!slot) return;
    std::string names;
    for (i64 n : sharing) names += text(names.empty() ? "" : " and ", "blocks['", layout.groups[n].name, "']");
    throw fault("UsageError", names, " has slot ", *slot, " twice", length(sharing) > 1 ? ", in one storage" : "");
}

// The tokens that are ready and wanted, in the order of the sender's layers.
Words ready_tokens(const Layout& layout, const Offer& offer, i64 stop, bool by_layer) {
    Words ready(layout.layers.size(), offer.complete ? stop : 0);
    if (offer.complete || ready.empty()) return ready;
    for (const Ready& run : offer.ready) {
        for (i64 n = layout.layer_index(run.first); n < length(ready) && layout.layers[n] <= run.last; n++) {
            ready[n] = std::clamp<i64>(run.num_tokens, 0, stop);
        }
    }
    if (!by_layer) ready.assign(ready.size(), i64{*std::min_element(ready.begin(), ready.end())});
    return ready;
}

// The wanted ones among the sender's groups with a length of their own, and that length.
std::map<i64, i64> own_lengths(const Target& target, const Wanted& wanted, const Offer& offer) {
    std::map<i64, i64> lengths;
    if (wanted.lengths.empty()) return lengths;
    for (const SharedBuffer& buffer : target.shared) {
        const Group& group = target.layout.groups.at(buffer.src_group);
        if (!group.own_length) continue;
        if (contains(offer.excluded, buffer.src_view) || contains(wanted.excluded, buffer.dst_view)) continue;
        if (buffer.src_group >= length(offer.lengths)) {
            throw fault("ProtocolError", "the sender's offer has no length for '", group.name, "'");
        }
        const i64 ours = wanted.lengths.at(buffer.dst_group);
        const i64 theirs = offer.lengths[buffer.src_group];
        if (ours != theirs) {
            throw fault("PeerIncompatibleError", "the length of layer ", buffer.name.first, " '", buffer.name.second,
                        "' differs: ", ours, " on the receiver, ", theirs, " on the sender");
        }
        lengths[buffer.src_group] = ours;
    }
    return lengths;
}

// No group with a length of its own needs more tokens than this.
i64 longest(const Words& lengths) {
    return lengths.empty() ? 0 : std::max<i64>(0, *std::max_element(lengths.begin(), lengths.end()));
}

}  // namespace

TokenRange Wanted::range_in(const Layout& layout, i64 n) const {
    if (!layout.groups[n].own_length) return range;
    const i64 num_tokens = layout.own_length(n, lengths);
    return {0, num_tokens, num_tokens};
}

void Wanted::check(const Layout& layout) {
    tables.resize(layout.groups.size());
    check_slots(layout, tables);
    for (i64 n = 0; n < length(tables); n++) {
        if (layout.groups[n].is_excluded(excluded)) {
            tables[n].reset();
            continue;
        }
        if (!tables[n]) tables[n].emplace();
        tables[n]->resize(layout.groups[n].covered_by(length(*tables[n]), range_in(layout, n).stop));
    }
    for (const Words& sharing : layout.sharing) refuse_repeats(layout, sharing, *this);
}

void Supply::add(const Target& target, const Wanted& wanted, const Blocks& blocks) {
    tables_.resize(target.layout.groups.size());
    if (blocks.group < 0 || blocks.group >= length(tables_) || blocks.first < 0) {
        throw fault("ProtocolError", "the sender's offer has a table for a group that it lacks");
    }
    const Group& group = target.layout.groups[blocks.group];
    const std::string stray = group.stray_slot(blocks.slots);
    if (!stray.empty()) throw fault("ProtocolError", "the sender's ", stray);
    Words& table = tables_[blocks.group];
    const i64 num_tokens = group.own_length ? longest(wanted.lengths) : wanted.range.num_tokens;
    const i64 room = group.num_blocks(num_tokens) - length(table);
    if (room <= 0) return;
    const i64 num_known = length(table) - blocks.first;
    if (num_known < 0) throw fault("ProtocolError", "part of the sender's table for '", group.name, "' went missing");
    const i64 num_new = std::min(room, length(blocks.slots) - num_known);
    if (num_new > 0)
        table.insert(table.end(), blocks.slots.begin() + num_known, blocks.slots.begin() + num_known + num_new);
}

std::vector<Piece> Supply::take(const Target& target, const Wanted& wanted, const Offer& offer, bool by_layer) {
    const Layout& layout = target.layout;
    const TokenRange whole{0, wanted.range.stop, wanted.range.num_tokens};
    const Selection all{std::nullopt, offer.excluded, wanted.excluded};
    tables_.resize(layout.groups.size());
    std::vector<Piece> pieces;
    for (const auto& [group, num_tokens] : own_lengths(target, wanted, offer)) {
        if (offer.complete && num_tokens)
            pieces.push_back({{0, num_tokens, num_tokens}, all, Piece::kOwnLength, group});
    }
    if (offer.complete && taken_.empty()) {
        pieces.push_back({whole, all, Piece::kAll});
        return pieces;
    }

    const Words ready = ready_tokens(layout, offer, whole.stop, by_layer);
    std::map<std::pair<i64, i64>, Words> steps;  // layers, by the tokens that are new in them
    for (i64 n = 0; n < length(ready); n++) {
        const i64 taken = taken_.empty() ? 0 : taken_[n];
        if (taken >= ready[n]) continue;
        steps[{taken, ready[n]}].push_back(layout.layers[n]);
        taken_.resize(ready.size());
        taken_[n] = ready[n];
    }
    for (auto& [tokens, layers] : steps) {
        pieces.push_back({{tokens.first, tokens.second, whole.num_tokens}, all, Piece::kStreaming});
        if (layers.size() < ready.size()) pieces.back().selection.layers = std::move(layers);
    }
    if (offer.complete) pieces.push_back({whole, all, Piece::kLast});
    return pieces;
}

std::vector<Part> Supply::plan(std::vector<Lane>& lanes, const Wanted& wanted, const Piece& piece) const {
    TokenRange range = piece.range;
    range.start = std::max(range.start, piece.dst_start(wanted));
    std::vector<Part> parts;
    for (Lane& lane : lanes) {
        const std::optional<Words>& dst = wanted.tables.at(lane.spec().dst_number);
        if (!dst || !piece.takes(lane.spec().src, lane.spec().src_number)) continue;
        lane.plan(tables_.at(lane.spec().src_number), *dst, range, piece.selection, parts);
    }
    return parts;
}

Tables Supply::tables_of(const Target& target, const Piece& piece) const {
    Tables tables(tables_.size());
    for (i64 n = 0; n < length(tables); n++) {
        if (piece.takes(target.layout.groups[n], n)) tables[n] = tables_[n];
    }
    return tables;
}

std::vector<BufferName> withheld(const Target& target, const Wanted& wanted, const Offer& offer) {
    std::vector<BufferName> skipped;
    if (offer.excluded.empty()) return skipped;
    for (const SharedBuffer& buffer : target.shared) {
        if (!contains(offer.excluded, buffer.src_view) || contains(wanted.excluded, buffer.dst_view)) continue;
        if (!buffer.optional) {
            throw fault("MissingDataError", "the sender excludes layer ", buffer.name.first, " '", buffer.name.second,
                        "', which the receiver wants");
        }
        skipped.push_back(buffer.name);
    }
    return skipped;
}

}  // namespace kvferry
