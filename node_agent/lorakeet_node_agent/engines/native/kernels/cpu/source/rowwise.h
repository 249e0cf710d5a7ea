// The work on one row between two matrix products: RMSNorm, RoPE, SiLU gating and sums.
#pragma once

#include "simd.h"

template <class T>
INLINE void add_row(float* to, const T* from, long size) {
  for (long i = 0; i < size; i += LANES) store(to + i, load(to + i) + load(from + i));
}

// Applies DoRA's gains, each of which is stored less one.
INLINE void amplify_row(float* row, const Stored* gains, long size) {
  for (long i = 0; i < size; i += LANES)
    store(row + i, load(row + i) + load(row + i) * load(gains + i));
}

inline void normalise(float* to, const float* from, const Stored* weight, long size,
                      float epsilon) {
  Vec squares = {};
  for (long i = 0; i < size; i += LANES) squares += load(from + i) * load(from + i);
  const float scale = 1 / __builtin_sqrtf(sum(squares) / size + epsilon);
  for (long i = 0; i < size; i += LANES) store(to + i, load(from + i) * scale * load(weight + i));
}

inline void rotate(float* head, const float* cosines, const float* sines, long half, float scale) {
  auto turn = [&](auto zero, long i) {
    typedef decltype(zero) T;
    const T cosine = read<T>(cosines + i) * scale, sine = read<T>(sines + i) * scale;
    const T first = read<T>(head + i), second = read<T>(head + half + i);
    write(head + i, first * cosine - second * sine);
    write(head + half + i, second * cosine + first * sine);
  };
  long i = 0;
  for (; i + LANES <= half; i += LANES) turn(Vec{}, i);
  for (; i < half; i++) turn(0.0f, i);
}

inline void gate(float* to, const float* gates, const float* ups, long size) {
  for (long i = 0; i < size; i += LANES) {
    const Vec value = load(gates + i);
    store(to + i, value / (1 + exponential(-value)) * load(ups + i));
  }
}
