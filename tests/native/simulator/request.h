// One request, as only the simulator can see it: on all ranks at once.
#pragma once

#include <set>

#include "simulator/world.h"

namespace kvferry::testing {

struct Request {
    std::string id;
    i64 number = 0;
    i64 instance = 0;
    i64 group = 0;  // the DP group that holds it
    i64 num_tokens = 0;
    Blob tag;
    bool tracks_group = false;
    const Actor* mistaken = nullptr;  // a receiving rank that gives another tag
    std::vector<std::vector<const Actor*>> claimants;

    std::set<std::pair<const Actor*, const Actor*>> commits;  // from a receiving rank, to a sending one
    std::optional<i64> winner;
    i64 num_sent = 0;  // sending ranks on which it is DONE

    // The bytes of one cell, which no other has.
    std::uint32_t content(i64 rank, i64 layer, i64 token) const {
        return static_cast<std::uint32_t>(Random(number << 24 | rank << 16 | layer << 8 | token).next());
    }

    bool is_committed_to(const Actor& sender) const {
        return std::any_of(claimants.begin(), claimants.end(), [&](const auto& ranks) {
            return std::all_of(ranks.begin(), ranks.end(), [&](auto* rank) { return commits.count({rank, &sender}); });
        });
    }
};
static_assert(sizeof(std::uint32_t) == kCellBytes);

}  // namespace kvferry::testing
