/* Causal attention of the new tokens over a paged KV cache, read in place, with an online softmax.
 * Keys and values are [slot][kv_heads][dim]; dim is a multiple of 8, at most MAX_DIM.
 * The products prefetch the next block a line at a time, so that a few rows hide behind the reading
 * of the cache. In a burst, prefetches would stall the core instead. */
#include "vectors.h"

#define MAX_DIM 256
#define ROWS 48   /* that share one pass over the cache */
#define CHUNK 128 /* keys, from a multiple of it, whose scores are held at once */
#define TILE 6    /* queries whose sums fit in 16 vector registers */
#define PARTS (int)(sizeof(uint32_t) / sizeof(stored)) /* elements in a 32-bit word */

typedef struct { /* one head of one row */
  float scores[CHUNK];
  wide sums[MAX_DIM / LANES]; /* [vector of words][part] */
  wide mass;
  const float *query;
  float peak;
} __attribute__((aligned(64))) Query;

typedef const uint32_t __attribute__((may_alias)) *Words;

typedef struct { /* LANES tokens, and those that are read after them */
  Words now[LANES], next[LANES];
} Block;

INLINE wide_bits load(Words from, int64_t left) { /* zeros past the head's end */
  wide_bits words = {0};
  if (left >= LANES) return *(const wide_bits *)from;
  memcpy(&words, from, left * sizeof *from);
  return words;
}

INLINE wide part(wide_bits words, int index) {
  if (PARTS == 1) return (wide)words;
  if (index) return (wide)(words & 0xFFFF0000u);
  return (wide)(words << 16);
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (wide_bits){__VA_ARGS__})
#endif
#define LANE(j, size, add) (j + add + ((j) & size ? LANES - size : 0))
#define LANES_4(j, ...) \
  LANE(j, __VA_ARGS__), LANE(j + 1, __VA_ARGS__), LANE(j + 2, __VA_ARGS__), LANE(j + 3, __VA_ARGS__)
#define LANES_8(j, ...) LANES_4(j, __VA_ARGS__), LANES_4(j + 4, __VA_ARGS__)
#define LANES_16(j, ...) LANES_8(j, __VA_ARGS__), LANES_8(j + 8, __VA_ARGS__)
#define JOIN(a, b) a##b
#define ALL_LANES(lanes, ...) JOIN(LANES_, lanes)(0, __VA_ARGS__)

INLINE void transpose(wide_bits rows[LANES]) {
#define SWAP_BLOCKS(size)                                         \
  UNROLL for (int i = 0; i < LANES; i++) if (!(i & size)) {       \
    wide_bits a = rows[i], b = rows[i + size];                    \
    rows[i] = SHUFFLE(a, b, ALL_LANES(LANES, size, 0));           \
    rows[i + size] = SHUFFLE(a, b, ALL_LANES(LANES, size, size)); \
  }
  SWAP_BLOCKS(1) SWAP_BLOCKS(2)
#if LANES > 4
  SWAP_BLOCKS(4)
#endif
#if LANES > 8
  SWAP_BLOCKS(8)
#endif
}

/* `count` is a constant after inlining. A vector of `keys` has one word of each key. */
INLINE void score(int count, Query *queries, int64_t at, const wide_bits *keys, const Block *block,
                  int64_t head, int64_t words, float scale) {
  wide dots[TILE][PARTS] = {0};
  for (int64_t w = 0; w < words; w++) {
    __builtin_prefetch(block->next[w % LANES] + head + w / LANES * LANES, 0, 2);
    UNROLL for (int q = 0; q < count; q++)
      UNROLL for (int p = 0; p < PARTS; p++)
        dots[q][p] += part(keys[w], p) * queries[q].query[w * PARTS + p];
  }
  UNROLL for (int q = 0; q < count; q++) {
    if (PARTS > 1) dots[q][0] += dots[q][PARTS - 1];
    *(wide *)(queries[q].scores + at) = dots[q][0] * scale;
  }
}

INLINE void add_values(int count, Query *queries, int64_t at, const Block *block, int64_t head,
                       int64_t words) {
  for (int64_t w = 0; w < words; w += LANES) {
    wide sums[TILE][PARTS];
#define EACH_SUM UNROLL for (int q = 0; q < count; q++) UNROLL for (int p = 0; p < PARTS; p++)
    EACH_SUM sums[q][p] = queries[q].sums[w / LANES * PARTS + p];
    for (int j = 0; j < LANES; j++) {
      __builtin_prefetch(block->next[j] + head + w, 0, 2);
      wide_bits values = load(block->now[j] + head + w, words - w);
      EACH_SUM sums[q][p] += part(values, p) * queries[q].scores[at + j];
    }
    EACH_SUM queries[q].sums[w / LANES * PARTS + p] = sums[q][p];
  }
}

/* Turns a chunk's scores into weights. A chunk with nothing visible changes no bit. */
static void weigh(Query *query, int64_t visible, int64_t size, int64_t vectors) {
  for (int64_t t = visible < 0 ? 0 : visible; t < size; t++) query->scores[t] = -INFINITY;
  wide *blocks = (wide *)query->scores, most = blocks[0];
  for (int64_t b = 1; b < size / LANES; b++) most = choose(blocks[b] > most, blocks[b], most);
  float peak = query->peak;
  for (int j = 0; j < LANES; j++) peak = most[j] > peak ? most[j] : peak;
  if (peak > query->peak) {
    float factor = expf(query->peak - peak);
    for (int64_t v = 0; v < vectors; v++) query->sums[v] *= factor;
    query->mass *= factor;
    query->peak = peak;
  }
  wide mass = query->mass;
  for (int64_t b = 0; b < size / LANES; b++) mass += blocks[b] = exponential(blocks[b] - peak);
  query->mass = mass;
}

/* Past the end a block repeats the last token, whose score is masked. */
INLINE void find(Words tokens[LANES], const stored *cache, const int32_t *slots, int64_t first,
                 int64_t total, int64_t stride) {
  for (int j = 0; j < LANES; j++)
    tokens[j] = (Words)(cache + slots[MIN(first + j, total - 1)] * stride);
}

#define CASE(size, function, queries, ...)    \
  case size:                                  \
    function(size, queries + q, __VA_ARGS__); \
    break;
#define IN_TILES(count, ...)                                                \
  for (int64_t q = 0; q < count; q += TILE) switch (MIN(count - q, TILE)) { \
      CASE(1, __VA_ARGS__) CASE(2, __VA_ARGS__) CASE(3, __VA_ARGS__)        \
      CASE(4, __VA_ARGS__) CASE(5, __VA_ARGS__) CASE(6, __VA_ARGS__)        \
    }

/* The last `rows` of `total` tokens, for the KV heads from `low` up to `high`. */
INLINE int attend(const float *queries, int64_t query_stride, const stored *keys,
                  const stored *values, float *out, const int32_t *slots, int64_t rows,
                  int64_t total, int64_t low, int64_t high, int64_t heads, int64_t kv_heads,
                  int64_t dim, float scale) {
  int64_t share = heads / kv_heads, count = share * rows, stride = kv_heads * dim;
  int64_t words = dim / PARTS, vectors = (words + LANES - 1) / LANES * PARTS;
  Query *all = aligned_alloc(64, sizeof(Query) * (high - low) * count);
  if (!all) return 1;
#define EACH_QUERY                                            \
  for (int64_t h = low * share, i = 0; h < high * share; h++) \
    for (int64_t r = 0; r < rows; r++, i++)
  EACH_QUERY {
    all[i].query = queries + r * query_stride + h * dim;
    all[i].peak = -INFINITY;
    all[i].mass = (wide){0};
    memset(all[i].sums, 0, sizeof(wide) * vectors);
  }
  Block block;
  for (int64_t first = 0; first < total; first += CHUNK) {
    int64_t size = MIN(CHUNK, (total - first + LANES - 1) / LANES * LANES);
    for (int64_t at = 0; at < size; at += LANES) {
      int more = at + LANES < size;
      find(block.now, keys, slots, first + at, total, stride);
      find(block.next, more ? keys : values, slots, first + (more ? at + LANES : 0), total, stride);
      for (int64_t kv = low; kv < high; kv++) {
        wide_bits turned[MAX_DIM / PARTS];
        for (int64_t w = 0; w < words; w += LANES) {
          wide_bits square[LANES];
          UNROLL for (int j = 0; j < LANES; j++)
            square[j] = load(block.now[j] + kv * words + w, words - w);
          transpose(square);
          UNROLL for (int j = 0; j < LANES; j++) turned[w + j] = square[j];
        }
        Query *its = all + (kv - low) * count;
        IN_TILES(count, score, its, at, turned, &block, kv * words, words, scale)
      }
    }
    EACH_QUERY weigh(all + i, total - rows + r + 1 - first, size, vectors);
    for (int64_t at = 0; at < size; at += LANES) {
      int more = at + LANES < size;
      find(block.now, values, slots, first + at, total, stride);
      find(block.next, more ? values : keys, slots, first + at + LANES, total, stride);
      for (int64_t kv = low; kv < high; kv++)
        IN_TILES(count, add_values, all + (kv - low) * count, at, &block, kv * words, words)
    }
  }
  EACH_QUERY {
    float mass = 0, *to = out + (r * heads + h) * dim;
    for (int j = 0; j < LANES; j++) mass += all[i].mass[j];
    for (int64_t w = 0; w < words; w++)
      for (int p = 0; p < PARTS; p++)
        to[w * PARTS + p] = all[i].sums[w / LANES * PARTS + p][w % LANES] / mass;
  }
  free(all);
  return 0;
}

int attention(const float *queries, int64_t query_stride, const stored *keys, const stored *values,
              float *out, const Sequences *sequences, int64_t heads, int64_t kv_heads, int64_t dim,
              float scale, int64_t threads) {
  int failed = 0;
  int64_t parts = MIN(threads, kv_heads);
#pragma omp parallel for num_threads(parts) if (parts > 1) reduction(| : failed)
  for (int64_t part = 0; part < parts; part++) {
    int64_t low = kv_heads * part / parts, high = kv_heads * (part + 1) / parts, row = 0;
    for (int64_t s = 0; s < sequences->count; s++) {
      const int32_t *slots = sequences->table + sequences->table_rows[s] * sequences->table_stride;
      for (int64_t left = sequences->widths[s], rows; left; left -= rows, row += rows) {
        rows = MIN(left, ROWS);
#define ATTEND(dim)                                                                               \
  attend(queries + row * query_stride, query_stride, keys, values, out + row * heads * dim, slots, \
         rows, sequences->totals[s] - left + rows, low, high, heads, kv_heads, dim, scale)
        failed |= dim == 64 ? ATTEND(64) : dim == 128 ? ATTEND(128) : ATTEND(dim);
      }
    }
  }
  return failed;
}
