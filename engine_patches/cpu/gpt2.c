/* All blocks of a GPT-2 in one call, for the same reason as llama.c. */
#include "vectors.h"

typedef struct {
  const stored *weight, *bias;
} Affine;

typedef struct {
  Affine attention_norm, qkv, output, mlp_norm, up, down;
  stored *keys, *values;
} Block;

typedef struct {
  int64_t depth, hidden, intermediate, heads;
  float epsilon, scale;
  const Block *blocks;
  Affine final_norm;
} Gpt2;

/* residual += change, unless that is NULL; out = LayerNorm(residual). `out` may be `change`. */
static void add_norm(const Gpt2 *m, float *residual, const float *change, Affine norm, float *out,
                     int64_t rows) {
  for (int64_t at = 0; at < rows * m->hidden; at += m->hidden) {
    float *x = residual + at;
    double mean = 0, variance = 0; /* a few of GPT-2's features are thousands of times the rest */
    for (int64_t i = 0; i < m->hidden; i++) mean += x[i] += change ? change[at + i] : 0;
    mean /= m->hidden;
    for (int64_t i = 0; i < m->hidden; i++) variance += (x[i] - mean) * (x[i] - mean);
    float middle = mean, factor = 1 / sqrt(variance / m->hidden + m->epsilon);
    for (int64_t i = 0; i < m->hidden; i++)
      out[at + i] = (x[i] - middle) * factor * widen(norm.weight[i]) + widen(norm.bias[i]);
  }
}

static int affine(const float *x, Affine layer, float *out, int64_t rows, int64_t inputs,
                  int64_t outputs, int64_t threads) {
  if (linear(x, layer.weight, out, rows, inputs, outputs, threads)) return 1;
  for (int64_t r = 0; r < rows; r++)
    for (int64_t i = 0; i < outputs; i++) out[r * outputs + i] += widen(layer.bias[i]);
  return 0;
}

static void gelu(float *values, int64_t count) { /* (1 + tanh u) / 2 = 1 / (1 + e^-2u) */
  for (wide *x = (wide *)values; x < (wide *)(values + count); x++)
    *x /= 1.0f + exponential(-1.59576912f * (*x + 0.044715f * *x * *x * *x));
}

/* `residual` comes in as the embeddings; `out` gets the final hidden states. */
int gpt2(const Gpt2 *m, float *residual, float *out, int64_t rows, const int64_t *slots,
         const Sequences *sequences, int64_t threads) {
  int64_t hidden = m->hidden, widest = 4 * hidden > m->intermediate ? 4 * hidden : m->intermediate;
  float *scratch = aligned_alloc(32, sizeof(float) * rows * widest);
  if (!scratch) return 1;
  float *attended = scratch + rows * 3 * hidden;
  int failed = 0;
  for (const Block *block = m->blocks; block < m->blocks + m->depth && !failed; block++) {
    add_norm(m, residual, block == m->blocks ? NULL : out, block->attention_norm, out, rows);
    failed |= affine(out, block->qkv, scratch, rows, hidden, 3 * hidden, threads);
    for (int64_t r = 0; r < rows; r++)
      for (int64_t i = 0; i < hidden; i++) {
        block->keys[slots[r] * hidden + i] = narrow(scratch[(3 * r + 1) * hidden + i]);
        block->values[slots[r] * hidden + i] = narrow(scratch[(3 * r + 2) * hidden + i]);
      }
    failed |= attention(scratch, 3 * hidden, block->keys, block->values, attended, sequences,
                        m->heads, m->heads, hidden / m->heads, m->scale, threads);
    failed |= affine(attended, block->output, out, rows, hidden, hidden, threads);
    add_norm(m, residual, out, block->mlp_norm, out, rows);
    failed |= affine(out, block->up, scratch, rows, hidden, m->intermediate, threads);
    gelu(scratch, rows * m->intermediate);
    failed |= affine(scratch, block->down, out, rows, m->intermediate, hidden, threads);
  }
  add_norm(m, residual, out, m->final_norm, out, rows);
  free(scratch);
  return failed;
}
