#include "protocol/readiness.h"

namespace kvferry {
namespace {

constexpr i64 kMaxReservedBlocks = 4 * MiB;  // a caller may state any number of tokens

i64 length_of(const std::optional<Words>& table) { return table ? length(*table) : 0; }

// Slots have been checked, so only -1 has the sign bit.
i64 count_slots(const Words& table, i64 first = 0) {
    i64 count = length(table) - first;
    for (i64 n = first; n < length(table); n++) count += table[n] >> 63;
    return count;
}

void check_append(const Group& group, const Words& table, const Words& appended) {
    if (table.empty() || appended.empty()) return;
    if (!group.rows) {
        throw fault("UsageError", "append['", group.name, "']: a group of states has one slot, and already has it; ",
                    "to change it, use `blocks`");
    }
    if (appended[0] != -1 && appended[0] == table[0]) {
        throw fault("UsageError", "append['", group.name, "'] begins with slot ", appended[0],
                    ", as the table does: ", "give only the new slots, or the whole table in `blocks`");
    }
}

}  // namespace

Readiness::Readiness(const Layout& layout, Terms terms)
    : layout_(layout),
      terms_(std::move(terms)),
      tables_(layout.groups.size()),
      num_offered_(layout.groups.size()),
      ready_(layout.layers.size()) {}

Progress Readiness::begin(Tables tables, Blob aux, bool streaming) {
    return update(ready_, !streaming, std::move(tables), {}, std::move(aux));
}

std::optional<Progress> Readiness::advance(Advance change) {
    if (complete_) {
        if (change.aux.data == aux_.data) return std::nullopt;
        throw fault("UsageError", "aux came after the advance() that made all of this rank's layers ready; ",
                    "give it by then");
    }
    Words ready = ready_;
    for (i64 n = 0; change.marks && n < length(ready); n++) {
        const i64 layer = layout_.layers[n];
        if (change.layers && !contains(*change.layers, layer)) continue;
        if (change.layers_below && layer >= *change.layers_below) continue;
        ready[n] = std::max(ready[n], change.num_tokens);
    }
    const i64 num_tokens = terms_.num_tokens;
    const bool all_ready = std::all_of(ready.begin(), ready.end(), [&](i64 count) { return count == num_tokens; });
    const bool complete = change.marks && change.num_tokens == num_tokens && all_ready;
    return update(std::move(ready), complete, std::move(change.tables), std::move(change.appended),
                  std::move(change.aux));
}

Offer Readiness::offer(i64 serial, const Progress& progress) const {
    Blob aux = progress.complete ? aux_ : Blob{};
    return {serial,          terms_.num_tokens, progress.complete, progress.ready,
            terms_.excluded, std::move(aux),    terms_.lengths,    terms_.commit_last};
}

Progress Readiness::update(Words ready, bool complete, Tables tables, Tables appended, Blob aux) {
    tables.resize(tables_.size());
    appended.resize(tables_.size());
    check_slots(layout_, tables);
    check_slots(layout_, appended, "append");
    Progress progress{complete, {}, Words(tables_.size())};
    for (i64 n = 0; n < length(tables_); n++) {
        const Group& group = layout_.groups[n];
        if (tables[n] && appended[n]) {
            throw fault("UsageError", "blocks and append both name '", group.name, "': give its slots in one of them");
        }
        if (group.is_excluded(terms_.excluded)) continue;
        if (appended[n]) check_append(group, tables_[n], *appended[n]);
        const i64 num_tokens = tokens_in(n);
        if (!complete && !group.streams()) continue;
        const Words& slots = tables[n] ? *tables[n] : tables_[n];
        const i64 table_length = length(slots) + length_of(appended[n]);
        progress.num_blocks[n] = group.covered_by(table_length, complete ? num_tokens : ready_in(group, ready));
        if (tables[n] && !std::equal(tables_[n].begin(), tables_[n].begin() + num_offered_[n], slots.begin())) {
            throw fault("UsageError", "blocks['", group.name, "'] must be the whole table, ",
                        "with its ready blocks unchanged");
        }
    }
    for (i64 n = 0; !complete && n < length(ready); n++) {
        if (n == 0 || ready[n] != ready[n - 1]) progress.ready.push_back({layout_.layers[n], 0, ready[n]});
        progress.ready.back().last = layout_.layers[n];
    }
    store(std::move(tables), appended, complete);
    num_offered_ = progress.num_blocks;
    ready_ = std::move(ready);
    complete_ = complete;
    aux_ = std::move(aux);
    return progress;
}

// A table that may still grow gets room for the whole request, so that appending never moves it.
void Readiness::store(Tables tables, const Tables& appended, bool complete) {
    Words limits(tables_.size());
    for (i64 n = 0; n < length(tables_); n++) {
        if (layout_.groups[n].is_excluded(terms_.excluded)) continue;
        limits[n] = layout_.groups[n].num_blocks(tokens_in(n));
        Words& table = tables[n] ? *tables[n] : tables_[n];
        if (length(table) > limits[n]) table.resize(limits[n]);
        const i64 grown = std::min(length(table) + length_of(appended[n]), limits[n]);
        const bool reserves_all = !complete && limits[n] <= kMaxReservedBlocks;
        const i64 needed = reserves_all ? limits[n] : grown;
        if (static_cast<i64>(table.capacity()) < needed) table.reserve(std::min(2 * needed, limits[n]));
    }
    for (i64 n = 0; n < length(tables_); n++) {
        if (!limits[n]) continue;
        Words& table = tables_[n];
        const i64 num_kept = tables[n] ? 0 : length(table);
        if (tables[n]) {
            num_blocks_ -= count_slots(table);
            table = std::move(*tables[n]);
        }
        const i64 num_new = std::min(length_of(appended[n]), limits[n] - length(table));
        if (num_new) table.insert(table.end(), appended[n]->begin(), appended[n]->begin() + num_new);
        num_blocks_ += count_slots(table, num_kept);
    }
}

i64 Readiness::tokens_in(i64 group) const {
    return layout_.groups[group].own_length ? layout_.own_length(group, terms_.lengths) : terms_.num_tokens;
}

i64 Readiness::ready_in(const Group& group, const Words& ready) const {
    i64 most = 0;
    for (i64 layer : group.layers) most = std::max(most, ready[layout_.layer_index(layer)]);
    return most;
}

}  // namespace kvferry
