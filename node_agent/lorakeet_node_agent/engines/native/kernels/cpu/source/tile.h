// The piece of a matrix product that stays in registers.
#pragma once

#include "simd.h"

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// Calls `body` with `count`, which is from 1 to MAX, as a constant.
template <int MAX, class Body>
INLINE void with_constant(long count, const Body& body) {
  if constexpr (MAX > 1)
    if (count < MAX) return with_constant<MAX - 1>(count, body);
  body(Constant<MAX>{});
}

template <int ROWS, int VECTORS>
struct Tile {
  Vec sums[ROWS][VECTORS] = {};

  template <class T>
  INLINE void add(int row, T factor, const Vec (&vectors)[VECTORS]) {
    UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] += factor * vectors[v];
  }

  // Adds the outer product of a column of scalars and a row of vectors.
  template <class T>
  INLINE void add(const float* column, long stride, const T* row) {
    Vec vectors[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) vectors[v] = in_register(load(row + v * LANES));
    UNROLLED for (int r = 0; r < ROWS; r++) add(r, column[r * stride], vectors);
  }

  template <class Body>
  INLINE void each(const Body& body) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) body(r, v, sums[r][v]);
    }
  }

  INLINE void load_from(Rows<float> rows) {
    each([&](int r, int v, Vec& sum) { sum = load(rows[r] + v * LANES); });
  }

  INLINE void store_to(Rows<float> rows) {
    each([&](int r, int v, Vec& sum) { store(rows[r] + v * LANES, sum); });
  }
};

constexpr int SMALL_ROWS = 4, SMALL_VECTORS = REGISTERS / 8;

template <int ROWS, int VECTORS>
INLINE void add_tile(Rows<float> out, Rows<float> left, Rows<const Stored> right, long depth) {
  Tile<ROWS, VECTORS> tile;
  tile.load_from(out);
  for (long k = 0; k < depth; k++) tile.add(left[0] + k, left.stride, right[k]);
  tile.store_to(out);
}

// out[rows, width] += left[rows, depth] × right[depth, width], for a small depth.
inline void add_product(Rows<float> out, Rows<float> left, Rows<const Stored> right, long rows,
                        long depth, long width) {
  constexpr int WIDE = SMALL_VECTORS * LANES;
  for (long row = 0; row < rows; row += SMALL_ROWS)
    with_constant<SMALL_ROWS>(rows - row, [&](auto count) {
      constexpr int ROWS = decltype(count)::value;
      long at = 0;
      for (; at + WIDE <= width; at += WIDE)
        add_tile<ROWS, SMALL_VECTORS>(out.from(row, at), left.from(row), right.from(0, at), depth);
      for (; at < width; at += LANES)
        add_tile<ROWS, 1>(out.from(row, at), left.from(row), right.from(0, at), depth);
    });
}

constexpr int DOT_ROWS = REGISTERS / 8, DOT_COLUMNS = 4;

template <int ROWS>
void dot_tile(Rows<float> out, Rows<float> left, Rows<const Stored> right, long columns) {
  const Stored* weights[DOT_COLUMNS];
  UNROLLED for (long i = 0; i < DOT_COLUMNS; i++) weights[i] = right[lesser(i, columns - 1)];
  Tile<ROWS, DOT_COLUMNS> tile;
  for (long k = 0; k < right.stride; k += LANES) {
    Vec parts[DOT_COLUMNS];
    UNROLLED for (int i = 0; i < DOT_COLUMNS; i++) parts[i] = in_register(load(weights[i] + k));
    UNROLLED for (int r = 0; r < ROWS; r++) tile.add(r, in_register(load(left[r] + k)), parts);
  }
  tile.each([&](int r, int i, Vec& dot) {
    if (i < columns) out[r][i] = sum(dot);
  });
}

// out[rows, columns] = left[rows, depth] × right[columns, depth] transposed, which has no gaps.
inline void dot_each(Rows<float> out, Rows<float> left, Rows<const Stored> right, long rows,
                     long columns) {
  for (long column = 0; column < columns; column += DOT_COLUMNS)
    for (long row = 0; row < rows; row += DOT_ROWS)
      with_constant<DOT_ROWS>(rows - row, [&](auto count) {
        dot_tile<decltype(count)::value>(out.from(row, column), left.from(row), right.from(column),
                                         columns - column);
      });
}
