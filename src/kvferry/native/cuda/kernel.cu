// Copies bytes [begin, end) of a plan on the GPU. `table` has the parts of csrc/planning/plan.h, one after another:
//
//   pairs, bases, run, depth, the bits that are set in any source address, the same for the destinations,
//   depth x (count, source stride, destination stride),
//   source bases, destination bases, source offsets, destination offsets
//
// A segment is up to 32 words that lie side by side on both sides. Each lane of a warp works out the addresses of one
// segment, and then the whole warp copies those 32 segments. So the divisions are paid once a segment, not once a word.
//
// SMs differ in how quickly they reach memory, so warps draw their turns from a counter: the quicker ones take more.
typedef long long i64;
typedef unsigned long long u64;

#define THREADS 512
#define UNROLL 8  // loads that a thread keeps in flight
#define TURN_BYTES 8192  // the least that a warp copies for one draw
#define MAX_LOOPS 6
#define ALL_LANES 0xffffffffu

// A count, with what turns division of a 32-bit number by it into a multiplication.
struct Divisor {
    u64 count, magic;
};

// Zero between launches. Launches that may run at once each need their own.
struct Counters {
    u64 turns;
    unsigned finished_blocks;
};

struct Part {
    Divisor segments, pairs, loops[MAX_LOOPS];
    i64 src_strides[MAX_LOOPS], dst_strides[MAX_LOOPS];
    const i64 *src_bases, *dst_bases, *src_offsets, *dst_offsets;
    const char *dense_src;  // these two stand for their side from segment `first` on
    char *dense_dst;
    u64 first, count;
    int depth, segment_bytes, shift;  // a segment has 1 << shift words
};

__device__ Divisor divisor(u64 count) { return {count, ~0ull / count + 1}; }

// Returns n % d, and leaves n / d in n.
__device__ __forceinline__ u64 split(u64 &n, const Divisor &d) {
    const u64 before = n;
    if (n >> 32) n /= d.count;
    else if (d.magic) n = __umul64hi(d.magic, n);
    return before - n * d.count;
}

__device__ __forceinline__ void locate(const Part &p, u64 segment, i64 &src, i64 &dst) {
    u64 n = p.first + segment;
    src = dst = split(n, p.segments) * p.segment_bytes;
    for (int d = p.depth - 1; d >= 0; d--) {
        const u64 step = split(n, p.loops[d]);
        src += step * p.src_strides[d], dst += step * p.dst_strides[d];
    }
    const u64 pair = split(n, p.pairs);
    src = p.dense_src ? (i64)p.dense_src + segment * p.segment_bytes : src + __ldg(p.src_bases + n) + __ldg(p.src_offsets + pair);
    dst = p.dense_dst ? (i64)p.dense_dst + segment * p.segment_bytes : dst + __ldg(p.dst_bases + n) + __ldg(p.dst_offsets + pair);
}

// Copies the first `words` words of the warp's segments, U a lane at a time. `words` is a multiple of 32 * U if WHOLE.
template <typename Word, int U, bool WHOLE>
__device__ __forceinline__ void copy_segments(i64 src, i64 dst, int shift, int words) {
    const int lane = threadIdx.x % 32, within = lane & ((1 << shift) - 1);
    for (int at = 0; at < words; at += 32 * U) {
        Word held[U];
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int word = at + 32 * u + lane;
            const Word *from = (const Word *)__shfl_sync(ALL_LANES, src, word >> shift) + within;
            if (WHOLE || word < words) held[u] = __ldcg(from);
        }
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int word = at + 32 * u + lane;
            Word *to = (Word *)__shfl_sync(ALL_LANES, dst, word >> shift) + within;
            if (WHOLE || word < words) __stcs(to, held[u]);
        }
    }
}

template <typename Word>
__device__ __forceinline__ void copy_words(i64 src, i64 dst, int shift, int words) {
    if (words % (32 * UNROLL) == 0) copy_segments<Word, UNROLL, true>(src, dst, shift, words);
    else copy_segments<Word, 2, false>(src, dst, shift, words);
}

// Copies segments [first, end) of a part.
__device__ __forceinline__ void copy_turn(const Part &p, u64 first, u64 end, int width) {
    for (u64 segment = first; segment < end; segment += 32) {
        i64 from, to;
        locate(p, min(segment + threadIdx.x % 32, end - 1), from, to);
        const int words = (int)min(end - segment, 32ull) << p.shift;
        if (width == 16) copy_words<uint4>(from, to, p.shift, words);
        else if (width == 8) copy_words<u64>(from, to, p.shift, words);
        else if (width == 4) copy_words<unsigned>(from, to, p.shift, words);
        else if (width == 2) copy_words<unsigned short>(from, to, p.shift, words);
        else copy_words<unsigned char>(from, to, p.shift, words);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    kvferry_copy(const i64 *table, i64 begin, i64 end, const char *src, char *dst, Counters *counters) {
    __shared__ Part p;
    const unsigned warps = gridDim.x * (THREADS / 32);
    u64 turn = threadIdx.x / 32 * gridDim.x + blockIdx.x, first_turn = 0;  // counted over all parts
    for (i64 first = 0; begin < end;) {
        const i64 pairs = table[0], bases = table[1], run = table[2], depth = table[3];
        const i64 *loops = table + 6, *arrays = loops + 3 * depth;
        i64 nbytes = pairs * bases * run;
        for (int d = 0; d < depth; d++) nbytes *= loops[3 * d];
        const i64 size = min(end, first + nbytes) - begin;
        if (size > 0) {
            // The widest access that all addresses and sizes allow, and the most of them that always lie side by side.
            const i64 sizes = run | (begin - first) | size;
            const i64 all_bits = 16 | sizes | (src ? (i64)src : table[4]) | (dst ? (i64)dst : table[5]);
            const int width = all_bits & -all_bits, segment_bytes = min(sizes & -sizes, 32ll * width);
            __syncthreads();
            if (threadIdx.x < depth) {
                const int d = threadIdx.x;
                p.loops[d] = divisor(loops[3 * d]), p.src_strides[d] = loops[3 * d + 1], p.dst_strides[d] = loops[3 * d + 2];
            } else if (threadIdx.x == 32) {
                const int bits = __ffs(segment_bytes) - 1;
                p.segments = divisor(run >> bits), p.pairs = divisor(pairs), p.depth = depth;
                p.src_bases = arrays, p.dst_bases = arrays + bases;
                p.src_offsets = arrays + 2 * bases, p.dst_offsets = arrays + 2 * bases + pairs;
                p.dense_src = src, p.dense_dst = dst, p.first = (begin - first) >> bits, p.count = size >> bits;
                p.segment_bytes = segment_bytes, p.shift = __ffs(segment_bytes) - __ffs(width);
            }
            __syncthreads();
            const int shift = __ffs(max(TURN_BYTES, 32 * segment_bytes)) - __ffs(segment_bytes);  // segments a turn
            const u64 end_turn = first_turn + ((p.count - 1) >> shift) + 1;
            while (turn < end_turn) {
                const u64 drawn = threadIdx.x % 32 ? 0 : atomicAdd(&counters->turns, 1ull);  // it arrives meanwhile
                const u64 segment = (turn - first_turn) << shift;
                copy_turn(p, segment, min(segment + (1ull << shift), p.count), width);
                turn = warps + __shfl_sync(ALL_LANES, drawn, 0);
            }
            first_turn = end_turn;
            begin += size;
            if (src) src += size;
            if (dst) dst += size;
        }
        first += nbytes;
        table = arrays + 2 * (bases + pairs);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        if (atomicInc(&counters->finished_blocks, gridDim.x - 1) == gridDim.x - 1) counters->turns = 0;
    }
}
