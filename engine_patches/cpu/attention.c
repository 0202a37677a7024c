/* Causal attention of the new tokens over a paged KV cache, read in place, eight keys at a time.
 * Keys and values are [slot][kv_heads][dim]; dim is a multiple of 8, at most MAX_DIM. */
#include "vectors.h"

#define MAX_DIM 256
#define QUERIES 16 /* rows that share one pass over the cache */

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (i8){__VA_ARGS__})
#endif

INLINE f8 pair_sums(f8 a, f8 b) {
  return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

INLINE f8 lane_sums(const f8 v[8]) { /* lane j: the sum of v[j] */
  f8 a = pair_sums(pair_sums(v[0], v[1]), pair_sums(v[2], v[3]));
  f8 b = pair_sums(pair_sums(v[4], v[5]), pair_sums(v[6], v[7]));
  return SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

/* One head of the keys from `first` on. Past the end it repeats the last, which softmax masks. */
INLINE void load_block(float block[8][MAX_DIM + 8], const stored *head, const int32_t *slots,
                       int64_t first, int64_t total, int64_t stride, int64_t dim) {
  for (int j = 0; j < 8; j++) {
    const stored *from = head + slots[MIN(first + j, total - 1)] * stride;
    const char *next = (const char *)(head + slots[MIN(first + j + 8, total - 1)] * stride);
    for (size_t byte = 0; byte < dim * sizeof(stored); byte += 64)
      __builtin_prefetch(next + byte, 0, 2);
    for (int64_t d = 0; d < dim; d++) block[j][d] = widen(from[d]);
  }
}

static void softmax(float *scores, int64_t visible, int64_t padded) {
  for (int64_t t = visible; t < padded; t++) scores[t] = -INFINITY;
  f8 *blocks = (f8 *)scores, most = blocks[0], sum = {0};
  for (int64_t b = 1; b < padded / 8; b++) most = choose8(blocks[b] > most, blocks[b], most);
  float peak = most[0], mass = 0;
  for (int j = 1; j < 8; j++) peak = most[j] > peak ? most[j] : peak;
  for (int64_t b = 0; b < padded / 8; b++) sum += blocks[b] = exp8(blocks[b] - peak);
  for (int j = 0; j < 8; j++) mass += sum[j];
  for (int64_t b = 0; b < padded / 8; b++) blocks[b] *= 1 / mass;
}

/* The last `rows` of `total` tokens, for the KV heads from `low` up to `high`. */
INLINE int attend(const float *queries, int64_t query_stride, const stored *keys,
                  const stored *values, float *out, const int32_t *slots, int64_t rows,
                  int64_t total, int64_t low, int64_t high, int64_t heads, int64_t kv_heads,
                  int64_t dim, float scale) {
  int64_t share = heads / kv_heads, padded = (total + 7) / 8 * 8, pitch = padded | 8;
  float block[8][MAX_DIM + 8] __attribute__((aligned(64)));
  float *scores = malloc(sizeof(float) * (high - low) * share * rows * pitch);
  if (!scores) return 1;
#define EACH_QUERY(kv) \
  for (int64_t h = kv * share; h < (kv + 1) * share; h++) for (int64_t r = 0; r < rows; r++)
#define SCORES (scores + ((h - low * share) * rows + r) * pitch)
  for (int64_t t = 0; t < total; t += 8)
    for (int64_t kv = low; kv < high; kv++) {
      load_block(block, keys + kv * dim, slots, t, total, kv_heads * dim, dim);
      EACH_QUERY(kv) {
        const float *query = queries + r * query_stride + h * dim;
        f8 dots[8] = {{0}};
        for (int64_t d = 0; d < dim; d += 8)
          UNROLL for (int j = 0; j < 8; j++) dots[j] += *(f8 *)(query + d) * *(f8 *)&block[j][d];
        *(f8 *)(SCORES + t) = lane_sums(dots) * scale;
      }
    }
  for (int64_t kv = low; kv < high; kv++) EACH_QUERY(kv) {
    softmax(SCORES, total - rows + r + 1, padded);
    memset(out + (r * heads + h) * dim, 0, sizeof(float) * dim);
  }
  for (int64_t t = 0; t < total; t += 8)
    for (int64_t kv = low; kv < high; kv++) {
      load_block(block, values + kv * dim, slots, t, total, kv_heads * dim, dim);
      EACH_QUERY(kv) {
        float weights[8], *sums = out + (r * heads + h) * dim;
        memcpy(weights, SCORES + t, sizeof weights);
        UNROLL for (int64_t d = 0; d < dim; d += 8) {
          f8 sum = *(f8 *)(sums + d);
          UNROLL for (int j = 0; j < 8; j++) sum += *(f8 *)&block[j][d] * weights[j];
          *(f8 *)(sums + d) = sum;
        }
      }
    }
  free(scores);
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
        rows = MIN(left, QUERIES);
#define ATTEND(dim)                                                                               \
  attend(queries + row * query_stride, query_stride, keys, values, out + row * heads * dim, slots, \
         rows, sequences->totals[s] - left + rows, low, high, heads, kv_heads, dim, scale)
        failed |= dim == 64 ? ATTEND(64) : dim == 128 ? ATTEND(128) : ATTEND(dim);
      }
    }
  }
  return failed;
}
