// The product of float32 rows and a packed matrix of the base model.
//
// A matrix is cut into panels of PANEL outputs, each contiguous as [input, output]. bfloat16 is
// [input / 2, output, 2] instead, so that a shift or a mask widens a whole vector.
#pragma once

#include <type_traits>

#include "lookahead.h"
#include "team.h"
#include "tile.h"

constexpr int PANEL = 2 * LANES, TILE_ROWS = REGISTERS == 32 ? 8 : 6;
// Inputs between two steps of a lookahead.
constexpr int STRIDE = 64 / LANES;

struct Matrix {
  const Weight* panels;
  long outputs, inputs;
};

template <class T> INLINE void load_pair(const T* from, Vec (&even)[2], Vec (&odd)[2]) {
  UNROLLED for (int v = 0; v < 2; v++) {
    if constexpr (std::is_same_v<T, bfloat16>) {
      Words both = read<Words>(from + v * PANEL);
      even[v] = (Vec)(both << 16), odd[v] = (Vec)(both & 0xffff0000);
    } else {
      even[v] = load(from + v * LANES), odd[v] = load(from + PANEL + v * LANES);
    }
  }
}

template <int ROWS>
void multiply_tile(Rows<float> out, Rows<float> in, const Weight* panel, long inputs,
                   const char*& next_panel, long pace, Lookahead& lookahead) {
  // With so few rows, each sum would wait for its own last addition.
  constexpr int CHAINS = ROWS <= 2 ? 2 : 1;
  Tile<ROWS, 2> tiles[CHAINS];
  Lookahead later = lookahead;
  const char* next = next_panel;
  for (const float *x = in[0], *end = x + inputs; x < end; next += pace) {
    later.step();
    UNROLLED for (int line = 0; line < STRIDE * PANEL * int(sizeof(Weight)) / CACHE_LINE; line++)
      if (line * CACHE_LINE < pace) __builtin_prefetch(next + line * CACHE_LINE, 0, 2);
    _Pragma("GCC unroll 1") for (int k = 0; k < STRIDE; k += 2, x += 2, panel += 2 * PANEL) {
      Vec even[2], odd[2];
      load_pair(panel, even, odd);
      tiles[0].add(x, in.stride, even);
      tiles[CHAINS - 1].add(x + 1, in.stride, odd);
    }
  }
  if (CHAINS > 1) tiles[0].each([&](int r, int v, Vec& sum) { sum += tiles[CHAINS - 1].sums[r][v]; });
  tiles[0].store_to(out);
  next_panel = next, lookahead = later;
}

// `out` must have room for whole panels. Meanwhile it fetches `wanted_next` into the cache: a
// batch's product is bound by arithmetic, and its adapters by memory, so together they take less.
inline void multiply(Team& team, Rows<float> out, Rows<float> in, long rows, Matrix matrix,
                     const std::vector<Span>& wanted_next = {}) {
  constexpr long BLOCK_BYTES = 256 * 1024, LEAST_BLOCK_ROWS = 64;
  if (!rows) return;
  const long inputs = matrix.inputs, panels = pieces_of(matrix.outputs, PANEL);
  const long panel_bytes = inputs * PANEL * sizeof(Weight), tiles = pieces_of(rows, TILE_ROWS);
  // A block of rows stays in a core's cache while the panels pass.
  const long blocks = pieces_of(rows, greater(BLOCK_BYTES / (4 * inputs), LEAST_BLOCK_ROWS));
  long wanted_bytes = 0;
  for (const Span& span : wanted_next) wanted_bytes += span.bytes;
  const long share = pieces_of(wanted_bytes, blocks * panels);
  team.run(blocks * panels, [&](long task) {
    const long block = task / panels, column = task % panels * PANEL;
    const long first = tiles * block / blocks, last = tiles * (block + 1) / blocks;
    const long steps = (last - first) * inputs / STRIDE;
    const Weight* panel = matrix.panels + column * inputs;
    const char* next = reinterpret_cast<const char*>(panel) + (tiles > 1 ? panel_bytes : 2048);
    Lookahead lookahead;
    if (share) lookahead = {wanted_next.data(), long(wanted_next.size()), task * share, share, steps};
    for (long tile = first; tile < last; tile++) {
      const long row = rows * tile / tiles;
      with_constant<TILE_ROWS>(rows * (tile + 1) / tiles - row, [&](auto count) {
        multiply_tile<decltype(count)::value>(out.from(row, column), in.from(row), panel, inputs,
                                              next, pieces_of(panel_bytes, steps), lookahead);
      });
    }
  });
}
