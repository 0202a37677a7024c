/* Numbers as 16-bit integers, with one scale for each block of BLOCK inputs.
 * A block of weights gets a norm below 2^16 and a block of activations one below 2^15, so by
 * Cauchy-Schwarz no sum of their products leaves an int32. Rounding adds at most sqrt(BLOCK) / 2
 * to a norm, and the limits leave room for that.
 * Weights below about a twentieth of their block's root mean square are rounded. */
#include "vectors.h"

#define BLOCK 256
#define WEIGHT_NORM 65500.0
#define ACTIVATION_NORM 32750.0
#define STREAMS 4 /* one core reads memory a quarter faster in four places than in one */

/* Two neighbouring inputs. Successive pairs go to successive streams, so a packed matrix is
 * [STREAMS][panel][inputs / 2 / STREAMS][PANEL] pairs. Its scales follow, [panel][block][PANEL],
 * each the exponent byte of a float32: a power of two keeps a weight's bits. */
typedef struct __attribute__((may_alias)) {
  int16_t first, second;
} Pair;

INLINE int64_t count_blocks(int64_t inputs) { return (inputs + BLOCK - 1) / BLOCK; }

INLINE float power_of_two(uint32_t exponent) { /* 0 gives zero, and 255 infinity */
  float result;
  exponent <<= 23;
  memcpy(&result, &exponent, 4);
  return result;
}

INLINE double norm(const float *x, int64_t size) { /* in double, where no square overflows */
  double squares[8] = {0};
  for (int64_t i = 0; i < size; i += 8)
    for (int j = 0; j < 8; j++) squares[j] += (double)x[i + j] * x[i + j];
  for (int j = 1; j < 8; j++) squares[0] += squares[j];
  return sqrt(squares[0]);
}

/* x / scale, rounded. An infinite or NaN scale gives zeros, whose sums it then turns into NaN. */
INLINE void round_block(const float *x, int64_t size, float scale, Pair *out) {
  int16_t *whole = (int16_t *)out;
  float factor = 1 / scale;
  if (!isnormal(scale)) memset(whole, 0, size * sizeof *whole);
  else /* adding 1.5 * 2^23 rounds to an integer */
    for (int64_t i = 0; i < size; i++)
      whole[i] = (int32_t)((x[i] * factor + 12582912.0f) - 12582912.0f);
}
