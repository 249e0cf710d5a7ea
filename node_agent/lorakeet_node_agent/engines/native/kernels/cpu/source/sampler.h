// Picks the token that sampler.py would, with no sort and few logarithms.
#pragma once

#include "twister.h"

struct Draw {
  double temperature, top_p;  // A temperature of 0 is greedy.
  long top_k, seed;
};

class Sampler {
  static constexpr float INFINITE = __builtin_inff();
  static constexpr long NO_TOKEN = -1;

  const long width, padded;
  float *gaps, *odds;  // How far each score is below the best, and its exponential.

 public:
  explicit Sampler(long width) : width(width), padded(ceil_div(width, 2 * LANES) * 2 * LANES) {
    static thread_local Scratch scratch;
    const Rows<float> rows = scratch.rows(2, padded);
    gaps = rows[0], odds = rows[1];
  }

  long pick(const float* logits, const Draw& draw) {
    memcpy(gaps, logits, width * sizeof(float));
    for (long i = width; i < padded; i++) gaps[i] = -INFINITE;
    Vec highs = splat(-INFINITE);
    for (long i = 0; i < padded; i += LANES) {
      const Vec own = load(gaps + i);
      highs = greater(highs, own == own ? own : splat(INFINITE));
    }
    const float best = highest_of(highs), temperature = draw.temperature;
    if (!__builtin_isfinite(best)) return NO_TOKEN;
    if (!temperature) return first_equal_to(best);
    for (long i = 0; i < padded; i += LANES) {
      const Vec gap = (best - load(gaps + i)) / temperature;
      store(gaps + i, gap), store(odds + i, exponential(-gap));
    }
    return gumbel_max(widest_gap_kept(draw), draw.seed);
  }

 private:
  long first_equal_to(float best) const {
    long token = 0;
    while (highest_of(load(gaps + token)) != best) token += LANES;
    while (gaps[token] != best) token++;
    return token;
  }

  // Returns how many tokens are within `gap` of the best score, or the sum of their odds.
  template <bool BY_ODDS>
  float within(float gap) const {
    Vec totals[2] = {};
    for (long i = 0; i < padded;) UNROLLED for (Vec& total : totals) {
        total += load(gaps + i) <= gap ? (BY_ODDS ? load(odds + i) : splat(1)) : Vec{};
        i += LANES;
      }
    return sum(totals[0] + totals[1]);
  }

  // Bisects over the gap's bits, since floats that are not negative are in the order of theirs.
  template <bool BY_ODDS>
  float least_gap_for(float wanted, float widest) const {
    uint32_t low = 0, high = read<uint32_t>(&widest);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (within<BY_ODDS>(read<float>(&middle)) >= wanted)
        high = middle;
      else
        low = middle + 1;
    }
    return read<float>(&low);
  }

  // Applies top-k and then top-p. Ties at the boundary stay in.
  float widest_gap_kept(const Draw& draw) const {
    const float gap = draw.top_k ? least_gap_for<false>(draw.top_k, INFINITE) : INFINITE;
    if (draw.top_p >= 1) return gap;
    const float extra_ties = draw.top_k ? within<false>(gap) - draw.top_k : 0;
    const float mass = within<true>(gap) - extra_ties * exponential(splat(-gap))[0];
    return least_gap_for<true>(mass * draw.top_p, gap);
  }

  // The highest score plus -log(-log u) is the highest odds over -log u, which is at least 1 - u.
  long gumbel_max(float widest_gap, uint32_t seed) const {
    Twister twister(seed);
    long winner = NO_TOKEN;
    float lead = 0;
    for (long i = 0; i < padded; i += LANES) {
      const Vec uniform = twister.uniform(),
                kept = load(gaps + i) <= widest_gap ? load(odds + i) : Vec{};
      const Vec margins = kept - lead * (1 - uniform);
      if (highest_of(margins) <= 0) continue;
      for (int lane = 0; lane < LANES; lane++) {
        const float ratio = kept[lane] / -__builtin_logf(greater(uniform[lane], 1e-20f));
        if (ratio > lead) winner = i + lane, lead = ratio;
      }
    }
    return winner;
  }
};
