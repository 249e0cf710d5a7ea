// One step through every layer. Each product is followed by one pass over its rows, which adds
// the adapters' share and does all else that comes before the next product.
#pragma once

#include "attention.h"
#include "lora.h"
#include "projection.h"
#include "rowwise.h"

class Forward {
  static constexpr long PIECE_ROWS = 16, MAX_LORA_PARTS = 16;

  // Neighbouring rows of one adapter.
  struct Piece {
    long first, rows;
    const Adapter* adapter;
    const LayerExtras* extras() const { return adapter ? adapter->extras : nullptr; }
  };

  // Where a row's KV goes.
  struct Place {
    long block, token;
  };

  ThreadPool& pool;
  const Model& model;
  Attention attention;
  std::vector<Piece> pieces;
  std::vector<Place> places;
  std::vector<Span> adapter_memory;
  Scratch input_memory, output_memory, shrunk_memory;
  Rows<float> hidden, inputs, outputs, shrunk;
  long rows;

 public:
  Forward(ThreadPool& pool, const Model& model) : pool(pool), model(model) {}

  // Leaves each chunk's last `kept_rows` at the start of `state`.
  void run(const Chunk* chunks, long count, float* state, const float* cosines,
           const float* sines) {
    plan(chunks, count);
    hidden = {state, model.hidden};
    const long widest = greater(greater(model.outputs(QKV), model.outputs(GATE_UP)), model.hidden);
    inputs = input_memory.rows(
        rows, greater(greater(model.inputs(OUT), model.inputs(DOWN)), model.hidden));
    outputs = output_memory.rows(rows, widest + PANEL);
    pool.run(pieces.size(), [&](long i) {
      for (long row = pieces[i].first; row < pieces[i].first + pieces[i].rows; row++)
        norm_input(pieces[i], row, 0, ATTENTION_NORM);
    });
    bool scores_prompt = false;
    for (long i = 0; i < count; i++) scores_prompt |= chunks[i].kept_rows > 1;
    const long half = HEAD_SIZE / 2;
    for (long layer = 0; layer < model.layer_count; layer++) {
      const bool is_last = layer + 1 == model.layer_count;
      project(layer, QKV, [&](const Piece& piece, long row) {
        prepare_heads(piece, row, layer, cosines + row * half, sines + row * half);
      });
      if (is_last && !scores_prompt) keep_sampling_rows(chunks, count);
      attention.attend(pool, model, layer, outputs, inputs);
      project(layer, OUT, [&](const Piece& piece, long row) {
        add_row(hidden[row], outputs[row], model.hidden);
        norm_input(piece, row, layer, MLP_NORM);
      });
      project(layer, GATE_UP, [&](const Piece&, long row) {
        gate(inputs[row], outputs[row], outputs[row] + model.intermediate, model.intermediate);
      });
      project(layer, DOWN, [&](const Piece& piece, long row) {
        add_row(hidden[row], outputs[row], model.hidden);
        if (!is_last) norm_input(piece, row, layer + 1, ATTENTION_NORM);
      });
    }
    if (scores_prompt) move_kept_rows(chunks, count);
  }

 private:
  void plan(const Chunk* chunks, long count) {
    attention.clear(), pieces.clear(), places.clear(), rows = 0;
    for (const Chunk* chunk = chunks; chunk < chunks + count; chunk++) {
      attention.add_chunk(model, *chunk, rows);
      for (long position = chunk->start; position < chunk->end; position++) {
        places.push_back({chunk->blocks[position / BLOCK_TOKENS], position % BLOCK_TOKENS});
        add_to_pieces(*chunk);
      }
    }
  }

  // Drops the rows that do not sample, which need only their KV from the last layer.
  void keep_sampling_rows(const Chunk* chunks, long count) {
    attention.clear(), pieces.clear(), rows = 0;
    long row = -1;
    for (const Chunk* chunk = chunks; chunk < chunks + count; chunk++) {
      row += chunk->end - chunk->start;
      if (!chunk->kept_rows) continue;
      attention.add_token(*chunk, chunk->end - 1, row, rows);
      memmove(hidden[rows], hidden[row], model.hidden * sizeof(float));
      add_to_pieces(*chunk);
    }
  }

  void move_kept_rows(const Chunk* chunks, long count) {
    long end = 0, kept = 0;
    for (const Chunk* chunk = chunks; chunk < chunks + count; chunk++) {
      end += chunk->end - chunk->start;
      memmove(hidden[kept], hidden[end - chunk->kept_rows],
              chunk->kept_rows * model.hidden * sizeof(float));
      kept += chunk->kept_rows;
    }
  }

  void add_to_pieces(const Chunk& chunk) {
    if (pieces.empty() || pieces.back().adapter != chunk.adapter ||
        pieces.back().rows == PIECE_ROWS)
      pieces.push_back({rows, 0, chunk.adapter});
    pieces.back().rows++, rows++;
  }

  // Runs one fused projection with its LoRA, and calls `then` on each row of the result.
  template <class Then>
  void project(long layer, Fused fused, const Then& then) {
    adapter_memory.clear();
    long adapted = 0, highest_rank = 0;
    const Adapter* last = nullptr;
    for (const Piece& piece : pieces) {
      if (!piece.adapter) continue;
      const Lora lora(model, *piece.adapter, layer, fused);
      if (piece.adapter != last) lora.list_memory(adapter_memory);
      last = piece.adapter, adapted++, highest_rank = greater(highest_rank, lora.total_rank());
    }
    const Matrix matrix = {model.layers[layer].weights[fused], model.outputs(fused),
                           model.inputs(fused)};
    multiply(pool, outputs, inputs, rows, matrix, adapter_memory);
    shrunk = shrunk_memory.rows(rows, highest_rank);
    // With few pieces, threads divide each. With enough, a piece's rows stay in one core's cache.
    const long parts = highest_rank ? lesser(pool.size() / adapted, MAX_LORA_PARTS) : 0;
    if (parts > 1)
      for (bool expands : {false, true})
        pool.run(pieces.size() * parts, [&](long i) {
          run_lora(pieces[i / parts], layer, fused, expands, i % parts, parts);
        });
    pool.run(pieces.size(), [&](long i) {
      const Piece& piece = pieces[i];
      if (parts <= 1)
        for (bool expands : {false, true}) run_lora(piece, layer, fused, expands, 0, 1);
      for (long row = piece.first; row < piece.first + piece.rows; row++) {
        adjust(piece, row, layer, fused);
        then(piece, row);
      }
    });
  }

  void run_lora(const Piece& piece, long layer, Fused fused, bool expands, long part, long parts) {
    if (!piece.adapter) return;
    const Lora lora(model, *piece.adapter, layer, fused);
    if (expands)
      lora.expand(outputs.from(piece.first), shrunk.from(piece.first), piece.rows, part, parts);
    else
      lora.shrink(shrunk.from(piece.first), inputs.from(piece.first), piece.rows, part, parts);
  }

  void adjust(const Piece& piece, long row, long layer, Fused fused) {
    const long width = model.outputs(fused);
    if (const Stored* bias = model.layers[layer].biases[fused]) add_row(outputs[row], bias, width);
    if (!piece.extras()) return;
    if (const Stored* gains = piece.extras()[layer].gains[fused])
      amplify_row(outputs[row], gains, width);
    if (const Stored* offsets = piece.extras()[layer].offsets[fused])
      add_row(outputs[row], offsets, width);
  }

  const Stored* norm_weight(const Piece& piece, long layer, Norm norm) const {
    const Stored* own = piece.extras() ? piece.extras()[layer].norms[norm] : nullptr;
    return own ? own : model.layers[layer].norms[norm];
  }

  void norm_input(const Piece& piece, long row, long layer, Norm norm) {
    normalise(inputs[row], hidden[row], norm_weight(piece, layer, norm), model.hidden,
              model.epsilon);
  }

  // Rotates the queries and keys, scales the queries, and stores the keys and values.
  void prepare_heads(const Piece& piece, long row, long layer, const float* cosines,
                     const float* sines) {
    const long width = model.kv_width();
    for (long head = 0; head < model.heads + model.kv_heads; head++) {
      const bool is_query = head < model.heads;
      float* own = outputs[row] + head * HEAD_SIZE;
      if (const Stored* weight = norm_weight(piece, layer, is_query ? QUERY_NORM : KEY_NORM))
        normalise(own, own, weight, HEAD_SIZE, model.epsilon);
      rotate(own, cosines, sines, HEAD_SIZE / 2, is_query ? 1 / __builtin_sqrtf(HEAD_SIZE) : 1);
    }
    const Rows<Stored> page = model.page(places[row].block, layer).from(places[row].token);
    const float* keys = outputs[row] + model.query_width();
    for (long i = 0; i < width; i += LANES) {
      store(page[0] + i, load(keys + i));
      store(page[BLOCK_TOKENS] + i, load(keys + width + i));
    }
  }
};
