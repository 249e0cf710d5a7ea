// The two loops that limits.py times. Each thread calls its own.
#include <stddef.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
// Enough independent sums to hide the latency of a multiply-add, and few enough for the registers.
#define SUMS 12

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

static volatile float kept;

static void keep(const vector *sums, int count) {
    for (int sum = 0; sum < count; sum++)
        for (int lane = 0; lane < LANES; lane++) kept += sums[sum][lane];
}

// Returns the floating-point operations done.
double multiply_add(size_t steps, float factor) {
    vector sums[SUMS], factors = (vector){0} + factor;
    for (int sum = 0; sum < SUMS; sum++) sums[sum] = factors + (float)sum;
    for (size_t step = 0; step < steps; step++)
#pragma GCC unroll 12
        for (int sum = 0; sum < SUMS; sum++) sums[sum] = sums[sum] * factors + factors;
    keep(sums, SUMS);
    return 2.0 * steps * SUMS * LANES;
}

// Several streams at once keep more reads in flight than one. Returns the bytes read.
double read_streams(const vector *data, size_t bytes, size_t streams) {
    // Streams a power of two apart would fight over the same cache sets and memory banks.
    size_t length = bytes / sizeof(vector) / streams / 2 * 2 - 4682;
    vector even = {0}, odd = {0};
    for (size_t at = 0; at < length; at += 2)
        for (size_t stream = 0; stream < streams; stream++) {
            even += data[stream * length + at];
            odd += data[stream * length + at + 1];
        }
    keep((vector[]){even, odd}, 2);
    return (double)length * streams * sizeof(vector);
}
