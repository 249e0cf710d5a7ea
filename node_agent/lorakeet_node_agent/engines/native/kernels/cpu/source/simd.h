// Vectors of float32 as wide as the CPU has, and the narrower types that memory may hold.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

typedef float float32;
struct bfloat16 {
  uint16_t bits;
};
struct float16 {
  uint16_t bits;
};

template <class T>
INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
INLINE T greater(T a, T b) {
  return b > a ? b : a;
}
INLINE long ceil_div(long count, long size) { return (count + size - 1) / size; }

template <class T>
INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void write(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

INLINE Vec splat(float value) { return value - Vec{}; }

// Keeps a value in a register, where the compiler might load it again for each use.
INLINE Vec in_register(Vec value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Unlike memcpy, this tells the compiler that nothing but floats has changed.
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

INLINE Vec load(const bfloat16* from) {
  return (Vec)(__builtin_convertvector(read<Shorts>(from), Words) << 16);
}
INLINE void store(bfloat16* to, Vec value) {
  Words bits = (Words)value, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(value == value ? nearest_even : Words{} + 0x7fc0, Shorts));
}

// float16 is compiled only on request: its header is slow, and old compilers lack the type.
#if !defined(USES_float16)
#elif defined(__AVX512F__)
#include <immintrin.h>
INLINE Vec load(const float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void store(float16* to, Vec value) { write(to, _mm512_cvtps_ph(value, 0)); }
#elif defined(__F16C__)
#include <immintrin.h>
INLINE Vec load(const float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store(float16* to, Vec value) { write(to, _mm256_cvtps_ph(value, 0)); }
#else
#if defined(__aarch64__)
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif
INLINE Vec load(const float16* from) {
  Vec value;
  UNROLLED for (int i = 0; i < LANES; i++) value[i] = reinterpret_cast<const Half*>(from)[i];
  return value;
}
INLINE void store(float16* to, Vec value) {
  UNROLLED for (int i = 0; i < LANES; i++) reinterpret_cast<Half*>(to)[i] = value[i];
}
#endif

// Weight is the type of the base model's matrices, and Stored of KV, adapters, norms and biases.
typedef WEIGHT_TYPE Weight;
typedef STORED_TYPE Stored;

#if defined(__AVX512F__)
#define EACH_LANE(f)                                                                             \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#elif defined(__AVX__)
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#if defined(__clang__)
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, Ints{EACH_LANE(source)})
#endif

#define SAME_LANE(lane) lane
constexpr Ints LANE_NUMBERS = {EACH_LANE(SAME_LANE)};

// Adds lanes that are SPAN apart: those of `a` end where that bit is clear, and of `b` where set.
template <int SPAN>
INLINE Vec fold(Vec a, Vec b) {
#define KEPT(lane) (lane & SPAN ? LANES + lane : lane)
#define CROSSED(lane) (lane & SPAN ? LANES + lane - SPAN : lane + SPAN)
  return SHUFFLE(a, b, KEPT) + SHUFFLE(a, b, CROSSED);
}

template <int SPAN = LANES / 2>
INLINE float sum(Vec value) {
  if constexpr (SPAN == 0)
    return value[0];
  else
    return sum<SPAN / 2>(fold<SPAN>(value, value));
}

template <int SPAN = LANES / 2>
INLINE float highest_of(Vec value) {
#define PARTNER(lane) (lane ^ SPAN)
  if constexpr (SPAN == 0)
    return value[0];
  else
    return highest_of<SPAN / 2>(greater<Vec>(value, SHUFFLE(value, value, PARTNER)));
}

// Lane i of the result is the sum of `values[i]`, at a third of the cost of separate sums.
template <int SPAN = LANES / 2>
INLINE Vec sum_each(Vec* values) {
  if constexpr (SPAN == 0) {
    return values[0];
  } else {
    UNROLLED for (int i = 0; i < SPAN; i++) values[i] = fold<SPAN>(values[i], values[i + SPAN]);
    return sum_each<SPAN / 2>(values);
  }
}

// Returns exp(x) within two ULPs. It keeps a NaN, and gives 0 early, since subnormals are slow.
INLINE Vec exponential(Vec x) {
  constexpr float ROUNDER = 0x1.8p23f, LOG2_E = 1.44269504f;
  constexpr float LN2_HIGH = 0x1.63p-1f, LN2_LOW = -2.12194440e-4f;
  x = x > 88.0f ? splat(88.0f) : x;
  Vec shifted = x * LOG2_E + ROUNDER, power = shifted - ROUNDER;
  Vec rest = x - power * LN2_HIGH - power * LN2_LOW, series = splat(1.0f / 5040);
  UNROLLED for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
      series = series * rest + term;
  return x < -60.0f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

// Rows of floats, or of a narrower type.
template <class T>
struct Rows {
  T* first;
  long stride;
  INLINE T* operator[](long row) const { return first + row * stride; }
  INLINE Rows from(long row, long column = 0) const { return {(*this)[row] + column, stride}; }
};

// Memory that is kept from one use to the next.
class Scratch {
  struct alignas(CACHE_LINE) Line {
    float values[CACHE_LINE / 4];
  };
  std::vector<Line> lines;

 public:
  Rows<float> rows(long count, long width) {
    // A row has an odd number of lines, or rows would compete for the same few cache sets.
    long stride = ceil_div(4 * width, CACHE_LINE) | 1;
    if (long(lines.size()) < count * stride) lines = std::vector<Line>(count * stride);
    return {reinterpret_cast<float*>(lines.data()), stride * CACHE_LINE / 4};
  }
};
