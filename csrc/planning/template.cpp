#include "planning/template.h"

#include <map>

namespace kvferry {
namespace {

struct Run {
    i64 dst, src, size;
    bool operator<(const Run& other) const { return std::tie(dst, src) < std::tie(other.dst, other.src); }
};
using RunsByLoops = std::map<std::vector<Loop>, std::vector<Run>>;

std::vector<Run> join_neighbours(std::vector<Run> runs) {
    std::sort(runs.begin(), runs.end());
    std::vector<Run> joined;
    for (const Run& run : runs) {
        Run* last = joined.empty() ? nullptr : &joined.back();
        if (last && run.dst == last->dst + last->size && run.src == last->src + last->size) {
            last->size += run.size;
        } else {
            joined.push_back(run);
        }
    }
    return joined;
}

// Joins runs of different buffers that touch on both sides. A longer run may in turn swallow a loop.
RunsByLoops merge_neighbours(RunsByLoops runs) {
    for (bool changed = true; changed;) {
        changed = false;
        RunsByLoops merged;
        for (const auto& [loops, pieces] : runs) {
            const std::vector<Run> joined = join_neighbours(pieces);
            changed |= joined.size() < pieces.size();
            for (Run run : joined) {
                std::vector<Loop> left = loops;
                merge_loops(left, run.size);
                merged[left].push_back(run);
            }
        }
        runs = std::move(merged);
    }
    return runs;
}

// One part for each length of run. Loops beyond kMaxLoops are unrolled.
void append_parts(std::vector<Loop> loops, std::vector<Run> runs, std::vector<Part>& parts) {
    for (; length(loops) > kMaxLoops; loops.erase(loops.begin())) {
        std::vector<Run> unrolled;
        for (const Run& run : runs) {
            for (i64 n = 0; n < loops[0].count; n++) {
                unrolled.push_back({run.dst + n * loops[0].dst_stride, run.src + n * loops[0].src_stride, run.size});
            }
        }
        runs = std::move(unrolled);
    }
    std::map<i64, Part> by_size;
    for (const Run& run : runs) {
        by_size[run.size].src_bases.push_back(run.src);
        by_size[run.size].dst_bases.push_back(run.dst);
    }
    for (auto& [size, part] : by_size) {
        part.run = size;
        part.loops = loops;
        parts.push_back(std::move(part));
    }
}

}  // namespace

bool Selection::takes(const Match& match) const {
    if (layers && !std::binary_search(layers->begin(), layers->end(), match.layer)) return false;
    return !contains(src_excluded, match.src_view) && !contains(dst_excluded, match.dst_view);
}

void merge_loops(std::vector<Loop>& loops, i64& run) {
    std::stable_sort(loops.begin(), loops.end(),
                     [](const Loop& a, const Loop& b) { return a.dst_stride < b.dst_stride; });
    std::vector<Loop> merged{{run, 1, 1}};
    for (const Loop& loop : loops) {
        Loop& inner = merged.back();
        if (loop.src_stride == inner.count * inner.src_stride && loop.dst_stride == inner.count * inner.dst_stride) {
            inner.count *= loop.count;
        } else if (loop.count > 1) {
            merged.push_back(loop);
        }
    }
    run = merged[0].count;
    loops.assign(merged.rbegin(), merged.rend() - 1);
}

Template compile_template(const std::vector<Shape>& shapes, const Selection& selection) {
    std::map<std::tuple<Digits, Digits, Digits, Digits>, RunsByLoops> by_locators;
    for (const Shape& shape : shapes) {
        std::vector<Loop> loops = shape.loops;
        i64 run = shape.itemsize;
        merge_loops(loops, run);
        for (const Match& match : shape.matches) {
            if (!selection.takes(match)) continue;
            auto& runs = by_locators[{shape.src.block, shape.src.token, shape.dst.block, shape.dst.token}][loops];
            for (auto [src, dst] : shape.starts) {
                runs.push_back({match.dst_address + dst, match.src_address + src, run});
            }
        }
    }
    Template compiled;
    for (auto& [locators, runs] : by_locators) {
        const auto& [src_block, src_token, dst_block, dst_token] = locators;
        Nests nests{{src_block, src_token}, {dst_block, dst_token}, {}};
        for (auto& [loops, pieces] : merge_neighbours(std::move(runs))) append_parts(loops, pieces, nests.parts);
        compiled.push_back(std::move(nests));
    }
    return compiled;
}

}  // namespace kvferry
