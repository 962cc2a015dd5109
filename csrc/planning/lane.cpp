#include "planning/lane.h"

namespace kvferry {
namespace {

constexpr size_t kMaxTemplates = 1024;  // streaming by layer needs one for each set of layers

// Division by a number that is nearly always a power of two.
class Divisor {
public:
    explicit Divisor(i64 value) : value_(value), shift_(value & (value - 1) ? -1 : __builtin_ctzll(value)) {}
    i64 value() const { return value_; }
    i64 quotient(i64 n) const { return shift_ < 0 ? n / value_ : n >> shift_; }
    i64 remainder(i64 n) const { return n - quotient(n) * value_; }

private:
    i64 value_;
    int shift_;
};

// Where a rank keeps each entry of a group. It has copies of the group's numbers, so that they stay in registers.
class Striping {
public:
    explicit Striping(const Group& group)
        : cp_rank_(group.cp_rank), ways_(group.ways), stripe_(group.stripe), rows_(group.rows) {}

    bool holds(i64 entry) const { return ways_.value() == 1 || ways_.remainder(stripe_.quotient(entry)) == cp_rank_; }

    // The entry at this rank's local position.
    i64 entry_at(i64 position) const {
        const i64 stripe = stripe_.quotient(position) * ways_.value() + cp_rank_;
        return stripe * stripe_.value() + stripe_.remainder(position);
    }

    // The local position of an entry that this rank holds.
    i64 position_of(i64 entry) const {
        if (ways_.value() == 1) return entry;
        return ways_.quotient(stripe_.quotient(entry)) * stripe_.value() + stripe_.remainder(entry);
    }

    // (block, row) of a local position.
    std::pair<i64, i64> place(i64 position) const { return {rows_.quotient(position), rows_.remainder(position)}; }

private:
    i64 cp_rank_;
    Divisor ways_, stripe_, rows_;
};

void add_offsets(const Digits& digits, const Words& indices, Words& offsets) {
    if (length(digits) == 1) {
        const i64 stride = digits[0].second;
        for (i64 n = 0; n < length(indices); n++) offsets[n] += indices[n] * stride;
        return;
    }
    for (i64 n = 0; n < length(indices); n++) {
        i64 index = indices[n];
        for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
            offsets[n] += index % digit->first * digit->second;
            index /= digit->first;
        }
    }
}

Words locate(const Locator& locator, const Words& slots, const Words& rows) {
    Words offsets(slots.size());
    add_offsets(locator.block, slots, offsets);
    if (!locator.token.empty()) add_offsets(locator.token, rows, offsets);
    return offsets;
}

// An edge's entries follow each other in one block, so on plain token axes they are a loop, which may merge.
void fold_edge(Part& edge, const Locator& src, const Locator& dst) {
    if (length(src.token) != 1 || length(dst.token) != 1 || length(edge.loops) == kMaxLoops) return;
    edge.loops.push_back({length(edge.src_offsets), src.token[0].second, dst.token[0].second});
    merge_loops(edge.loops, edge.run);
    edge.src_offsets.resize(1);
    edge.dst_offsets.resize(1);
}

// Appends one part for each length of streak. The part's own arrays are reused for its lone rows.
void append_merged_rows(Part part, std::vector<Part>& out) {
    Words& src = part.src_offsets;
    Words& dst = part.dst_offsets;
    std::map<i64, Part> streaks;
    const i64 num_rows = length(src);
    const auto follows = [&, run = part.run](i64 n) {
        return src[n] - src[n - 1] == run && dst[n] - dst[n - 1] == run;
    };
    i64 num_lone = 0;
    while (num_lone + 1 < num_rows && !follows(num_lone + 1)) num_lone++;  // these stay where they are
    for (i64 first = num_lone, end = first + 1; first < num_rows; first = end++) {
        while (end < num_rows && follows(end)) end++;
        if (end - first == 1) {
            src[num_lone] = src[first];
            dst[num_lone] = dst[first];
            num_lone++;
        } else {
            streaks[end - first].src_offsets.push_back(src[first]);
            streaks[end - first].dst_offsets.push_back(dst[first]);
        }
    }
    for (auto& [rows, streak] : streaks) {
        streak.run = part.run * rows;
        streak.src_bases = part.src_bases;
        streak.dst_bases = part.dst_bases;
        out.push_back(std::move(streak));
    }
    src.resize(num_lone);
    dst.resize(num_lone);
    if (num_lone) out.push_back(std::move(part));
}

i64 wanted_slot(const Group& group, const Words& slots, i64 block) {
    if (block < length(slots)) return slots[block];
    throw fault("UsageError", "blocks['", group.name, "'] of the receiver has no block ", block);
}

}  // namespace

void Lane::plan(const Words& src_slots, const Words& dst_slots, TokenRange range, const Selection& selection,
                std::vector<Part>& out) {
    const Group& group = spec_.dst;
    const i64 tile = spec_.tile;
    if (compiled(tile, selection).empty()) return;
    if (!group.rows) {
        if (wanted_slot(group, dst_slots, 0) < 0) return;
        if (src_slots.empty() || src_slots[0] < 0) refuse("has no slot for its state");
        append({{src_slots[0]}, {0}, {dst_slots[0]}, {0}}, tile, selection, out);
        return;
    }
    const i64 num_tokens = range.num_tokens;
    const i64 first = range.start / group.tokens_per_entry;
    const i64 last = std::min(range.stop, num_tokens) / group.tokens_per_entry;
    if (first >= last) return;
    const auto wanted = [&](i64 entry) { return std::clamp(entry, first, last); };
    // In order: the sinks, a gap, what both windows hold though this rank can do without it, and what it needs.
    const bool has_gap = group.num_sink_entries() < group.oldest_needed(num_tokens);
    const i64 sinks_end = has_gap ? wanted(group.num_sink_entries()) : first;
    const i64 needed = has_gap ? wanted(group.oldest_needed(num_tokens)) : first;
    const i64 spare = std::min(needed, wanted(std::max(group.oldest(num_tokens), spec_.src.oldest(num_tokens))));
    refuse_evicted(dst_slots, first, sinks_end, num_tokens);
    refuse_evicted(dst_slots, needed, last, num_tokens);
    // Rows in the gap, and rows past the prompt, may hold anything: round out to whole tiles.
    const auto rounded = [&](i64 entry) { return entry < last ? std::max(sinks_end, entry / tile * tile) : last; };
    plan_run(src_slots, dst_slots, {first, sinks_end, true, false}, selection, out);
    plan_run(src_slots, dst_slots, {rounded(spare), rounded(needed), false, false}, selection, out);
    plan_run(src_slots, dst_slots, {rounded(needed), last, true, range.stop >= num_tokens}, selection, out);
}

// A slot that the sender lists between its sinks and its window may already hold something else.
void Lane::refuse_evicted(const Words& dst_slots, i64 first, i64 last, i64 num_tokens) const {
    const i64 begin = std::max(first, spec_.src.num_sink_entries());
    const i64 end = std::min(last, spec_.src.oldest(num_tokens));
    if (begin >= end) return;
    for_each_tile(begin, end, 1, [&](auto, auto dst) {
        if (wanted_slot(spec_.dst, dst_slots, dst.first) < 0) return;
        refuse("holds a window of only ", spec_.src.window, " tokens");
    });
}

void Lane::plan_run(const Words& src_slots, const Words& dst_slots, Run run, const Selection& selection,
                    std::vector<Part>& out) {
    if (run.first >= run.last) return;
    const i64 tile = spec_.tile;
    const i64 body_start = std::min(ceil_div(run.first, tile) * tile, run.last);
    const i64 body_stop = run.ends_prompt ? run.last : std::max(run.last / tile * tile, body_start);
    append(places(src_slots, dst_slots, body_start, body_stop, tile, run.needed), tile, selection, out);
    append(places(src_slots, dst_slots, run.first, body_start, 1, run.needed), 1, selection, out);
    append(places(src_slots, dst_slots, body_stop, run.last, 1, run.needed), 1, selection, out);
}

const Template& Lane::compiled(i64 tile, const Selection& selection) {
    auto& cache = tile == spec_.tile ? of_tiles_ : of_entries_;
    if (const Template* known = lookup(cache, selection)) return *known;
    if (cache.size() >= kMaxTemplates) cache.clear();
    Template made = compile_template(tile == spec_.tile ? spec_.tile_shapes : spec_.entry_shapes, selection);
    return cache.emplace(selection, std::move(made)).first->second;
}

// Visits the (block, row) on each side of the tiles that begin in [begin, end) and that both ranks hold.
template <typename Visit>
void Lane::for_each_tile(i64 begin, i64 end, i64 tile, Visit visit) const {
    const Striping src(spec_.src);
    const Striping dst(spec_.dst);
    if (spec_.src.ways == 1 && spec_.dst.ways == 1) {
        for (i64 entry = begin; entry < end; entry += tile) visit(src.place(entry), dst.place(entry));
        return;
    }
    const bool by_src = spec_.src.ways > spec_.dst.ways;  // step through the side that holds fewer
    const Group& sparse = by_src ? spec_.src : spec_.dst;
    const Striping stepped = by_src ? src : dst;
    const Striping other = by_src ? dst : src;
    const i64 stop = sparse.held(end);
    for (i64 position = sparse.held(begin); position < stop; position += tile) {
        const i64 entry = stepped.entry_at(position);
        if (!other.holds(entry)) continue;
        const i64 other_position = other.position_of(entry);
        visit(src.place(by_src ? position : other_position), dst.place(by_src ? other_position : position));
    }
}

Lane::Places Lane::places(const Words& src_slots, const Words& dst_slots, i64 begin, i64 end, i64 tile,
                          bool needed) const {
    Places found;
    if (begin >= end) return found;
    const Group& sparse = spec_.src.ways > spec_.dst.ways ? spec_.src : spec_.dst;
    const auto columns = {&found.src_slots, &found.src_rows, &found.dst_slots, &found.dst_rows};
    for (Words* column : columns) column->resize(ceil_div(sparse.held(end) - sparse.held(begin), tile));
    i64 count = 0;
    for_each_tile(
        begin, end, tile, [&](auto src, auto dst) __attribute__((always_inline)) {
            const i64 dst_slot = wanted_slot(spec_.dst, dst_slots, dst.first);
            if (dst_slot < 0) return;
            if (src.first >= length(src_slots)) refuse("has no block ", src.first);
            if (src_slots[src.first] < 0) {
                if (needed) refuse("has no slot for block ", src.first);
                return;
            }
            found.src_slots[count] = src_slots[src.first];
            found.src_rows[count] = src.second;
            found.dst_slots[count] = dst_slot;
            found.dst_rows[count] = dst.second;
            count++;
        });
    for (Words* column : columns) column->resize(count);
    return found;
}

void Lane::append(const Places& places, i64 tile, const Selection& selection, std::vector<Part>& out) {
    if (places.dst_slots.empty()) return;
    for (const Nests& nests : compiled(tile, selection)) {
        for (Part part : nests.parts) {
            part.src_offsets = locate(nests.src, places.src_slots, places.src_rows);
            part.dst_offsets = locate(nests.dst, places.dst_slots, places.dst_rows);
            if (tile < spec_.tile) fold_edge(part, nests.src, nests.dst);
            if (spec_.merges_rows && part.loops.empty()) {
                append_merged_rows(std::move(part), out);
            } else {
                out.push_back(std::move(part));
            }
        }
    }
}

template <typename... Pieces>
void Lane::refuse(const Pieces&... why) const {
    throw fault("MissingDataError", "the sender lacks wanted data: group '", spec_.src.name, "' of rank ",
                spec_.src_rank, " ", why...);
}

}  // namespace kvferry
