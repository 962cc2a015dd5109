#include "planning/plan.h"

namespace kvferry {
namespace {

constexpr i64 kPartHeadWords = 6 + 3 * kMaxLoops;
constexpr i64 kMaxPlanBytes = i64{1} << 50;
constexpr i64 kMaxAddress = i64{1} << 60;

Words slice_of(const Words& words, i64 first, i64 most) {
    return Words(words.begin() + first, words.begin() + std::min(first + most, length(words)));
}

// Appends the part, in pieces if it alone would be too large for a plan.
void append_bounded(Part part, std::vector<Part>& out) {
    if (part.num_words() <= kMaxPlanWords) {
        out.push_back(std::move(part));
        return;
    }
    const i64 room = (kMaxPlanWords - kPartHeadWords) / 2;
    const i64 bases = std::min(length(part.src_bases), room / 2);
    const i64 pairs = room - bases;
    for (i64 base = 0; base < length(part.src_bases); base += bases) {
        for (i64 pair = 0; pair < length(part.src_offsets); pair += pairs) {
            out.push_back({part.run, part.loops, slice_of(part.src_bases, base, bases),
                           slice_of(part.dst_bases, base, bases), slice_of(part.src_offsets, pair, pairs),
                           slice_of(part.dst_offsets, pair, pairs)});
        }
    }
}

i64 run_alignment(const Part& part) { return std::min<i64>(part.run & -part.run, 16); }

bool in_a_region(const std::vector<Region>& regions, i64 begin, i64 end) {
    auto after = std::upper_bound(regions.begin(), regions.end(), begin,
                                  [](i64 address, const Region& region) { return address < region.address; });
    return after != regions.begin() && end <= (after - 1)->address + (after - 1)->nbytes;
}

bool are_addresses(const Words& words) {
    return std::all_of(words.begin(), words.end(), [](i64 word) { return 0 <= word && word < kMaxAddress; });
}

Fault malformed_plan() { return fault("ProtocolError", "the receiver sent a malformed plan"); }

// The bytes that a peer's part spans from one base and offset. Throws Fault if its numbers make no sense.
i64 checked_extent(const Part& part) {
    if (part.run < 1 || part.src_bases.empty() || part.src_offsets.empty()) throw malformed_plan();
    if (length(part.loops) > kMaxLoops || !are_addresses(part.src_bases) || !are_addresses(part.src_offsets)) {
        throw malformed_plan();
    }
    __int128 extent = part.run;
    __int128 nbytes = extent * length(part.src_bases) * length(part.src_offsets);
    for (const Loop& loop : part.loops) {
        if (loop.count < 1 || loop.src_stride < 0 || nbytes > kMaxPlanBytes || extent > kMaxAddress)
            throw malformed_plan();
        nbytes *= loop.count;
        extent += static_cast<__int128>(loop.count - 1) * loop.src_stride;
    }
    if (nbytes > kMaxPlanBytes || extent > kMaxAddress) throw malformed_plan();
    return static_cast<i64>(extent);
}

// A base's offsets must all lie in one region, unless it is the only base, as in a plan made from fragments.
bool lies_inside(const Part& part, const std::vector<Region>& regions) {
    const i64 extent = checked_extent(part);
    const Words& bases = part.src_bases;
    const Words& offsets = part.src_offsets;
    if (length(bases) == 1) {
        return std::all_of(offsets.begin(), offsets.end(), [&](i64 offset) {
            return in_a_region(regions, bases[0] + offset, bases[0] + offset + extent);
        });
    }
    const i64 lowest = *std::min_element(offsets.begin(), offsets.end());
    const i64 highest = *std::max_element(offsets.begin(), offsets.end());
    return std::all_of(bases.begin(), bases.end(),
                       [&](i64 base) { return in_a_region(regions, base + lowest, base + highest + extent); });
}

// The source and destination of a part's n-th run.
std::pair<i64, i64> locate_run(const Part& part, i64 n) {
    i64 src = 0;
    i64 dst = 0;
    for (auto loop = part.loops.rbegin(); loop != part.loops.rend(); ++loop) {
        src += n % loop->count * loop->src_stride;
        dst += n % loop->count * loop->dst_stride;
        n /= loop->count;
    }
    const i64 base = n / length(part.src_offsets);
    const i64 pair = n % length(part.src_offsets);
    return {src + part.src_bases[base] + part.src_offsets[pair], dst + part.dst_bases[base] + part.dst_offsets[pair]};
}

}  // namespace

i64 Part::num_fragments() const {
    i64 count = length(src_bases) * length(src_offsets);
    for (const Loop& loop : loops) count *= loop.count;
    return count;
}

i64 Part::num_words() const { return kPartHeadWords + 2 * (length(src_bases) + length(src_offsets)); }

Plan::Plan(std::vector<Part> given) : parts(std::move(given)) {
    for (const Part& part : parts) {
        nbytes += part.nbytes();
        num_fragments += part.num_fragments();
        num_words += part.num_words();
    }
}

std::vector<PlanPtr> split_into_plans(std::vector<Part> parts) {
    std::vector<Part> bounded;
    for (Part& part : parts) {
        if (part.nbytes() > 0) append_bounded(std::move(part), bounded);
    }
    // An odd run early on would misalign all later parts in a staging slot.
    std::stable_sort(bounded.begin(), bounded.end(),
                     [](const Part& a, const Part& b) { return run_alignment(a) > run_alignment(b); });
    std::vector<PlanPtr> plans;
    for (auto first = bounded.begin(); first != bounded.end();) {
        std::vector<Part> batch;
        for (i64 words = 0; first != bounded.end() && words + first->num_words() <= kMaxPlanWords; ++first) {
            words += first->num_words();
            batch.push_back(std::move(*first));
        }
        plans.push_back(std::make_shared<const Plan>(std::move(batch)));
    }
    return plans;
}

std::vector<Part> source_half(const Plan& plan) {
    std::vector<Part> parts;
    for (const Part& part : plan.parts) {
        parts.push_back({part.run, part.loops, part.src_bases, {}, part.src_offsets, {}});
        for (Loop& loop : parts.back().loops) loop.dst_stride = 0;
    }
    return parts;
}

PlanPtr destination_half(const Plan& plan) {
    std::vector<Part> parts = plan.parts;
    for (Part& part : parts) {
        part.src_bases = part.dst_bases;
        part.src_offsets = part.dst_offsets;
        for (Loop& loop : part.loops) loop.src_stride = loop.dst_stride;
    }
    return std::make_shared<const Plan>(std::move(parts));
}

PlanPtr checked_source_plan(std::vector<Part> parts, const std::vector<Region>& regions) {
    i64 words = 0;
    for (Part& part : parts) {
        words += part.num_words();
        if (words > kMaxPlanWords) throw fault("ProtocolError", "the receiver sent a plan that is too large");
        if (!lies_inside(part, regions)) {
            throw fault("ProtocolError", "the receiver asked for bytes outside the registered pools");
        }
        part.dst_bases.assign(part.src_bases.size(), 0);
        part.dst_offsets.assign(part.src_offsets.size(), 0);
        for (Loop& loop : part.loops) loop.dst_stride = 0;
    }
    if (parts.empty()) throw fault("ProtocolError", "the receiver asked for 0 bytes");
    return std::make_shared<const Plan>(std::move(parts));
}

void for_each_run(const Copy& copy, const std::function<bool(i64, i64, i64, i64)>& visit) {
    if (copy.src && copy.dst) {
        visit(copy.src, copy.dst, copy.nbytes(), copy.nbytes());
        return;
    }
    i64 at = copy.begin;
    i64 first = 0;
    for (const Part& part : copy.plan->parts) {
        const i64 last = first + part.nbytes();
        while (at < std::min(copy.end, last)) {
            const i64 within = (at - first) % part.run;
            const i64 size = std::min(part.run - within, copy.end - at);
            const auto [src, dst] = locate_run(part, (at - first) / part.run);
            const i64 done = at - copy.begin;
            const i64 from = copy.src ? copy.src + done : src + within;
            const i64 to = copy.dst ? copy.dst + done : dst + within;
            if (!visit(from, to, size, part.run)) return;
            at += size;
        }
        first = last;
    }
}

}  // namespace kvferry
