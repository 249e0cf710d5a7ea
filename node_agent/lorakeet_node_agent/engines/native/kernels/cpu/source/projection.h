// The product of float32 rows and a packed matrix of the base model.
//
// A matrix is cut into panels of PANEL outputs, each contiguous as [input, output]. bfloat16 is
// [input / 2, output, 2] instead, so that a shift or a mask widens a whole vector.
#pragma once

#include <type_traits>

#include "lookahead.h"
#include "thread_pool.h"
#include "tile.h"

constexpr int PANEL = 2 * LANES, TILE_ROWS = REGISTERS == 32 ? 8 : 6;
// This many inputs lie between two prefetches of the next panel.
constexpr int STRIDE = lesser(128 / LANES, 16);

// When bfloat16 is asked for and the CPU multiplies it, inputs are rounded for twice the speed.
#if defined(__AVX512BF16__)
constexpr bool ROUNDS_INPUTS = std::is_same_v<Stored, bfloat16>;
#else
constexpr bool ROUNDS_INPUTS = false;
#endif

struct Matrix {
  const Weight* panels;
  long outputs, inputs;
};

template <class T>
INLINE void load_pair(const T* from, Vec (&even)[2], Vec (&odd)[2]) {
  UNROLLED for (int v = 0; v < 2; v++) {
    if constexpr (std::is_same_v<T, bfloat16>) {
      Words both = read<Words>(from + v * PANEL);
      even[v] = (Vec)(both << 16), odd[v] = (Vec)(both & 0xffff0000);
    } else {
      even[v] = load(from + v * LANES), odd[v] = load(from + PANEL + v * LANES);
    }
  }
}

// Three rows for each pointer suit x86's addresses. Left alone, the compiler keeps an offset for
// every row and input, and runs out of registers.
template <int ROWS>
class RowCursor {
  static constexpr int POINTERS = (ROWS + 2) / 3;
  const float* pointers[POINTERS];
  const long stride;

 public:
  INLINE explicit RowCursor(Rows<float> rows) : stride(rows.stride) {
    UNROLLED for (int i = 0; i < POINTERS; i++) pointers[i] = rows[3 * i];
  }

  INLINE const float* operator[](int row) const { return pointers[row / 3] + row % 3 * stride; }

  INLINE void advance(long inputs) {
    UNROLLED for (int i = 0; i < POINTERS; i++) {
      pointers[i] += inputs;
      asm("" : "+r"(pointers[i]));
    }
  }
};

// Each float of the rows holds two bfloat16.
template <int ROWS>
INLINE void add_rounded_pair(Tile<ROWS, 2>& tile, const RowCursor<ROWS>& rows,
                             const Weight* panel) {
#if defined(__AVX512BF16__)
  const Words weights[] = {read<Words>(panel), read<Words>(panel + PANEL)};
  tile.each([&](int r, int v, Vec& sum) {
    asm("vdpbf16ps %2, %1, %0"
        : "+v"(sum)
        : "v"(Words{} + read<uint32_t>(rows[r])), "v"(weights[v]));
  });
#endif
}

inline Rows<float> rounded(ThreadPool& pool, Rows<float> in, long rows, long inputs) {
  static thread_local Scratch scratch;
  const Rows<float> narrow = scratch.rows(rows, inputs / 2);
  pool.run(ceil_div(rows, TILE_ROWS), [&](long tile) {
    for (long row = tile * TILE_ROWS; row < lesser(rows, (tile + 1) * TILE_ROWS); row++)
      for (long k = 0; k < inputs; k += LANES) store((bfloat16*)narrow[row] + k, load(in[row] + k));
  });
  return narrow;
}

template <int ROWS>
void multiply_tile(Rows<float> out, Rows<float> in, const Weight* panel, long inputs,
                   const char*& next_panel, long pace, Lookahead& lookahead) {
  // With so few rows, each sum would wait for its own last addition.
  constexpr int CHAINS = ROWS <= 2 ? 2 : 1;
  Tile<ROWS, 2> tiles[CHAINS];
  Lookahead later = lookahead;
  const char* next = next_panel;
  RowCursor<ROWS> rows(in);
  tiles[0].each([&](int r, int v, Vec&) { __builtin_prefetch(out[r] + v * LANES, 1); });
  for (const Weight* end = panel + inputs * PANEL; panel < end; next += pace) {
    UNROLLED for (int at = 0; at < STRIDE * PANEL * int(sizeof(Weight)); at += CACHE_LINE) {
      if (at < pace) __builtin_prefetch(next + at, 0, 2);
    }
    UNROLLED for (int k = 0; k < STRIDE; k += 2) {
      later.step();
      if constexpr (ROUNDS_INPUTS) {
        add_rounded_pair(tiles[k / 2 % CHAINS], rows, panel);
      } else {
        Vec even[2], odd[2];
        load_pair(panel, even, odd);
        UNROLLED for (int r = 0; r < ROWS; r++) tiles[0].add(r, rows[r][0], even);
        UNROLLED for (int r = 0; r < ROWS; r++) tiles[CHAINS - 1].add(r, rows[r][1], odd);
      }
      rows.advance(ROUNDS_INPUTS ? 1 : 2), panel += 2 * PANEL;
    }
  }
  if (CHAINS > 1)
    tiles[0].each([&](int r, int v, Vec& sum) { sum += tiles[CHAINS - 1].sums[r][v]; });
  tiles[0].store_to(out);
  next_panel = next, lookahead = later;
}

// `out` must have room for whole panels. Meanwhile it fetches `wanted_next` into the cache: a
// batch's product is bound by arithmetic, and its adapters by memory, so together they take less.
inline void multiply(ThreadPool& pool, Rows<float> out, Rows<float> in, long rows, Matrix matrix,
                     const std::vector<Span>& wanted_next = {}) {
  constexpr long BLOCK_BYTES = 128 * 1024, MIN_BLOCK_ROWS = 64, MAX_FETCHED_BYTES = 16 << 20;
  if (!rows) return;
  if (ROUNDS_INPUTS) in = rounded(pool, in, rows, matrix.inputs);
  const long inputs = matrix.inputs, panels = ceil_div(matrix.outputs, PANEL);
  const long panel_bytes = inputs * PANEL * sizeof(Weight), tiles = ceil_div(rows, TILE_ROWS);
  // A block of rows stays in a core's cache while the panels pass.
  const long blocks = ceil_div(rows, greater(BLOCK_BYTES / (4 * inputs), MIN_BLOCK_ROWS));
  long wanted_bytes = 0;
  for (const Span& span : wanted_next) wanted_bytes += span.bytes;
  // More would push the first of it out of the cache again.
  const long share = ceil_div(lesser(wanted_bytes, MAX_FETCHED_BYTES), blocks * panels);
  pool.run(blocks * panels, [&](long task) {
    const long block = task / panels, column = task % panels * PANEL;
    const long first = tiles * block / blocks, last = tiles * (block + 1) / blocks;
    const long steps = (last - first) * inputs / STRIDE;
    const Weight* panel = matrix.panels + column * inputs;
    const char* next = reinterpret_cast<const char*>(panel) + panel_bytes;
    // A single tile reads in order at full speed, which the CPU foresees better by itself.
    const long pace = tiles > 1 ? ceil_div(panel_bytes, steps) : 0;
    Lookahead lookahead;
    if (share)
      lookahead = {wanted_next.data(), long(wanted_next.size()), task * share, share,
                   steps * STRIDE / 2};
    for (long tile = first; tile < last; tile++) {
      const long row = rows * tile / tiles;
      with_constant<TILE_ROWS>(rows * (tile + 1) / tiles - row, [&](auto count) {
        multiply_tile<decltype(count)::value>(out.from(row, column), in.from(row), panel, inputs,
                                              next, pace, lookahead);
      });
    }
  });
}
