/* Puts a matrix in the order in which linear.c or integer.c reads it, and gets its rows back. */
#include "blocks.h"

int64_t lanes(void) { return LANES; }

#if INTEGER
int64_t input_multiple(void) { return 2 * STREAMS; }
int64_t scale_bytes(int64_t inputs) { return count_blocks(inputs); }

INLINE Pair *pair_at(const stored *packed, int64_t row, int64_t pair, int64_t inputs,
                     int64_t outputs) {
  int64_t lines = inputs / 2 / STREAMS;
  return (Pair *)packed + (pair & (STREAMS - 1)) * outputs * lines +
         (row / PANEL * lines + (uint64_t)pair / STREAMS) * PANEL + row % PANEL;
}

INLINE uint8_t *exponent_at(const stored *packed, int64_t row, int64_t k, int64_t inputs,
                            int64_t outputs) {
  int64_t block = row / PANEL * count_blocks(inputs) + k / BLOCK;
  return (uint8_t *)(packed + outputs * inputs) + block * PANEL + row % PANEL;
}

/* Of the smallest scale that keeps the norm within its limit and every weight within an int16. */
INLINE uint8_t choose_exponent(const stored *plain, const float *widened, int64_t size) {
  stored largest = 0;
  for (int64_t i = 0; i < size; i++) {
    stored magnitude = plain[i] & 0x7FFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  if (!isfinite(widen(largest))) return 255;
  float least = fmax(norm(widened, size) / WEIGHT_NORM, widen(largest) / 32767.0);
  uint32_t bits;
  memcpy(&bits, &least, 4);
  return (bits + 0x7FFFFF) >> 23;
}

static void pack_row(const stored *plain, stored *packed, int64_t row, int64_t inputs,
                     int64_t outputs) {
  for (int64_t k = 0; k < inputs; k += BLOCK) {
    int64_t size = MIN(BLOCK, inputs - k);
    float widened[BLOCK];
    Pair block[BLOCK / 2];
    for (int64_t i = 0; i < size; i++) widened[i] = widen(plain[k + i]);
    uint8_t exponent = choose_exponent(plain + k, widened, size);
    *exponent_at(packed, row, k, inputs, outputs) = exponent;
    round_block(widened, size, power_of_two(exponent), block);
    for (int s = 0; s < STREAMS; s++) {
      Pair *to = pair_at(packed, row, k / 2 + s, inputs, outputs);
      for (int64_t i = s; i < size / 2; i += STREAMS, to += PANEL) *to = block[i];
    }
  }
}

static void unpack_row(stored *plain, const stored *packed, int64_t row, int64_t inputs,
                       int64_t outputs) {
  for (int64_t k = 0; k < inputs; k += 2) {
    float scale = power_of_two(*exponent_at(packed, row, k, inputs, outputs));
    Pair pair = *pair_at(packed, row, k / 2, inputs, outputs);
    plain[k] = narrow(pair.first * scale), plain[k + 1] = narrow(pair.second * scale);
  }
}
#else
int64_t input_multiple(void) { return 1; }
int64_t scale_bytes(int64_t inputs) { return 0; }

INLINE int64_t start_of(int64_t row, int64_t inputs) {
#ifdef BF16 /* a 32-bit lane holds columns j and j + LANES */
  return row / PANEL * PANEL * inputs + row % LANES * 2 + row / LANES % 2;
#else
  return row / PANEL * PANEL * inputs + row % PANEL;
#endif
}

static void pack_row(const stored *plain, stored *packed, int64_t row, int64_t inputs,
                     int64_t outputs) {
  for (int64_t k = 0; k < inputs; k++) packed[start_of(row, inputs) + k * PANEL] = plain[k];
}

static void unpack_row(stored *plain, const stored *packed, int64_t row, int64_t inputs,
                       int64_t outputs) {
  for (int64_t k = 0; k < inputs; k++) plain[k] = packed[start_of(row, inputs) + k * PANEL];
}
#endif

int pack(const stored *plain, stored *packed, int64_t inputs, int64_t outputs, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
  for (int64_t row = 0; row < outputs; row++)
    pack_row(plain + row * inputs, packed, row, inputs, outputs);
  return 0;
}

int lookup(const stored *packed, const int64_t *rows, stored *out, int64_t count, int64_t inputs,
           int64_t outputs, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
  for (int64_t i = 0; i < count; i++)
    unpack_row(out + i * inputs, packed, rows[i], inputs, outputs);
  return 0;
}
