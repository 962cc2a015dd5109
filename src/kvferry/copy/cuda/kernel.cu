// Expands a plan (see ../table.h) on the GPU. `widths` holds each part's access width in bytes.
typedef long long i64;
typedef unsigned long long u64;

#define THREADS 1024
#define UNROLL 4  // loads that a thread keeps in flight
#define MAX_LOOPS 6

// A count, with what turns division of a 32-bit number by it into a multiplication.
struct Divisor {
    u64 count, magic;
};

struct Part {
    Divisor words, pairs, loops[MAX_LOOPS];
    i64 src_strides[MAX_LOOPS], dst_strides[MAX_LOOPS];
    const i64 *src_bases, *dst_bases, *src_offsets, *dst_offsets;
    int depth;
};

__device__ Divisor divisor(u64 count) { return {count, ~0ull / count + 1}; }

// Returns n % d, and leaves n / d in n.
__device__ __forceinline__ unsigned split(unsigned &n, const Divisor &d) {
    unsigned before = n;
    u64 low = __umulhi((unsigned)d.magic, n);
    n = d.magic ? (unsigned)(((d.magic >> 32) * n + low) >> 32) : n;
    return before - n * (unsigned)d.count;
}

__device__ __forceinline__ u64 split(u64 &n, const Divisor &d) {
    u64 rest = n % d.count;
    n /= d.count;
    return rest;
}

// Copies words [first, first + count) of a part. A dense pointer stands for that side from `first` on.
template <typename Word, typename Index, int U>
__device__ __forceinline__ void copy_words(const Part &p, Index first, Index count, const Word *dense_src, Word *dense_dst,
                                           unsigned block) {
    for (u64 tile = (u64)block * (THREADS * U); tile < count; tile += (u64)gridDim.x * (THREADS * U)) {
        Index n[U], own[U];
        i64 src[U], dst[U];
#pragma unroll
        for (int u = 0; u < U; u++) {
            own[u] = min((Index)tile + u * THREADS + threadIdx.x, count - 1);
            n[u] = first + own[u];
            src[u] = dst[u] = (i64)split(n[u], p.words) * sizeof(Word);
        }
        for (int d = p.depth - 1; d >= 0; d--) {
#pragma unroll
            for (int u = 0; u < U; u++) {
                u64 step = split(n[u], p.loops[d]);
                src[u] += step * p.src_strides[d];
                dst[u] += step * p.dst_strides[d];
            }
        }
        Word words[U];
#pragma unroll
        for (int u = 0; u < U; u++) {
            Index pair = split(n[u], p.pairs);
            src[u] = dense_src ? (i64)(dense_src + own[u]) : src[u] + __ldg(p.src_bases + n[u]) + __ldg(p.src_offsets + pair);
            dst[u] = dense_dst ? (i64)(dense_dst + own[u]) : dst[u] + __ldg(p.dst_bases + n[u]) + __ldg(p.dst_offsets + pair);
        }
#pragma unroll
        for (int u = 0; u < U; u++) words[u] = __ldcg((const Word *)src[u]);
#pragma unroll
        for (int u = 0; u < U; u++)
            if ((Index)tile + u * THREADS + threadIdx.x < count) __stcs((Word *)dst[u], words[u]);
    }
}

template <typename Word>
__device__ __forceinline__ void copy_part(const Part &p, u64 nbytes, u64 offset, u64 size, const char *src, char *dst, unsigned block) {
    u64 first = offset / sizeof(Word), count = size / sizeof(Word);
    if (nbytes / sizeof(Word) < (1ull << 32) - THREADS * UNROLL)
        copy_words<Word, unsigned, UNROLL>(p, first, count, (const Word *)src, (Word *)dst, block);
    else
        copy_words<Word, u64, 1>(p, first, count, (const Word *)src, (Word *)dst, block);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    kvferry_copy(const i64 *table, const i64 *widths, i64 begin, i64 end, const char *src, char *dst) {
    __shared__ Part p;
    unsigned block = blockIdx.x;
    for (i64 first = 0; begin < end; widths++) {
        const i64 pairs = table[0], bases = table[1], run = table[2], depth = table[3], width = *widths;
        const i64 *loops = table + 4, *arrays = loops + 3 * depth;
        i64 nbytes = pairs * bases * run;
        for (int d = 0; d < depth; d++) nbytes *= loops[3 * d];
        const i64 size = min(end, first + nbytes) - begin;
        if (size > 0) {
            __syncthreads();
            if (threadIdx.x < depth) {
                const int d = threadIdx.x;
                p.loops[d] = divisor(loops[3 * d]), p.src_strides[d] = loops[3 * d + 1], p.dst_strides[d] = loops[3 * d + 2];
            } else if (threadIdx.x == 32) {
                p.words = divisor(run / width), p.pairs = divisor(pairs), p.depth = depth;
                p.src_bases = arrays, p.dst_bases = arrays + bases;
                p.src_offsets = arrays + 2 * bases, p.dst_offsets = arrays + 2 * bases + pairs;
            }
            __syncthreads();
            switch (width) {
                case 16: copy_part<uint4>(p, nbytes, begin - first, size, src, dst, block); break;
                case 8: copy_part<u64>(p, nbytes, begin - first, size, src, dst, block); break;
                case 4: copy_part<unsigned>(p, nbytes, begin - first, size, src, dst, block); break;
                case 2: copy_part<unsigned short>(p, nbytes, begin - first, size, src, dst, block); break;
                default: copy_part<unsigned char>(p, nbytes, begin - first, size, src, dst, block);
            }
            block = (block + 1) % gridDim.x;  // so that many small parts do not all fall to one block
            begin += size;
            if (src) src += size;
            if (dst) dst += size;
        }
        first += nbytes;
        table = arrays + 2 * (bases + pairs);
    }
}
