// Attention for the tokens of a prompt, a block at a time. Each lane of a vector is one query, so
// the softmax needs no sum across lanes, and keys and values need no transposing.
#pragma once

#include "attend_token.h"

constexpr int QUERIES = SMALL_VECTORS * LANES;

// Numbers the queries of one KV head by token, and within a token by head.
struct QueryRun {
  const Chunk* chunk;
  long first_row, kv_head, first_query, count;
};

class PromptAttention {
  typedef Tile<SMALL_ROWS, SMALL_VECTORS> QueryTile;

  const Model& model;
  const long layer, size, group, window;
  const QueryRun run;
  Rows<float> queries, attended, scores, staged;  // All but `staged` have a column for each query.
  Ints positions[SMALL_VECTORS];
  Vec highest[SMALL_VECTORS], total[SMALL_VECTORS] = {}, fading[SMALL_VECTORS];

 public:
  PromptAttention(const Model& model, long layer, QueryRun run)
      : model(model), layer(layer), size(model.head_size), group(model.heads / model.kv_heads),
        window(model.layers[layer].window), run(run) {
    static thread_local Scratch by_query, by_token;
    queries = by_query.rows(2 * size + BLOCK_TOKENS, QUERIES);
    attended = queries.from(size), scores = attended.from(size);
    staged = by_token.rows(2 * BLOCK_TOKENS, size);
  }

  void attend(Rows<float> in, Rows<float> out) {
    for (long query = 0; query < QUERIES; query++) {
      const long real = lesser(query, run.count - 1);
      const float* own = head_of(in, real);
      for (long d = 0; d < size; d++) queries[d][query] = own[d];
      positions[query / LANES][query % LANES] = position_of(real);
    }
    memset(attended[0], 0, size * attended.stride * sizeof(float));
    for (Vec& value : highest) value = splat(-__FLT_MAX__);
    const long end = position_of(run.count - 1) + 1;
    const long start = greater(position_of(0) + 1 - window, 0l) / BLOCK_TOKENS * BLOCK_TOKENS;
    for (long at = start; at < end; at += BLOCK_TOKENS) {
      stage(at, end);
      score();
      if (at + BLOCK_TOKENS - 1 > position_of(0) || at < end - window) mask(at);
      weigh();
      add_values(lesser<long>(end - at, BLOCK_TOKENS));
    }
    for (long query = 0; query < run.count; query++) {
      float *own = head_of(out, query), share = 1 / total[query / LANES][query % LANES];
      for (long d = 0; d < size; d++) own[d] = attended[d][query] * share;
    }
  }

 private:
  long position_of(long query) const { return run.chunk->start + (run.first_query + query) / group; }

  float* head_of(Rows<float> rows, long query) const {
    query += run.first_query;
    return rows[run.first_row + query / group] + (run.kv_head * group + query % group) * size;
  }

  Rows<Stored> page_at(long position) const {
    return model.page(run.chunk->blocks[position / BLOCK_TOKENS], layer).from(0, run.kv_head * size);
  }

  // One head of one block, widened and close together.
  void stage(long position, long end) {
    const Rows<Stored> page = page_at(position), next = page_at(lesser(position + BLOCK_TOKENS, end - 1));
    for (long row = 0; row < 2 * BLOCK_TOKENS; row++) {
      for (long d = 0; d < size; d += LANES) store(staged[row] + d, load(page[row] + d));
      prefetch((const char*)next[row], size * sizeof(Stored));
    }
  }

  void score() {
    for (long token = 0; token < BLOCK_TOKENS; token += SMALL_ROWS) {
      QueryTile tile;
      for (long d = 0; d < size; d++) tile.add(staged[token] + d, staged.stride, queries[d]);
      tile.store_to(scores.from(token));
    }
  }

  void mask(long first_position) {
    for (int token = 0; token < BLOCK_TOKENS; token++)
      for (int v = 0; v < SMALL_VECTORS; v++) {
        const Ints age = positions[v] - int(first_position + token);
        float* own = scores[token] + v * LANES;
        store(own, (age >= 0) & (age < int(window)) ? load(own) : splat(HIDDEN_SCORE));
      }
  }

  void weigh() {
    for (int v = 0; v < SMALL_VECTORS; v++) {
      const Rows<float> own = scores.from(0, v * LANES);
      Vec high = highest[v], added = {};
      for (int token = 0; token < BLOCK_TOKENS; token++) high = greater(high, load(own[token]));
      for (int token = 0; token < BLOCK_TOKENS; token++) {
        Vec weights = exponential(load(own[token]) - high);
        store(own[token], weights);
        added += weights;
      }
      fading[v] = exponential(highest[v] - high);
      highest[v] = high, total[v] = total[v] * fading[v] + added;
    }
  }

  void add_values(long tokens) {
    for (long d = 0; d < size; d += SMALL_ROWS) {
      QueryTile tile;
      tile.each([&](int r, int v, Vec& sum) { sum = load(attended[d + r] + v * LANES) * fading[v]; });
      for (long token = 0; token < tokens; token++)
        tile.add(staged[BLOCK_TOKENS + token] + d, 1, scores[token]);
      tile.store_to(attended.from(d));
    }
  }
};
