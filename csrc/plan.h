/* A plan as the copy loops read it: int64 words, part after part.
 *
 *   pairs, bases, run, depth,
 *   depth x (count, source stride, destination stride),   outer to inner
 *   source bases, destination bases, source offsets, destination offsets
 *
 * A plan's bytes are ordered by part, base, pair, then loops. A dense side holds them in that order.
 */
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define MAX_LOOPS 6
#define READ_AHEAD 1024
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef struct {
    int64_t pairs, bases, run, depth, nbytes, words;
    const int64_t *loops, *src_bases, *dst_bases, *src_offsets, *dst_offsets;
} Part;

static Part read_part(const int64_t *word) {
    Part p = {.pairs = word[0], .bases = word[1], .run = word[2], .depth = word[3], .loops = word + 4};
    p.src_bases = p.loops + 3 * p.depth;
    p.dst_bases = p.src_bases + p.bases;
    p.src_offsets = p.dst_bases + p.bases;
    p.dst_offsets = p.src_offsets + p.pairs;
    p.words = p.dst_offsets + p.pairs - word;
    p.nbytes = p.pairs * p.bases * p.run;
    for (int d = 0; d < p.depth; d++) p.nbytes *= p.loops[3 * d];
    return p;
}

/* The hardware stops reading ahead at each page, and cannot guess where `next`, the following run, lies.
 * Stores that pass the cache by save the read of each destination line. They pay when a copy outgrows the cache. */
static inline void copy_run(char *dst, const char *src, int64_t size, const char *next, int streaming) {
#ifdef __SSE2__
    int64_t head = streaming ? -(uintptr_t)dst & 63 : 0, turn = size - MIN(size, READ_AHEAD), at = 0;
    if (head && size < 1024) streaming = 0;
    else if (head) memcpy(dst, src, at = head);
    for (; at + 64 <= size; at += 64) {
        __builtin_prefetch(at < turn ? src + at + READ_AHEAD : next + at - turn, 0, 2);
        __m128i line[4];
        for (int n = 0; n < 4; n++) line[n] = _mm_loadu_si128((const __m128i *)(src + at) + n);
        for (int n = 0; n < 4; n++) {
            if (streaming) _mm_stream_si128((__m128i *)(dst + at) + n, line[n]);
            else _mm_storeu_si128((__m128i *)(dst + at) + n, line[n]);
        }
    }
    if (at < size) memcpy(dst + at, src + at, size - at);
#else
    __builtin_prefetch(next);
    memcpy(dst, src, size);
#endif
}

/* A position in a part: a base, a pair and the outer loops. The innermost loop is one row. */
typedef struct {
    int64_t base, pair, index[MAX_LOOPS];
} Cursor;

static inline void next_row(const Part *p, Cursor *at) {
    for (int d = p->depth - 2; d >= 0; d--) {
        if (++at->index[d] < p->loops[3 * d]) return;
        at->index[d] = 0;
    }
    if (++at->pair == p->pairs) at->pair = 0, at->base++;
}

static inline char *row_address(const Part *p, const Cursor *at, int to) {
    int64_t address = to ? p->dst_bases[at->base] + p->dst_offsets[at->pair] : p->src_bases[at->base] + p->src_offsets[at->pair];
    for (int d = 0; d < p->depth - 1; d++) address += at->index[d] * p->loops[3 * d + 1 + to];
    return (char *)address;
}

#define COPY_WORDS(size) \
    for (int64_t n = 0; n < whole; n++) memcpy(dst + n * dst_step, src + n * src_step, size)

/* Copy `left` bytes of a part from `offset` on. A dense pointer stands for that side from `offset` on. */
static void copy_part(const Part *p, int64_t offset, int64_t left, const char *dense_src, char *dense_dst, int streaming) {
    const int64_t run = p->run, *inner = p->depth ? p->loops + 3 * (p->depth - 1) : (const int64_t[]){1, 0, 0};
    const int64_t src_step = dense_src ? run : inner[1], dst_step = dense_dst ? run : inner[2];
    int64_t within = offset % run, row = offset / run / inner[0], column = offset / run % inner[0];
    Cursor at;
    for (int d = p->depth - 2; d >= 0; d--) at.index[d] = row % p->loops[3 * d], row /= p->loops[3 * d];
    at.pair = row % p->pairs, at.base = row / p->pairs;

    while (left) {
        const char *src = dense_src ? dense_src : row_address(p, &at, 0) + column * src_step + within;
        char *dst = dense_dst ? dense_dst : row_address(p, &at, 1) + column * dst_step + within;
        int64_t whole = within ? 0 : MIN(inner[0] - column, left / run), moved = whole ? whole * run : MIN(run - within, left);
        column += whole ? whole : 1;
        if (column == inner[0]) column = 0, next_row(p, &at);
        left -= moved, within = 0;

        const char *next = dense_src ? src + moved : left ? row_address(p, &at, 0) + column * src_step : src;
        if (!whole) copy_run(dst, src, moved, next, streaming);
        else if (run == 1) COPY_WORDS(1);
        else if (run == 2) COPY_WORDS(2);
        else if (run == 4) COPY_WORDS(4);
        else if (run == 8) COPY_WORDS(8);
        else if (run == 16) COPY_WORDS(16);
        else /* Short runs read ahead by several, into the next row. */
            for (int64_t n = 0, lead = MIN(whole, (READ_AHEAD + run - 1) / run); n < whole; n++) {
                const char *ahead = n + lead < whole ? src + (n + lead) * src_step : next + (n + lead - whole) * src_step;
                copy_run(dst + n * dst_step, src + n * src_step, run, ahead, streaming);
            }
        if (dense_src) dense_src += moved;
        if (dense_dst) dense_dst += moved;
    }
}

/* Copy bytes [begin, end) of a plan. A dense pointer stands for that side from `begin` on. */
static void copy_range(const int64_t *table, int64_t begin, int64_t end, const char *src, char *dst, int streaming) {
    for (int64_t first = 0; begin < end;) {
        Part part = read_part(table);
        int64_t size = MIN(end, first + part.nbytes) - begin;
        if (size > 0) {
            copy_part(&part, begin - first, size, src, dst, streaming);
            begin += size;
            if (src) src += size;
            if (dst) dst += size;
        }
        first += part.nbytes, table += part.words;
    }
#ifdef __SSE2__
    if (streaming) _mm_sfence();
#endif
}

/* Lists one side of bytes [begin, end), up to the first part with runs below `shortest`. Returns the count. */
static int list_runs(const int64_t *table, int64_t begin, int64_t end, int to, int64_t shortest, struct iovec *runs, int most) {
    int count = 0;
    for (int64_t first = 0; begin < end;) {
        Part p = read_part(table);
        while (begin < MIN(end, first + p.nbytes)) {
            if (p.run < shortest || count == most) return count;
            int64_t n = (begin - first) / p.run, address = (begin - first) % p.run, size = MIN(p.run - address, end - begin);
            for (int d = p.depth - 1; d >= 0; d--) address += n % p.loops[3 * d] * p.loops[3 * d + 1 + to], n /= p.loops[3 * d];
            address += (to ? p.dst_bases : p.src_bases)[n / p.pairs] + (to ? p.dst_offsets : p.src_offsets)[n % p.pairs];
            runs[count++] = (struct iovec){(void *)address, size};
            begin += size;
        }
        first += p.nbytes, table += p.words;
    }
    return count;
}

static int64_t any_bits(const int64_t *words, int64_t count, int step) {
    int64_t bits = 0;
    for (int64_t n = 0; n < count; n++) bits |= words[n * step];
    return bits;
}

/* For the GPU, two words for each part up to `end`: the widest access that all its addresses and sizes allow, up to
 * 16 bytes, and the most such accesses, up to 32, that always lie side by side. Returns the number of words. */
static int64_t align_range(const int64_t *table, int64_t begin, int64_t end, int64_t src, int64_t dst, int64_t *out) {
    int64_t count = 0;
    for (int64_t first = 0; first < end;) {
        Part p = read_part(table);
        int64_t from = begin > first ? begin : first, sizes = p.run | (from - first) | MIN(end - first, p.nbytes);
        int64_t bits = 16 | sizes;
        bits |= src ? src + from - begin : any_bits(p.src_bases, p.bases, 1) | any_bits(p.src_offsets, p.pairs, 1) | any_bits(p.loops + 1, p.depth, 3);
        bits |= dst ? dst + from - begin : any_bits(p.dst_bases, p.bases, 1) | any_bits(p.dst_offsets, p.pairs, 1) | any_bits(p.loops + 2, p.depth, 3);
        int64_t width = bits & -bits;
        out[count++] = width, out[count++] = MIN((sizes & -sizes) / width, 32);
        first += p.nbytes, table += p.words;
    }
    return count;
}
