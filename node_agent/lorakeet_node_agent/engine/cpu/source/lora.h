// One adapter's share of a fused projection.
#pragma once

#include "lookahead.h"
#include "model.h"
#include "tile.h"

class Lora {
  const Model& model;
  const Fused fused;
  const int32_t* ranks;
  const long place, inputs;
  long total_rank = 0;

 public:
  Lora(const Model& model, long slot, long layer, Fused fused)
      : model(model), fused(fused), ranks(model.ranks + slot * MODULES),
        place(slot * model.layer_count + layer), inputs(model.inputs(fused)) {
    for (int module = FIRST_MODULE[fused]; module < FIRST_MODULE[fused + 1]; module++)
      total_rank += ranks[module];
  }

  void list_memory(std::vector<Span>& spans) const {
    auto add = [&](Rows<const Stored> rows, long count) {
      if (count) spans.push_back({(const char*)rows[0], count * rows.stride * long(sizeof(Stored))});
    };
    add(shrink(), total_rank);
    for (int module = FIRST_MODULE[fused]; module < FIRST_MODULE[fused + 1]; module++)
      add(expand(module), ranks[module]);
  }

  void add_to(Rows<float> out, Rows<float> in, long rows) const {
    static thread_local Scratch scratch;
    Rows<float> shrunk = scratch.rows(rows, total_rank + DOT_RANKS);
    for (long rank = 0; rank < total_rank; rank += DOT_RANKS)
      for (long row = 0; row < rows; row += DOT_ROWS)
        with_constant<DOT_ROWS>(rows - row, [&](auto count) {
          shrink_tile<decltype(count)::value>(shrunk.from(row, rank), in.from(row), rank);
        });
    for (int module = FIRST_MODULE[fused]; module < FIRST_MODULE[fused + 1]; module++) {
      const long width = model.module_outputs(module);
      if (ranks[module]) add_product(out, shrunk, expand(module), rows, ranks[module], width);
      out = out.from(0, width), shrunk = shrunk.from(0, ranks[module]);
    }
  }

 private:
  static constexpr int DOT_ROWS = REGISTERS / 8, DOT_RANKS = 4;

  Rows<const Stored> shrink() const {
    const long rows = (FIRST_MODULE[fused + 1] - FIRST_MODULE[fused]) * model.max_rank;
    return {model.shrink[fused] + place * rows * inputs, inputs};
  }

  Rows<const Stored> expand(int module) const {
    const long width = model.module_outputs(module);
    return {model.expand[module] + place * model.max_rank * width, width};
  }

  template <int ROWS> void shrink_tile(Rows<float> shrunk, Rows<float> in, long first_rank) const {
    const Stored* weights[DOT_RANKS];
    UNROLLED for (int i = 0; i < DOT_RANKS; i++)
      weights[i] = shrink()[lesser(first_rank + i, total_rank - 1)];
    Tile<ROWS, DOT_RANKS> tile;
    for (long k = 0; k < inputs; k += LANES)
      tile.each([&](int r, int i, Vec& dot) { dot += load(in[r] + k) * load(weights[i] + k); });
    tile.each([&](int r, int i, Vec& dot) { shrunk[r][i] = sum(dot); });
  }
};
