// A copy, kept factored. Plans are immutable, so any thread may read one.
#pragma once

#include <functional>

#include "common.h"

namespace kvferry {

constexpr int kMaxLoops = 6;

// The most that one plan holds once it is split. It bounds a Gather message and an upload to the GPU.
constexpr i64 kMaxPlanWords = 32 * KiB;

struct Loop {
    i64 count = 1;
    i64 src_stride = 0;
    i64 dst_stride = 0;
    KV_FIELDS(count, src_stride, dst_stride)
    bool operator<(const Loop& other) const { return fields() < other.fields(); }
};

// For each pair of bases and each pair of offsets: `loops`, outer to inner, round one contiguous run of bytes.
struct Part {
    i64 run = 0;
    std::vector<Loop> loops;
    Words src_bases, dst_bases;
    Words src_offsets, dst_offsets;
    KV_FIELDS(run, loops, src_bases, dst_bases, src_offsets, dst_offsets)

    i64 num_fragments() const;
    i64 nbytes() const { return num_fragments() * run; }
    i64 num_words() const;
};

// Its bytes are ordered by part, base, pair of offsets, then loops. A staging slot holds them in that order.
struct Plan {
    explicit Plan(std::vector<Part> given);

    std::vector<Part> parts;
    i64 nbytes = 0;
    i64 num_fragments = 0;
    i64 num_words = 0;
};
using PlanPtr = std::shared_ptr<const Plan>;

// A range of addresses.
struct Region {
    i64 address = 0;
    i64 nbytes = 0;
    KV_FIELDS(address, nbytes)
};

// Bytes [begin, end) of a plan. A `src` or `dst` other than 0 replaces that side with a dense buffer, which starts at
// `begin`. With both, there need be no plan.
struct Copy {
    PlanPtr plan;
    i64 begin = 0;
    i64 end = 0;
    i64 src = 0;
    i64 dst = 0;

    i64 nbytes() const { return end - begin; }

    // `size` bytes of this copy, from `offset` on.
    Copy slice(i64 offset, i64 size) const {
        return {plan, begin + offset, begin + offset + size, src ? src + offset : 0, dst ? dst + offset : 0};
    }
};

// Plans of at most kMaxPlanWords that together copy the parts. Empty parts are left out.
std::vector<PlanPtr> split_into_plans(std::vector<Part> parts);

// The parts without their destinations, for the sender to pack.
std::vector<Part> source_half(const Plan& plan);

// A plan that packs what `plan` wrote, in the same order.
PlanPtr destination_half(const Plan& plan);

// A peer's source half as a plan that can be packed. Throws Fault unless all of it lies in `regions`, which are sorted.
PlanPtr checked_source_plan(std::vector<Part> parts, const std::vector<Region>& regions);

// Visits each contiguous piece of a copy in order, until `visit` returns false. `run` is the length of a whole piece.
void for_each_run(const Copy& copy, const std::function<bool(i64 src, i64 dst, i64 size, i64 run)>& visit);

}  // namespace kvferry
