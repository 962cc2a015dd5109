// The way from this rank to one DP group of a sending instance. Python makes it, once.
#pragma once

#include "planning/lane.h"
#include "staging/link.h"

namespace kvferry {

struct SenderInfo {
    std::string name;
    i64 rank = 0;
    double timeout_s = 0;
    std::string label;  // for logs and metrics
    KV_FIELDS(name, rank, timeout_s, label)
};

struct SenderConnection : SenderInfo {
    ConnectionId id = 0;
    std::unique_ptr<Link> link;  // null until it is open, and once the connection is lost
};
using SenderPtr = std::shared_ptr<SenderConnection>;

// A buffer that both sides have.
struct SharedBuffer {
    BufferName name;
    i64 src_view = 0;
    i64 dst_view = 0;
    bool optional = false;
    i64 src_group = 0;
    i64 dst_group = 0;
    KV_FIELDS(name, src_view, dst_view, optional, src_group, dst_group)
};

// A sending rank that is read from.
struct TargetSpec {
    Layout layout;
    std::vector<SharedBuffer> shared;
    bool checksums = false;
    std::optional<std::vector<LaneSpec>> lanes;        // absent if Python plans each offer
    std::optional<std::vector<LaneSpec>> check_lanes;  // at the sender's own addresses, where those differ
    KV_FIELDS(layout, shared, checksums, lanes, check_lanes)
};

struct RouteSpec {
    i64 group = 0;
    i64 num_groups = 0;
    std::vector<std::pair<ConnectionId, std::optional<TargetSpec>>> members;
    MaybeFault fault;  // it cannot be used, but its members can be told so
    std::string planner;
    bool by_layer = false;
    std::vector<BufferName> skipped;
    KV_FIELDS(group, num_groups, members, fault, planner, by_layer, skipped)
};

struct Target {
    explicit Target(TargetSpec spec);

    Layout layout;
    std::vector<SharedBuffer> shared;
    bool checksums;
    std::optional<std::vector<Lane>> lanes, check_lanes;
};

struct Route {
    struct Member {
        SenderPtr sender;
        std::optional<Target> target;
    };

    RouteSpec spec;  // its members have moved to `members`
    std::vector<Member> members;
};
using RoutePtr = std::shared_ptr<Route>;

inline Target::Target(TargetSpec spec)
    : layout(std::move(spec.layout)), shared(std::move(spec.shared)), checksums(spec.checksums) {
    if (spec.lanes) lanes.emplace(spec.lanes->begin(), spec.lanes->end());
    if (spec.check_lanes) check_lanes.emplace(spec.check_lanes->begin(), spec.check_lanes->end());
}

}  // namespace kvferry
