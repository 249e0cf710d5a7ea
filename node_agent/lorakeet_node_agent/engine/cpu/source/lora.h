// One adapter's share of a fused projection.
#pragma once

#include "lookahead.h"
#include "model.h"
#include "tile.h"

struct LoraModule {
  long rank;
  Rows<const Stored> shrink, expand;

  LoraModule(const Model& model, const Adapter& adapter, long layer, Fused fused, int module)
      : rank(adapter.ranks[module]),
        shrink(Rows<const Stored>{adapter.shrink[module], model.inputs(fused)}.from(layer * rank)),
        expand(Rows<const Stored>{adapter.expand[module], model.module_outputs(module)}.from(layer * rank)) {}
};

inline void list_lora_memory(const Model& model, const Adapter& adapter, long layer, Fused fused,
                             std::vector<Span>& spans) {
  for (int module = FIRST_MODULE[fused]; module < FIRST_MODULE[fused + 1]; module++)
    if (const LoraModule lora(model, adapter, layer, fused, module); lora.rank)
      for (const Rows<const Stored>& half : {lora.shrink, lora.expand})
        spans.push_back({(const char*)half[0], lora.rank * half.stride * long(sizeof(Stored))});
}

constexpr int DOT_ROWS = REGISTERS / 8, DOT_RANKS = 4;

// Past the last rank it repeats that one, so `shrunk` needs room to spare.
template <int ROWS> void shrink_tile(Rows<float> shrunk, Rows<float> in, const LoraModule& lora, long first) {
  const Stored* weights[DOT_RANKS];
  UNROLLED for (int i = 0; i < DOT_RANKS; i++) weights[i] = lora.shrink[lesser(first + i, lora.rank - 1)];
  Tile<ROWS, DOT_RANKS> tile;
  for (long k = 0; k < lora.shrink.stride; k += LANES) {
    Vec parts[DOT_RANKS];
    UNROLLED for (int i = 0; i < DOT_RANKS; i++) parts[i] = held(load(weights[i] + k));
    UNROLLED for (int r = 0; r < ROWS; r++) tile.add(r, held(load(in[r] + k)), parts);
  }
  tile.each([&](int r, int i, Vec& dot) { shrunk[r][first + i] = sum(dot); });
}

inline void add_lora(const Model& model, const Adapter& adapter, long layer, Fused fused,
                     Rows<float> out, Rows<float> in, long rows) {
  static thread_local Scratch scratch;
  for (int module = FIRST_MODULE[fused]; module < FIRST_MODULE[fused + 1]; module++) {
    const LoraModule lora(model, adapter, layer, fused, module);
    const Rows<float> shrunk = scratch.rows(rows, lora.rank + DOT_RANKS);
    for (long rank = 0; rank < lora.rank; rank += DOT_RANKS)
      for (long row = 0; row < rows; row += DOT_ROWS)
        with_constant<DOT_ROWS>(rows - row, [&](auto count) {
          shrink_tile<decltype(count)::value>(shrunk.from(row), in.from(row), lora, rank);
        });
    if (lora.rank) add_product(out, shrunk, lora.expand, rows, lora.rank, lora.expand.stride);
    out = out.from(0, lora.expand.stride);
  }
}
