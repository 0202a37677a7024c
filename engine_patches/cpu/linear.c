/* out = x @ W.T, with W packed in panels of PANEL output columns, each [inputs][PANEL].
 * A step reads every weight once, in order, whatever its width; a narrow step is bound by memory,
 * and a wide one by the multipliers. */
#include "vectors.h"
#if !INTEGER

#define TILE 6     /* rows whose sums fit in 16 vector registers */
#define BLOCK 96   /* rows that stay in cache while all panels pass */
#define GROUP 4    /* panels in one unit of work */
#define AHEAD 4096 /* bytes prefetched, shared among the panels */

/* `rows` and `panels` are constants after inlining. x is [inputs][rows]. */
INLINE void tile(int rows, int panels, const float *x, const stored *w, float *out, int64_t inputs,
                 int64_t outputs) {
  wide sums[TILE][GROUP][2];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int p = 0; p < panels; p++) sums[r][p][0] = sums[r][p][1] = (wide){0};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < inputs; k++) {
    UNROLL for (int p = 0; p < panels; p++) {
      const stored *at = w + (p * inputs + k) * PANEL;
      __builtin_prefetch((const char *)at + AHEAD / panels);
#ifdef BF16 /* a 32-bit lane holds columns j and j + LANES */
      wide_bits pair = *(const wide_bits *)at;
      wide low = (wide)(pair << 16), high = (wide)(pair & 0xFFFF0000u);
#else
      wide low = *(const wide *)at, high = *(const wide *)(at + LANES);
#endif
      UNROLL for (int r = 0; r < rows; r++) {
        wide a = sums[r][p][0] + low * x[k * rows + r], b = sums[r][p][1] + high * x[k * rows + r];
        IN_ORDER(a, b);
        sums[r][p][0] = a, sums[r][p][1] = b;
      }
    }
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int p = 0; p < panels; p++) {
      *(wide *)(out + r * outputs + p * PANEL) = sums[r][p][0];
      *(wide *)(out + r * outputs + p * PANEL + LANES) = sums[r][p][1];
    }
}

/* Few rows take several panels at once, or each sum would wait for its last addition. */
#define CASE(rows, together)                                                                     \
  case rows:                                                                                     \
    for (; p + together <= panels; p += together)                                                \
      tile(rows, together, x, w + p * inputs * PANEL, out + p * PANEL, inputs, outputs);         \
    for (; p < panels; p++)                                                                      \
      tile(rows, 1, x, w + p * inputs * PANEL, out + p * PANEL, inputs, outputs);                \
    break;

static void tiles(int rows, int panels, const float *x, const stored *w, float *out, int64_t inputs,
                  int64_t outputs) {
  int p = 0;
  switch (rows) { CASE(1, 4) CASE(2, 2) CASE(3, 2) CASE(4, 1) CASE(5, 1) CASE(6, 1) }
}

int linear(const float *x, const stored *packed, float *out, int64_t rows, int64_t inputs,
           int64_t outputs, int64_t threads) {
  float *turned = malloc(sizeof(float) * (MIN(rows, BLOCK) * inputs + 1));
  if (!turned) return 1;
  for (int64_t first = 0; first < rows; first += BLOCK) {
    int64_t height = MIN(rows - first, BLOCK), count = (height + TILE - 1) / TILE;
    for (int64_t t = 0; t < count; t++) { /* tiles of nearly equal height */
      int64_t top = height * t / count, size = height * (t + 1) / count - top;
      for (int64_t r = 0; r < size; r++)
        for (int64_t k = 0; k < inputs; k++)
          turned[top * inputs + k * size + r] = x[(first + top + r) * inputs + k];
    }
    int64_t group = count == 1 ? GROUP : 1; /* a panel that is used again has to stay in cache */
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
    for (int64_t column = 0; column < outputs; column += group * PANEL)
      for (int64_t t = 0; t < count; t++) {
        int64_t top = height * t / count, size = height * (t + 1) / count - top;
        tiles(size, MIN(group, (outputs - column) / PANEL), turned + top * inputs,
              packed + column * inputs, out + (first + top) * outputs + column, inputs, outputs);
      }
  }
  free(turned);
  return 0;
}
#endif
