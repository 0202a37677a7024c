/* All decoder layers of a Llama in one call. Run one operation at a time from Python, a small
 * model spends more time between its matmuls than in them. */
#include "vectors.h"

typedef struct {
  const stored *attention_norm, *qkv, *output, *mlp_norm, *gate_up, *down;
  stored *keys, *values;
} Layer;

typedef struct {
  int64_t depth, hidden, intermediate, heads, kv_heads, dim;
  float epsilon, scale;
  const Layer *layers;
  const stored *final_norm;
  const float *rotations; /* [position][dim]: cosines, then sines */
} Llama;

/* residual += change, unless that is NULL; out = RMSNorm(residual). `out` may be `change`. */
static void add_norm(const Llama *m, float *residual, const float *change, const stored *weight,
                     float *out, int64_t rows) {
  for (int64_t at = 0; at < rows * m->hidden; at += m->hidden) {
    f8 squares = {0};
    for (int64_t i = at; i < at + m->hidden; i += 8) {
      if (change) *(f8 *)(residual + i) += *(const f8 *)(change + i);
      squares += *(f8 *)(residual + i) * *(f8 *)(residual + i);
    }
    float sum = 0;
    for (int j = 0; j < 8; j++) sum += squares[j];
    float factor = 1 / sqrtf(sum / m->hidden + m->epsilon);
    for (int64_t i = 0; i < m->hidden; i++)
      out[at + i] = residual[at + i] * factor * widen(weight[i]);
  }
}

static void rotate_and_cache(const Llama *m, const Layer *layer, float *qkv, int64_t position,
                             int64_t slot) {
  int64_t half = m->dim / 2, size = m->kv_heads * m->dim;
  const float *cosines = m->rotations + position * m->dim, *sines = cosines + half;
  for (float *head = qkv; head < qkv + (m->heads + m->kv_heads) * m->dim; head += m->dim)
    for (int64_t i = 0; i < half; i += 8) {
      f8 a = *(f8 *)(head + i), b = *(f8 *)(head + half + i);
      f8 cosine = *(const f8 *)(cosines + i), sine = *(const f8 *)(sines + i);
      *(f8 *)(head + i) = a * cosine - b * sine;
      *(f8 *)(head + half + i) = b * cosine + a * sine;
    }
  const float *key = qkv + m->heads * m->dim;
  for (int64_t i = 0; i < size; i++) layer->keys[slot * size + i] = narrow(key[i]);
  for (int64_t i = 0; i < size; i++) layer->values[slot * size + i] = narrow(key[size + i]);
}

static void gate(float *gate_up, int64_t rows, int64_t size) { /* compacts the rows in place */
  for (int64_t r = 0; r < rows; r++)
    for (int64_t i = 0; i < size; i += LANES) {
      wide g = *(wide *)(gate_up + 2 * r * size + i);
      wide up = *(wide *)(gate_up + (2 * r + 1) * size + i);
      *(wide *)(gate_up + r * size + i) = g / (1.0f + exponential(-g)) * up;
    }
}

/* `residual` comes in as the embeddings; `out` gets the final hidden states. */
int llama(const Llama *m, float *residual, float *out, int64_t rows, const int64_t *positions,
          const int64_t *slots, const Sequences *sequences, int64_t threads) {
  int64_t queries = m->heads * m->dim, qkv = queries + 2 * m->kv_heads * m->dim;
  int64_t widest = qkv + queries > 2 * m->intermediate ? qkv + queries : 2 * m->intermediate;
  float *scratch = aligned_alloc(64, sizeof(float) * rows * widest);
  if (!scratch) return 1;
  float *attended = scratch + rows * qkv;
  int failed = 0;
  for (const Layer *layer = m->layers; layer < m->layers + m->depth && !failed; layer++) {
    add_norm(m, residual, layer == m->layers ? NULL : out, layer->attention_norm, out, rows);
    failed |= linear(out, layer->qkv, scratch, rows, m->hidden, qkv, threads);
    for (int64_t r = 0; r < rows; r++)
      rotate_and_cache(m, layer, scratch + r * qkv, positions[r], slots[r]);
    failed |= attention(scratch, qkv, layer->keys, layer->values, attended, sequences, m->heads,
                        m->kv_heads, m->dim, m->scale, threads);
    failed |= linear(attended, layer->output, out, rows, queries, m->hidden, threads);
    add_norm(m, residual, out, layer->mlp_norm, out, rows);
    failed |= linear(out, layer->gate_up, scratch, rows, m->hidden, 2 * m->intermediate, threads);
    gate(scratch, rows, m->intermediate);
    failed |= linear(scratch, layer->down, out, rows, m->intermediate, m->hidden, threads);
  }
  add_norm(m, residual, out, m->final_norm, out, rows);
  free(scratch);
  return failed;
}
