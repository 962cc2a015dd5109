// What the core needs to know of one rank's cache. Python has checked it, and it never changes.
#pragma once

#include "planning/plan.h"

namespace kvferry {

// Buffers that share one block table. An entry is a token, or several in a compressed cache.
struct Group {
    std::string name;
    i64 num_slots = 0;
    i64 rows = 0;    // entries in a block; 0 for recurrent state
    i64 window = 0;  // in tokens; 0 for none
    i64 tokens_per_entry = 1;
    i64 ways = 1;  // entry e lives on cp rank `e / stripe % ways`
    i64 stripe = 1;
    i64 cp_rank = 0;
    Words layers;
    Words views;              // the number of each (group, role) view, counted over the whole layout
    i64 sinks = 0;            // the first tokens, which stay beside the window
    i64 min_window = 0;       // the tokens that a receiver cannot do without; 0 for its whole window
    bool own_length = false;  // its tokens are not the prompt's
    KV_FIELDS(name, num_slots, rows, window, tokens_per_entry, ways, stripe, cp_rank, layers, views, sinks, min_window,
              own_length)

    // Windows and recurrent state change until prefill ends, so they go last. So does what is no part of the prompt.
    bool streams() const { return rows && !window && !own_length; }

    // The first entry that has any of the last `count` tokens.
    i64 first_of_last(i64 count, i64 num_tokens) const {
        return std::max<i64>(0, num_tokens - count) / tokens_per_entry;
    }

    // The first entry inside the window.
    i64 oldest(i64 num_tokens) const { return window ? first_of_last(window, num_tokens) : 0; }

    // The first entry of the window that a receiver must get.
    i64 oldest_needed(i64 num_tokens) const {
        return min_window ? first_of_last(min_window, num_tokens) : oldest(num_tokens);
    }

    i64 num_sink_entries() const { return ceil_div(sinks, tokens_per_entry); }

    // How many of the first `entries` entries live on this rank.
    i64 held(i64 entries) const {
        if (ways == 1) return entries;
        const i64 rest = entries % (ways * stripe) - cp_rank * stripe;
        return entries / (ways * stripe) * stripe + std::clamp<i64>(rest, 0, stripe);
    }

    i64 num_blocks(i64 num_tokens) const { return rows ? ceil_div(held(num_tokens / tokens_per_entry), rows) : 1; }

    bool is_excluded(const Words& excluded) const {
        return std::all_of(views.begin(), views.end(), [&](i64 view) { return contains(excluded, view); });
    }

    // Why these cannot be slots of this group; empty if they can.
    std::string stray_slot(const Words& slots, const char* argument = "blocks") const {
        for (i64 slot : slots) {
            if (slot >= -1 && slot < num_slots) continue;
            return text(argument, "['", name, "'] has slot ", slot, ", but the group's slots are 0 to ", num_slots - 1);
        }
        return {};
    }

    // The number of blocks that `num_tokens` take. Throws Fault if a caller's table is shorter.
    i64 covered_by(i64 table_length, i64 num_tokens) const {
        const i64 needed = num_blocks(num_tokens);
        if (table_length >= needed) return needed;
        throw fault("UsageError", "blocks['", name, "'] has ", table_length, " blocks, but ", num_tokens,
                    " tokens need ", needed);
    }
};

struct Layout {
    std::vector<Group> groups;
    Words layers;                // sorted
    std::vector<Words> sharing;  // sets of groups whose slot n is the same memory
    std::vector<Region> regions;
    KV_FIELDS(groups, layers, sharing, regions)

    // The place of a layer in `layers`, or of the first one above it.
    i64 layer_index(i64 layer) const { return std::lower_bound(layers.begin(), layers.end(), layer) - layers.begin(); }

    // The length of group `n`, which has one of its own. `lengths` is a caller's: by group, with -1 for none.
    i64 own_length(i64 n, const Words& lengths) const {
        if (n < length(lengths) && lengths[n] >= 0) return lengths[n];
        throw fault("UsageError", "group '", groups[n].name, "' has a length of its own: give it in `lengths`");
    }
};

// A caller's block tables, by the number of the group. A table gives the slot of the rank's i-th block, or -1.
using Tables = std::vector<std::optional<Words>>;

// Throws Fault for a slot that its group does not have.
inline void check_slots(const Layout& layout, const Tables& tables, const char* argument = "blocks") {
    for (i64 n = 0; n < length(tables); n++) {
        std::string stray = tables[n] ? layout.groups.at(n).stray_slot(*tables[n], argument) : "";
        if (!stray.empty()) throw Fault{"UsageError", stray};
    }
}

}  // namespace kvferry
