// Divides a layer's attention among the threads.
#pragma once

#include "attend_prompt.h"
#include "team.h"

class Attention {
  // A prompt's vectors would be mostly empty with fewer queries for each KV head.
  static constexpr long LEAST_QUERIES = QUERIES / 4, LEAST_SPAN_BLOCKS = 2;

  struct Token {
    const int32_t* blocks;
    long end, query_row, out_row;
  };

  std::vector<Token> tokens;
  std::vector<QueryRun> runs;
  Scratch scratch;

 public:
  void clear() { tokens.clear(), runs.clear(); }

  void add_token(const Chunk& chunk, long position, long query_row, long out_row) {
    tokens.push_back({chunk.blocks, position + 1, query_row, out_row});
  }

  void add_chunk(const Model& model, const Chunk& chunk, long row) {
    const long size = chunk.end - chunk.start, queries = size * GROUP;
    if (size == 1 || queries < LEAST_QUERIES) {
      for (long i = 0; i < size; i++) add_token(chunk, chunk.start + i, row + i, row + i);
      return;
    }
    for (long head = 0; head < model.kv_heads; head++)
      for (long first = 0; first < queries; first += QUERIES)
        runs.push_back({&chunk, row, head, first, lesser<long>(queries - first, QUERIES)});
  }

  // The queries come scaled.
  void attend(Team& team, const Model& model, long layer, Rows<float> queries, Rows<float> out) {
    team.run(runs.size(), [&](long i) { PromptAttention(model, layer, runs[i]).attend(queries, out); });
    if (tokens.empty()) return;
    const long most_spans = team.size() > 1 ? pieces_of(2 * team.size(), tokens.size()) : 1;
    const long rows_each = most_spans * model.heads;
    const Rows<float> partials = scratch.rows(tokens.size() * rows_each, HEAD_SIZE + TALLIES);
    auto start_of = [&](const Token& token) { return greater(token.end - model.layers[layer].window, 0l); };
    auto blocks_of = [&](const Token& token) {
      return pieces_of(token.end, BLOCK_TOKENS) - start_of(token) / BLOCK_TOKENS;
    };
    auto spans_of = [&](const Token& token) {
      return lesser(pieces_of(blocks_of(token), LEAST_SPAN_BLOCKS), most_spans);
    };
    team.run(tokens.size() * most_spans, [&](long task) {
      const Token& token = tokens[task / most_spans];
      const long span = task % most_spans, spans = spans_of(token), start = start_of(token);
      auto edge = [&](long i) { return (start / BLOCK_TOKENS + blocks_of(token) * i / spans) * BLOCK_TOKENS; };
      if (span < spans)
        TokenAttention(model, queries[token.query_row], partials.from(task * model.heads))
            .attend(layer, token.blocks, greater(edge(span), start), lesser(edge(span + 1), token.end));
    });
    team.run(tokens.size(), [&](long i) {
      join_spans(model, partials.from(i * rows_each), spans_of(tokens[i]), out[tokens[i].out_row]);
    });
  }
};
