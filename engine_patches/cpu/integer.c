/* out = x @ W.T for bfloat16 weights, in 16-bit integers (blocks.h). x86 multiplies those faster
 * than floats, so more rows hide behind the reading of the weights. */
#include "blocks.h"
#if INTEGER

#if LANES == 16 && defined(__AVX512VNNI__)
#define TILE 12 /* rows whose sums fit in the vector registers */
#else
#define TILE 6
#endif
#define HEIGHT 96 /* rows that stay in cache while all panels pass */
/* Bytes prefetched in each stream. With more rows the core itself looks less far ahead, so at 512
 * a Zen 5 takes a quarter longer for 8 rows than for one. */
#define AHEAD 2048
#define LINE (PANEL * (int)sizeof(Pair))

typedef struct {
  int64_t count, tops[HEIGHT / TILE + 1]; /* tile t has the rows from tops[t] up to tops[t + 1] */
  float *scales;                          /* [block][row] */
  Pair *pairs;                            /* [block][tile][pair][row of the tile] */
} Tiles;

/* Adds each lane's two products. In assembly, or GCC reorders them and the sums spill. */
INLINE void add_products(ints sums[2], ints low, ints high, ints x) {
  ints a = sums[0], b = sums[1];
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__ volatile("vpdpwssd %2, %4, %0; vpdpwssd %3, %4, %1"
                   : "+&v"(a), "+v"(b) : "v"(low), "v"(high), "v"(x));
#elif LANES == 16 && defined(__AVX512BW__) || LANES == 8 && defined(__AVX2__)
  ints spare;
  __asm__ volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                   : "+x"(a), "+x"(b), "+x"(x), "=&x"(spare) : "x"(low), "x"(high));
#else /* so that tests can run a layout that the processor lacks */
#define FIRST(pairs) ((ints)((wide_bits)pairs << 16) >> 16)
  a += FIRST(low) * FIRST(x) + (low >> 16) * (x >> 16);
  b += FIRST(high) * FIRST(x) + (high >> 16) * (x >> 16);
#endif
  sums[0] = a, sums[1] = b;
}

/* One block of one panel. `rows` is a constant after inlining; the streams lie `gap` apart. */
INLINE void tile(int rows, const Pair *x, const float *x_scales, const Pair *w, const wide *scales,
                 int64_t lines, int64_t gap, const char *ahead, int64_t pace, wide (*out)[2]) {
  ints sums[TILE][2];
  UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (ints){0};
  for (; lines; lines--, w += PANEL, x += STREAMS * rows, ahead += pace)
    UNROLL for (int s = 0; s < STREAMS; s++) {
      ints low = *(const ints *)(w + s * gap), high = *(const ints *)(w + s * gap + LANES);
      for (int byte = 0; byte < LINE; byte += 64)
        __builtin_prefetch(ahead + s * gap * sizeof(Pair) + byte);
      UNROLL for (int r = 0; r < rows; r++) {
        int32_t pair;
        memcpy(&pair, x + s * rows + r, sizeof pair);
        add_products(sums[r], low, high, (ints){0} + pair);
      }
    }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int half = 0; half < 2; half++)
      out[r][half] += __builtin_convertvector(sums[r][half], wide) * scales[half] * x_scales[r];
}

static void panel(const Tiles *x, const Pair *w, const uint8_t *exponents, float *out,
                  int64_t inputs, int64_t outputs) {
  int64_t height = x->tops[x->count], gap = inputs * outputs / 2 / STREAMS;
  int64_t pace = (LINE + x->count - 1) / x->count;
  wide sums[HEIGHT][2];
  memset(sums, 0, height * sizeof *sums);
  for (int64_t k = 0; k < inputs; k += BLOCK, exponents += PANEL) {
    int64_t lines = MIN(BLOCK, inputs - k) / 2 / STREAMS;
    float scales[PANEL];
    for (int j = 0; j < PANEL; j++) scales[j] = power_of_two(exponents[j]);
    __builtin_prefetch(exponents + 256);
    /* Several tiles share the fetching of the next block, so that memory never rests. */
    const char *ahead = (const char *)w + AHEAD + lines * (LINE - pace);
    for (int64_t t = 0; t < x->count; t++, ahead += lines * pace) {
      const Pair *pairs = x->pairs + k / 2 * height + x->tops[t] * lines * STREAMS;
      const float *x_scales = x->scales + k / BLOCK * height + x->tops[t];
#define CASE(rows)                                                                               \
  case rows:                                                                                     \
    tile(rows, pairs, x_scales, w, (wide *)scales, lines, gap, ahead, pace, sums + x->tops[t]);  \
    break;
      switch (x->tops[t + 1] - x->tops[t]) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if TILE > 6
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
      }
    }
    w += lines * PANEL;
  }
  for (int64_t r = 0; r < height; r++) memcpy(out + r * outputs, sums[r], sizeof *sums);
}

static void round_rows(Tiles *tiles, const float *x, int64_t height, int64_t inputs) {
  tiles->count = (height + TILE - 1) / TILE; /* of nearly equal height */
  for (int64_t t = 0; t <= tiles->count; t++) tiles->tops[t] = height * t / tiles->count;
  for (int64_t t = 0; t < tiles->count; t++)
    for (int64_t top = tiles->tops[t], end = tiles->tops[t + 1], r = top; r < end; r++)
      for (int64_t k = 0; k < inputs; k += BLOCK) {
        int64_t size = MIN(BLOCK, inputs - k);
        float scale = norm(x + r * inputs + k, size) / ACTIVATION_NORM;
        Pair block[BLOCK / 2], *to = tiles->pairs + (k * height + top * size) / 2 + r - top;
        round_block(x + r * inputs + k, size, scale, block);
        for (int64_t i = 0; i < size / 2; i++) to[i * (end - top)] = block[i];
        tiles->scales[k / BLOCK * height + r] = scale;
      }
}

int linear(const float *x, const stored *packed, float *out, int64_t rows, int64_t inputs,
           int64_t outputs, int64_t threads) {
  int64_t blocks = count_blocks(inputs), most = MIN(rows, HEIGHT);
  const uint8_t *exponents = (const uint8_t *)(packed + outputs * inputs);
  Tiles tiles = {.scales = malloc(most * (blocks * sizeof(float) + inputs / 2 * sizeof(Pair)) + 1)};
  if (!tiles.scales) return 1;
  tiles.pairs = (Pair *)(tiles.scales + most * blocks);
  for (int64_t first = 0; first < rows; first += HEIGHT) {
    round_rows(&tiles, x + first * inputs, MIN(rows - first, HEIGHT), inputs);
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
    for (int64_t column = 0; column < outputs; column += PANEL)
      panel(&tiles, (const Pair *)(packed + column * inputs / STREAMS), exponents + column * blocks,
            out + first * outputs + column, inputs, outputs);
  }
  free(tiles.scales);
  return 0;
}
#endif
