// Scores one row of logits as prompt_scores.py does, in two passes and with no sort.
#pragma once

#include "simd.h"

class Scorer {
  static constexpr float INFINITE = __builtin_inff();

  const float* logits;
  const long width, count;
  float* top_values;
  long* top_tokens;

 public:
  Scorer(const float* logits, long width, long count)
      : logits(logits), width(width), count(count) {}

  // Writes the token's logprob and rank, each followed by the likeliest tokens' logprobs and ids.
  void score(long token, float* values, long* numbers) {
    top_values = values + 1, top_tokens = numbers + 1;
    const float own = token < width ? logits[token] : -INFINITE;
    Vec highs = splat(-INFINITE), higher = {}, odds = {};
    for (long i = 0; i < width; i += LANES) {
      const Vec some = at(i);
      highs = greater(highs, some == some ? some : splat(INFINITE));
      higher += some > own ? splat(1) : Vec{};
    }
    const float best = highest_of(highs);
    long found = 0;
    for (long i = 0; i < width; i += LANES) {
      const Vec some = at(i);
      odds += exponential(some - best);
      if (found < count || (count && highest_of(some) > top_values[count - 1]))
        for (long each = i; each < lesser(i + LANES, width); each++) offer(each, found);
    }
    const float total = __builtin_isfinite(best) ? __builtin_logf(sum(odds)) : __builtin_nanf("");
    values[0] = own, numbers[0] = (long)sum(higher) + 1;
    for (long i = 0; i <= count; i++) values[i] = values[i] - best - total;
  }

 private:
  Vec at(long first) const {
    if (first + LANES <= width) return load(logits + first);
    Vec rest = splat(-INFINITE);
    for (long i = first; i < width; i++) rest[i - first] = logits[i];
    return rest;
  }

  // Inserts a token among the likeliest so far, which are in descending order.
  void offer(long token, long& found) {
    const float value = logits[token];
    if (found == count && !(value > top_values[count - 1])) return;
    long place = found < count ? found++ : count - 1;
    for (; place && value > top_values[place - 1]; place--)
      top_values[place] = top_values[place - 1], top_tokens[place] = top_tokens[place - 1];
    top_values[place] = value, top_tokens[place] = token;
  }
};
