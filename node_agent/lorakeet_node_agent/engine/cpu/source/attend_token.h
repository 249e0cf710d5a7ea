// Attention for one token, straight from the blocks. It is bound by memory, so it reads whole
// pages in order, and threads divide the context and not the heads.
#pragma once

#include "lookahead.h"
#include "model.h"
#include "tile.h"

constexpr float HIDDEN_SCORE = -__builtin_inff();

// After each head's weighted sum of values, a partial result has these.
enum Tally { HIGHEST, TOTAL, TALLIES };

// Over the positions from `start` up to `end`. `partial` gets a row for each head.
inline void attend_span(const Model& model, long layer, const int32_t* blocks, long start, long end,
                        const float* queries, Rows<float> partial) {
  static thread_local Scratch scratch;
  const long size = model.head_size, group = model.heads / model.kv_heads;
  const long first = start / BLOCK_TOKENS, count = pieces_of(end, BLOCK_TOKENS) - first;
  const long base = first * BLOCK_TOKENS, page_bytes = BLOCK_TOKENS * model.kv_width() * sizeof(Stored);
  const Rows<float> scores = scratch.rows(model.heads, count * BLOCK_TOKENS);
  // The keys of every block, and then the values.
  auto page = [&](long index) {
    return model.page(blocks[first + index % count], layer).from(index / count * BLOCK_TOKENS);
  };
  auto after = [&](long index) { return (const char*)page(lesser(index + 1, 2 * count - 1))[0]; };

  for (long index = 0; index < count; index++) {
    const Rows<Stored> keys = page(index);
    const char* next = after(index);
    const long share = page_bytes / model.heads;
    for (long head = 0; head < model.heads; head++) {
      prefetch(next + head * share, share);
      for (long token = 0; token < BLOCK_TOKENS; token += LANES) {
        const Stored* key = keys[token] + head / group * size;
        Vec dots[LANES] = {};
        for (long d = 0; d < size; d += LANES) {
          Vec query = load(queries + head * size + d);
          UNROLLED for (int t = 0; t < LANES; t++) dots[t] += query * load(key + t * keys.stride + d);
        }
        store(scores[head] + index * BLOCK_TOKENS + token, sum_each(dots));
      }
    }
  }

  for (long head = 0; head < model.heads; head++) {
    float* own = scores[head];
    for (long at = base; at < start; at++) own[at - base] = HIDDEN_SCORE;
    for (long at = end - base; at < count * BLOCK_TOKENS; at++) own[at] = HIDDEN_SCORE;
    Vec highs = splat(HIDDEN_SCORE), totals = {};
    for (long at = 0; at < count * BLOCK_TOKENS; at += LANES) highs = greater(highs, load(own + at));
    float highest = highs[0];
    for (int lane = 1; lane < LANES; lane++) highest = greater(highest, highs[lane]);
    for (long at = 0; at < count * BLOCK_TOKENS; at += LANES) {
      Vec weights = exponential(load(own + at) - highest);
      store(own + at, weights);
      totals += weights;
    }
    memset(partial[head], 0, size * sizeof(float));
    partial[head][size + HIGHEST] = highest, partial[head][size + TOTAL] = sum(totals);
  }

  for (long index = 0; index < count; index++) {
    const Rows<Stored> values = page(count + index);
    const char* next = after(count + index);
    // A weight of 0 would not hide a NaN that the block's last owner left.
    const long tokens = lesser<long>(end - base - index * BLOCK_TOKENS, BLOCK_TOKENS);
    const long share = page_bytes / model.kv_heads;
    for (long head = 0; head < model.kv_heads; head++) {
      prefetch(next + head * share, share);
      add_product(partial.from(head * group), scores.from(head * group, index * BLOCK_TOKENS),
                  {values[0] + head * size, values.stride}, group, tokens, size);
    }
  }
}

// Joins the partial results of a token's spans, which follow each other in `partials`.
inline void join_spans(const Model& model, Rows<float> partials, long spans, float* out) {
  const long size = model.head_size;
  for (long head = 0; head < model.heads; head++, out += size) {
    const Rows<float> own = {partials[head], model.heads * partials.stride};
    float highest = HIDDEN_SCORE, total = 0;
    for (long span = 0; span < spans; span++) highest = greater(highest, own[span][size + HIGHEST]);
    memset(out, 0, size * sizeof(float));
    for (long span = 0; span < spans; span++) {
      Vec weight = exponential(splat(own[span][size + HIGHEST] - highest));
      total += weight[0] * own[span][size + TOTAL];
      for (long d = 0; d < size; d += LANES) store(out + d, load(out + d) + weight * load(own[span] + d));
    }
    for (long d = 0; d < size; d += LANES) store(out + d, load(out + d) * (1 / total));
  }
}
