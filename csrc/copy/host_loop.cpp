#include "copy/host_loop.h"

#include <cstring>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvferry {
namespace {

constexpr i64 kReadAhead = 1024;

// Stores that pass the cache by save the read of each destination line. They pay when a copy outgrows the cache.
constexpr i64 kStreamingBytes = 4 * MiB;

char* pointer(i64 address) { return reinterpret_cast<char*>(address); }

// The hardware stops reading ahead at each page, and cannot guess where `next`, the following run, lies.
inline void copy_run(i64 dst, i64 src, i64 size, i64 next, [[maybe_unused]] bool streaming) {
#ifdef __SSE2__
    const i64 head = streaming ? -dst & 63 : 0;
    const i64 turn = size - std::min(size, kReadAhead);
    i64 at = 0;
    if (head && size < 1024) {
        streaming = false;
    } else if (head) {
        std::memcpy(pointer(dst), pointer(src), head);
        at = head;
    }
    for (; at + 64 <= size; at += 64) {
        __builtin_prefetch(pointer(at < turn ? src + at + kReadAhead : next + at - turn), 0, 2);
        const auto* from = reinterpret_cast<const __m128i*>(src + at);
        auto* to = reinterpret_cast<__m128i*>(dst + at);
        __m128i line[4];
#pragma GCC unroll 4
        for (int n = 0; n < 4; n++) line[n] = _mm_loadu_si128(from + n);
#pragma GCC unroll 4
        for (int n = 0; n < 4; n++) {
            if (streaming) {
                _mm_stream_si128(to + n, line[n]);
            } else {
                _mm_storeu_si128(to + n, line[n]);
            }
        }
    }
    if (at < size) std::memcpy(pointer(dst + at), pointer(src + at), size - at);
#else
    __builtin_prefetch(pointer(next));
    std::memcpy(pointer(dst), pointer(src), size);
#endif
}

template <int kSize>
void copy_words(i64 dst, i64 src, const Loop& row) {
    for (i64 n = 0; n < row.count; n++) {
        std::memcpy(pointer(dst + n * row.dst_stride), pointer(src + n * row.src_stride), kSize);
    }
}

// Copies whole runs along the innermost loop. Short ones read ahead by several, into the row at `next`.
inline void copy_row(i64 dst, i64 src, const Loop row, i64 run, i64 next, bool streaming) {
    switch (run) {
        case 1:
            return copy_words<1>(dst, src, row);
        case 2:
            return copy_words<2>(dst, src, row);
        case 4:
            return copy_words<4>(dst, src, row);
        case 8:
            return copy_words<8>(dst, src, row);
        case 16:
            return copy_words<16>(dst, src, row);
    }
    const i64 lead = std::min(row.count, ceil_div(kReadAhead, run));
    for (i64 n = 0; n < row.count; n++) {
        const i64 ahead = n + lead;
        const i64 soon = ahead < row.count ? src + ahead * row.src_stride : next + (ahead - row.count) * row.src_stride;
        copy_run(dst + n * row.dst_stride, src + n * row.src_stride, run, soon, streaming);
    }
}

// A position in a part: a base, a pair of offsets and the outer loops. The innermost loop is one row.
class RowCursor {
public:
    RowCursor(const Part& part, i64 row) : part_(part), depth_(static_cast<int>(part.loops.size()) - 1) {
        for (int d = depth_ - 1; d >= 0; d--) {
            index_[d] = row % part.loops[d].count;
            row /= part.loops[d].count;
        }
        pair_ = row % length(part.src_offsets);
        base_ = row / length(part.src_offsets);
    }

    void advance() {
        for (int d = depth_ - 1; d >= 0; d--) {
            if (++index_[d] < part_.loops[d].count) return;
            index_[d] = 0;
        }
        if (++pair_ < length(part_.src_offsets)) return;
        pair_ = 0;
        base_++;
    }

    i64 src() const { return outer(&Loop::src_stride) + part_.src_bases[base_] + part_.src_offsets[pair_]; }
    i64 dst() const { return outer(&Loop::dst_stride) + part_.dst_bases[base_] + part_.dst_offsets[pair_]; }

private:
    i64 outer(i64 Loop::*stride) const {
        i64 offset = 0;
        for (int d = 0; d < depth_; d++) offset += index_[d] * part_.loops[d].*stride;
        return offset;
    }

    const Part& part_;
    const int depth_;
    i64 base_, pair_, index_[kMaxLoops] = {};
};

// Copies `left` bytes of a part from `offset` on. A dense address stands for its side from `offset` on.
void copy_part(const Part& part, i64 offset, i64 left, i64 dense_src, i64 dense_dst, bool streaming) {
    const i64 run = part.run;
    const Loop inner = part.loops.empty() ? Loop{} : part.loops.back();
    const i64 src_step = dense_src ? run : inner.src_stride;
    const i64 dst_step = dense_dst ? run : inner.dst_stride;
    RowCursor row(part, offset / run / inner.count);
    i64 column = offset / run % inner.count;
    for (i64 within = offset % run; left; within = 0) {
        const i64 src = dense_src ? dense_src : row.src() + column * src_step + within;
        const i64 dst = dense_dst ? dense_dst : row.dst() + column * dst_step + within;
        const i64 whole = within ? 0 : std::min(inner.count - column, left / run);
        const i64 moved = whole ? whole * run : std::min(run - within, left);
        left -= moved;
        column += whole ? whole : 1;
        if (column == inner.count) {
            column = 0;
            row.advance();
        }
        const i64 next = dense_src || !left ? src + moved : row.src() + column * src_step;
        if (whole) {
            copy_row(dst, src, {whole, src_step, dst_step}, run, next, streaming);
        } else {
            copy_run(dst, src, moved, next, streaming);
        }
        if (dense_src) dense_src += moved;
        if (dense_dst) dense_dst += moved;
    }
}

}  // namespace

void run_copy(const Copy& copy) {
    if (copy.src && copy.dst) {
        std::memcpy(pointer(copy.dst), pointer(copy.src), copy.nbytes());
        return;
    }
    const bool streaming = !copy.dst && copy.plan->nbytes >= kStreamingBytes;
    i64 at = copy.begin;
    i64 first = 0;
    for (auto part = copy.plan->parts.begin(); at < copy.end; ++part) {
        const i64 last = first + part->nbytes();
        const i64 size = std::min(copy.end, last) - at;
        if (size > 0) {
            const i64 done = at - copy.begin;
            copy_part(*part, at - first, size, copy.src ? copy.src + done : 0, copy.dst ? copy.dst + done : 0,
                      streaming);
            at += size;
        }
        first = last;
    }
#ifdef __SSE2__
    if (streaming) _mm_sfence();
#endif
}

}  // namespace kvferry
