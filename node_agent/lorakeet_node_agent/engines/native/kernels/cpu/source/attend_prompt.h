// Attention for the tokens of a prompt, a few blocks at a time. Each lane of a vector is one query,
// so the softmax needs no sum across lanes, and keys and values need no transposing.
#pragma once

#include "attend_token.h"

constexpr int QUERIES = SMALL_VECTORS * LANES, STEP_TOKENS = 4 * BLOCK_TOKENS;

// A run of one KV head's queries, which are numbered by token, and within a token by head.
struct QueryRun {
  const Chunk* chunk;
  long first_row, kv_head, first_query, count;
};

class PromptAttention {
  typedef Tile<SMALL_ROWS, SMALL_VECTORS> QueryTile;
  enum Half { KEYS = 0, VALUES = BLOCK_TOKENS };  // Each is that half's first row in a page.

  const Model& model;
  const long layer, window;
  const QueryRun run;
  Rows<float> queries, attended, scores;  // Each has a column for each query.
  Rows<float> staged;
  long first_position, tokens;  // These bound the blocks that are staged now.
  Ints positions[SMALL_VECTORS];
  Vec highest[SMALL_VECTORS], total[SMALL_VECTORS] = {}, decay[SMALL_VECTORS];

 public:
  PromptAttention(const Model& model, long layer, QueryRun run)
      : model(model), layer(layer), window(model.layers[layer].window), run(run) {
    static thread_local Scratch by_query, by_token;
    queries = by_query.rows(2 * HEAD_SIZE + STEP_TOKENS, QUERIES);
    attended = queries.from(HEAD_SIZE), scores = attended.from(HEAD_SIZE);
    staged = by_token.rows(STEP_TOKENS, HEAD_SIZE);
  }

  void attend(Rows<float> in, Rows<float> out) {
    for (long query = 0; query < QUERIES; query++) {
      const long real = lesser(query, run.count - 1);
      const float* own = head_of(in, real);
      for (long d = 0; d < HEAD_SIZE; d++) queries[d][query] = own[d];
      positions[query / LANES][query % LANES] = position_of(real);
    }
    memset(attended[0], 0, HEAD_SIZE * attended.stride * sizeof(float));
    for (Vec& value : highest) value = splat(-__FLT_MAX__);
    const long end = position_of(run.count - 1) + 1;
    const long start = greater(position_of(0) + 1 - window, 0l) / BLOCK_TOKENS * BLOCK_TOKENS;
    for (first_position = start; first_position < end; first_position += STEP_TOKENS) {
      tokens = lesser<long>(end - first_position, STEP_TOKENS);
      stage(KEYS);
      score();
      if (first_position + tokens - 1 > position_of(0) || first_position < end - window) mask();
      softmax();
      stage(VALUES);
      add_values();
    }
    for (long query = 0; query < run.count; query++) {
      float *own = head_of(out, query), share = 1 / total[query / LANES][query % LANES];
      for (long d = 0; d < HEAD_SIZE; d++) own[d] = attended[d][query] * share;
    }
  }

 private:
  long position_of(long query) const {
    return run.chunk->start + (run.first_query + query) / GROUP;
  }

  float* head_of(Rows<float> rows, long query) const {
    query += run.first_query;
    return rows[run.first_row + query / GROUP] + (run.kv_head * GROUP + query % GROUP) * HEAD_SIZE;
  }

  // Copies one head's keys or values into `staged`, widened to float32.
  void stage(Half half) {
    for (long first = 0; first < tokens; first += BLOCK_TOKENS) {
      const long block = run.chunk->blocks[(first_position + first) / BLOCK_TOKENS];
      const Rows<Stored> page = model.page(block, layer).from(half, run.kv_head * HEAD_SIZE);
      for (long row = 0; row < BLOCK_TOKENS; row++) {
        UNROLLED for (long d = 0; d < HEAD_SIZE; d += LANES)
            store(staged[first + row] + d, load(page[row] + d));
      }
    }
  }

  void score() {
    for (long token = 0; token < tokens; token += SMALL_ROWS) {
      QueryTile tile;
      for (long d = 0; d < HEAD_SIZE; d++) tile.add(staged[token] + d, staged.stride, queries[d]);
      tile.store_to(scores.from(token));
    }
  }

  void mask() {
    for (int token = 0; token < tokens; token++)
      for (int v = 0; v < SMALL_VECTORS; v++) {
        const Ints age = positions[v] - int(first_position + token);
        float* own = scores[token] + v * LANES;
        store(own, ((age >= 0) & (age < int(window))) ? load(own) : splat(HIDDEN_SCORE));
      }
  }

  void softmax() {
    Vec high[SMALL_VECTORS], added[SMALL_VECTORS] = {};
    const Rows<float> rows = scores;
    const long count = tokens;
    UNROLLED for (int v = 0; v < SMALL_VECTORS; v++) high[v] = highest[v];
    for (long token = 0; token < count; token++)
      UNROLLED for (int v = 0; v < SMALL_VECTORS; v++) high[v] =
          greater(high[v], load(rows[token] + v * LANES));
    for (long token = 0; token < count; token++) UNROLLED for (int v = 0; v < SMALL_VECTORS; v++) {
        const Vec weights = exponential(load(rows[token] + v * LANES) - high[v]);
        store(rows[token] + v * LANES, weights);
        added[v] += weights;
      }
    UNROLLED for (int v = 0; v < SMALL_VECTORS; v++) {
      decay[v] = exponential(highest[v] - high[v]);
      highest[v] = high[v], total[v] = total[v] * decay[v] + added[v];
    }
  }

  void add_values() {
    for (long d = 0; d < HEAD_SIZE; d += SMALL_ROWS) {
      QueryTile tile;
      tile.each(
          [&](int r, int v, Vec& sum) { sum = load(attended[d + r] + v * LANES) * decay[v]; });
      for (long token = 0; token < tokens; token++) tile.add(staged[token] + d, 1, scores[token]);
      tile.store_to(attended.from(d));
    }
  }
};
