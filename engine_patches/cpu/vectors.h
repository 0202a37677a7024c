/* Types shared by the kernels. They use the compiler's portable vectors, so -march picks the ISA.
 * Weights and the KV cache come as `stored` (-DBF16: bfloat16, else float32). Arithmetic is
 * float32, but for integer.c. Every sum runs in an order that does not depend on the other rows
 * of the batch, so a token's logits are the same bits at any verify width. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
#define PANEL (2 * LANES) /* output columns that are stored together */

#ifndef INTEGER /* whether integer.c multiplies the matrices, in place of linear.c */
#if defined(BF16) && (LANES == 8 && defined(__AVX2__) || LANES == 16 && defined(__AVX512BW__))
#define INTEGER 1
#else
#define INTEGER 0
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define VECTOR(name, type, count) \
  typedef type name __attribute__((vector_size(sizeof(type) * (count)), aligned(2), may_alias))

/* Left alone, GCC broadcasts every row's input first, and the sums spill: twice the time. */
#if defined(__AVX2__) && LANES == 8
#define IN_ORDER(a, b) __asm__ volatile("" : "+x"(a), "+x"(b))
#else
#define IN_ORDER(a, b)
#endif

VECTOR(wide, float, LANES);
VECTOR(wide_bits, uint32_t, LANES);
VECTOR(ints, int32_t, LANES);
VECTOR(f8, float, 8);

#ifdef BF16
typedef uint16_t stored;

INLINE float widen(stored value) {
  uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, 4);
  return result;
}

INLINE stored narrow(float value) { /* to the nearest, ties to even */
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float stored;
#define widen(value) (value)
#define narrow(value) (value)
#endif

INLINE wide choose(ints mask, wide yes, wide no) {
  return (wide)((mask & (ints)yes) | (~mask & (ints)no));
}

/* e^x to about one part in 10^7, and 0 below -87: x = n ln 2 + r, then a Taylor series in r. */
INLINE wide exponential(wide x) {
  const wide zero = {0};
  ints tiny = x < -87.0f;
  x = choose(tiny, zero, choose(x > 88.0f, zero + 88.0f, x));
  wide n = (x * 1.44269504f + 12582912.0f) - 12582912.0f; /* 1.5 * 2^23 rounds to an integer */
  wide r = x - n * 0.693359375f + n * 2.12194440e-4f;
  wide sum = r * (1.0f / 5040) + 1.0f / 720;
  sum = (((sum * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  sum = (sum * r + 1.0f) * r + 1.0f;
  return choose(tiny, zero, sum * (wide)((__builtin_convertvector(n, ints) + 127) << 23));
}

typedef struct { /* the sequences of one forward pass */
  int64_t count;
  const int64_t *widths; /* new tokens of each; their rows follow one another */
  const int64_t *totals; /* cached and new tokens */
  const int64_t *table_rows;
  const int32_t *table; /* [request, position] -> slot in the KV cache */
  int64_t table_stride;
} Sequences;

/* Both return 0, or 1 when memory ran out. */
int linear(const float *x, const stored *packed, float *out, int64_t rows, int64_t inputs,
           int64_t outputs, int64_t threads);
int attention(const float *queries, int64_t query_stride, const stored *keys, const stored *values,
              float *out, const Sequences *sequences, int64_t heads, int64_t kv_heads, int64_t dim,
              float scale, int64_t threads);
