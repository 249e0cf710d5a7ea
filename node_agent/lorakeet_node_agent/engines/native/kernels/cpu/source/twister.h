// The numbers of torch.rand on a CPU, which is the Mersenne Twister, a vector at a time.
#pragma once

#include "simd.h"

class Twister {
  static constexpr int SIZE = 624, OFFSET = 397;
  uint32_t state[SIZE + LANES];  // Its start is repeated at its end, for a vector that wraps.
  int next = 0;

 public:
  explicit Twister(uint32_t seed) {
    for (uint32_t i = 0; i < SIZE; i++, seed = 1812433253 * (seed ^ seed >> 30) + i)
      state[i] = seed;
  }

  // Returns a vector of numbers in [0, 1).
  INLINE Vec uniform() {
    const Words joined =
        (read<Words>(state + next) & 0x80000000) | (read<Words>(state + next + 1) & 0x7fffffff);
    Words word =
        read<Words>(state + (next + OFFSET) % SIZE) ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
    write(state + next, word);
    if (next == 0) write(state + SIZE, word);
    next = (next + LANES) % SIZE;
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680;
    word ^= word << 15 & 0xefc60000;
    word ^= word >> 18;
    return __builtin_convertvector((Ints)(word & 0xffffff), Vec) * 0x1p-24f;
  }
};
