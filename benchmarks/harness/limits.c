/* The most that the machine can do: multiply-adds on registers, and moving bytes. BYTES is the size of a vector. */
#include <stdint.h>

typedef float vector __attribute__((vector_size(BYTES), aligned(4)));
enum { CHAINS = 12 };

/* Returns the operations done. */
int64_t multiply_add(int64_t rounds, float *sink) {
  int64_t operations = 0;
#pragma omp parallel reduction(+ : operations)
  {
    vector sums[CHAINS], a = sink[0] + (vector){0}, b = sink[1] + (vector){0};
    for (int k = 0; k < CHAINS; k++) sums[k] = a + (float)k;
    for (int64_t round = 0; round < rounds; round++) {
#pragma GCC unroll 12
      for (int k = 0; k < CHAINS; k++) sums[k] = sums[k] * a + b;
    }
    for (int k = 1; k < CHAINS; k++) sums[0] += sums[k];
#pragma omp atomic write
    sink[2] = sums[0][0];
    operations += rounds * CHAINS * 2 * (BYTES / 4);
  }
  return operations;
}

/* Reads `streams` runs of `count` vectors, and writes one. */
void move(const vector *from, vector *to, int64_t count, int64_t streams) {
#pragma omp parallel for
  for (int64_t k = 0; k < count; k++) {
    vector sum = from[k];
    for (int64_t stream = 1; stream < streams; stream++) sum += from[stream * count + k];
    to[k] = sum;
  }
}
