// One adapter's share of a fused projection.
#pragma once

#include "lookahead.h"
#include "model.h"
#include "tile.h"

// The work can be done in `parts`, on as many threads: first all that shrink, then all that expand.
class Lora {
  const Model& model;
  const Adapter& adapter;
  const long layer;
  const Fused fused;

  struct Module {
    Rows<const Stored> shrink, expand;
    long rank, first_rank, first_output;
  };

 public:
  Lora(const Model& model, const Adapter& adapter, long layer, Fused fused)
      : model(model), adapter(adapter), layer(layer), fused(fused) {}

  long total_rank() const {
    long total = 0;
    each_module([&](const Module& module) { total += module.rank; });
    return total;
  }

  void list_memory(std::vector<Span>& spans) const {
    each_module([&](const Module& module) {
      for (const Rows<const Stored>& half : {module.shrink, module.expand})
        spans.push_back({(const char*)half[0], module.rank * half.stride * long(sizeof(Stored))});
    });
  }

  void shrink(Rows<float> shrunk, Rows<float> in, long rows, long part, long parts) const {
    each_module([&](const Module& module) {
      const long first = module.rank * part / parts, end = module.rank * (part + 1) / parts;
      dot_each(shrunk.from(0, module.first_rank + first), in, module.shrink.from(first), rows,
               end - first);
    });
  }

  void expand(Rows<float> out, Rows<float> shrunk, long rows, long part, long parts) const {
    each_module([&](const Module& module) {
      const long vectors = module.expand.stride / LANES;
      const long first = vectors * part / parts * LANES, end = vectors * (part + 1) / parts * LANES;
      add_product(out.from(0, module.first_output + first), shrunk.from(0, module.first_rank),
                  module.expand.from(0, first), rows, module.rank, end - first);
    });
  }

 private:
  template <class Body>
  INLINE void each_module(const Body& body) const {
    long first_rank = 0, first_output = 0;
    for (int index = FIRST_MODULE[fused]; index < FIRST_MODULE[fused + 1]; index++) {
      const long rank = adapter.ranks[index], outputs = model.module_outputs(index);
      const Rows<const Stored> shrink = {adapter.shrink[index], model.inputs(fused)};
      const Rows<const Stored> expand = {adapter.expand[index], outputs};
      if (rank)
        body(Module{shrink.from(layer * rank), expand.from(layer * rank), rank, first_rank,
                    first_output});
      first_rank += rank, first_output += outputs;
    }
  }
};
