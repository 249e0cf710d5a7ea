// Attention for one token, straight from the blocks. It is bound by memory, so it reads whole
// pages in order, and threads divide the context and not the heads.
#pragma once

#include "lookahead.h"
#include "model.h"
#include "tile.h"

constexpr float HIDDEN_SCORE = -__builtin_inff();

// A partial result has each head's weighted sum of values, followed by these statistics.
enum SoftmaxStat { HIGHEST, TOTAL, STATS };

constexpr int HEAD_BYTES = HEAD_SIZE * sizeof(Stored);

// One token's attention over part of its context, a block at a time.
class TokenAttention {
  const Model& model;
  const float* queries;
  const Rows<float> partial;
  Rows<float> dots, weights;
  const char* ahead;

 public:
  // `partial` gets a row for each head.
  TokenAttention(const Model& model, const float* queries, Rows<float> partial)
      : model(model), queries(queries), partial(partial) {
    static thread_local Scratch for_dots, for_weights;
    dots = for_dots.rows(model.heads, BLOCK_TOKENS * LANES);
    weights = for_weights.rows(model.heads, BLOCK_TOKENS);
  }

  void attend(long layer, const int32_t* blocks, long start, long end) {
    for (long head = 0; head < model.heads; head++) {
      memset(partial[head], 0, (HEAD_SIZE + STATS) * sizeof(float));
      partial[head][HEAD_SIZE + HIGHEST] = -__FLT_MAX__;
    }
    auto page_at = [&](long at) {
      return model.page(blocks[lesser(at, end - 1) / BLOCK_TOKENS], layer);
    };
    for (long at = start / BLOCK_TOKENS * BLOCK_TOKENS; at < end; at += BLOCK_TOKENS) {
      const Rows<Stored> page = page_at(at), far = page_at(at + 3 * BLOCK_TOKENS);
      const long tokens = lesser<long>(end - at, BLOCK_TOKENS);
      // Translating a new address takes longer than fetching from it.
      for (const Stored* line = far[0]; line < far[2 * BLOCK_TOKENS]; line += 4096 / sizeof(Stored))
        prefetch((const char*)line, CACHE_LINE);
      ahead = (const char*)page_at(at + BLOCK_TOKENS)[0];
      multiply_keys(page[0]);
      for (long head = 0; head < model.heads; head++)
        softmax(head, greater(start - at, 0l), tokens);
      for (long head = 0; head < model.kv_heads; head++)
        add_values(head, {page[BLOCK_TOKENS] + head * HEAD_SIZE, page.stride}, tokens);
    }
  }

 private:
  // Each part of a block's work prefetches some of the next block, since a CPU drops a burst.
  INLINE void fetch(long bytes) { prefetch(ahead, bytes), ahead += bytes; }

  void multiply_keys(const Stored* key) {
    for (long token = 0; token < BLOCK_TOKENS; token++)
      for (long head = 0; head < model.heads; head += GROUP, key += HEAD_SIZE) {
        fetch(HEAD_BYTES * 3 / 4);
        Vec sums[GROUP] = {};
        UNROLLED for (int d = 0; d < HEAD_SIZE; d += LANES) {
          const Vec part = load(key + d);
          UNROLLED for (int i = 0; i < GROUP; i++) {
            sums[i] += part * load(queries + (head + i) * HEAD_SIZE + d);
          }
        }
        UNROLLED for (int i = 0; i < GROUP; i++) store(dots[head + i] + token * LANES, sums[i]);
      }
  }

  void softmax(long head, int first, int end) {
    constexpr int VECTORS = BLOCK_TOKENS / LANES;
    fetch(BLOCK_TOKENS * HEAD_BYTES * 5 / 8 / GROUP);
    float &highest = partial[head][HEAD_SIZE + HIGHEST], &total = partial[head][HEAD_SIZE + TOTAL];
    Vec scores[VECTORS], highs = splat(highest), added = {};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      Vec own[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) own[i] = load(dots[head] + (v * LANES + i) * LANES);
      const Ints token = LANE_NUMBERS + v * LANES;
      scores[v] = ((token >= first) & (token < end)) ? sum_each(own) : splat(HIDDEN_SCORE);
      highs = greater(highs, scores[v]);
    }
    if (const float high = highest_of(highs); high > highest) {
      const Vec decay = exponential(splat(highest - high));
      for (int d = 0; d < HEAD_SIZE; d += LANES)
        store(partial[head] + d, load(partial[head] + d) * decay);
      highest = high, total *= decay[0];
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      const Vec weight = exponential(scores[v] - highest);
      store(weights[head] + v * LANES, weight);
      added += weight;
    }
    total += sum(added);
  }

  // Reads only `tokens` rows: a weight of 0 would not hide a NaN that the block's last owner left.
  void add_values(long kv_head, Rows<const Stored> values, long tokens) {
    fetch(BLOCK_TOKENS * HEAD_BYTES * 5 / 8);
    add_product(partial.from(kv_head * GROUP), weights.from(kv_head * GROUP), values, GROUP, tokens,
                HEAD_SIZE);
  }
};

// Joins the partial results of a token's spans, which follow each other in `partials`.
inline void join_spans(const Model& model, Rows<float> partials, long spans, float* out) {
  for (long head = 0; head < model.heads; head++, out += HEAD_SIZE) {
    const Rows<float> own = {partials[head], model.heads * partials.stride};
    float highest = HIDDEN_SCORE, total = 0;
    for (long span = 0; span < spans; span++)
      highest = greater(highest, own[span][HEAD_SIZE + HIGHEST]);
    memset(out, 0, HEAD_SIZE * sizeof(float));
    for (long span = 0; span < spans; span++) {
      Vec weight = exponential(splat(own[span][HEAD_SIZE + HIGHEST] - highest));
      total += weight[0] * own[span][HEAD_SIZE + TOTAL];
      for (long d = 0; d < HEAD_SIZE; d += LANES)
        store(out + d, load(out + d) + weight * load(own[span] + d));
    }
    for (long d = 0; d < HEAD_SIZE; d += LANES) store(out + d, load(out + d) * (1 / total));
  }
}
