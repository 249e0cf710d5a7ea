// The model and the batch as Python describes them. abi.py has the same structures.
#pragma once

#include "simd.h"

// The command line defines HEAD_SIZE, and GROUP: the query heads for each KV head.
constexpr int BLOCK_TOKENS = 16;
enum Fused { QKV, OUT, GATE_UP, DOWN, PROJECTIONS };
enum Norm { ATTENTION_NORM, MLP_NORM, QUERY_NORM, KEY_NORM, NORMS };
constexpr int MODULES = 7, FIRST_MODULE[PROJECTIONS + 1] = {0, 3, 4, 6, MODULES};

struct Layer {
  const Weight* weights[PROJECTIONS];
  const Stored* biases[PROJECTIONS];
  const Stored* norms[NORMS];
  long window;
};

// What an adapter changes in a layer besides LoRA. Any of it may be null.
struct LayerExtras {
  const Stored* gains[PROJECTIONS];
  const Stored* offsets[PROJECTIONS];
  const Stored* norms[NORMS];
};

// A module's A and B are [layer, rank, inputs] and [layer, rank, outputs]. Its rank may be 0.
struct Adapter {
  const Stored* shrink[MODULES];
  const Stored* expand[MODULES];
  long ranks[MODULES];
  const LayerExtras* extras;
};

struct Model {
  long layer_count, hidden, intermediate, heads, kv_heads;
  double epsilon;
  const Layer* layers;
  Stored* blocks;

  long query_width() const { return heads * HEAD_SIZE; }
  long kv_width() const { return kv_heads * HEAD_SIZE; }

  long inputs(Fused fused) const {
    return fused == OUT ? query_width() : fused == DOWN ? intermediate : hidden;
  }

  long module_outputs(int module) const {
    const long widths[] = {query_width(), kv_width(),   kv_width(), hidden,
                           intermediate,  intermediate, hidden};
    return widths[module];
  }

  long outputs(Fused fused) const {
    return fused == QKV       ? query_width() + 2 * kv_width()
           : fused == GATE_UP ? 2 * intermediate
                              : hidden;
  }

  // Returns a block's keys in one layer, with a row for each token. Its values are the next rows.
  Rows<Stored> page(long block, long layer) const {
    return {blocks + (block * layer_count + layer) * 2 * BLOCK_TOKENS * kv_width(), kv_width()};
  }
};

// The positions from `start` up to `end` of one sequence.
struct Chunk {
  long start, end, kept_rows;
  const int32_t* blocks;
  const Adapter* adapter;
};
