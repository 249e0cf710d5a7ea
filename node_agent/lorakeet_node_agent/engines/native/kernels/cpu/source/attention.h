// Divides a layer's attention among the threads.
#pragma once

#include "attend_prompt.h"
#include "thread_pool.h"

class Attention {
  // A prompt's vectors would be mostly empty with fewer queries for each KV head.
  static constexpr long MIN_QUERIES = QUERIES / 4, MIN_SPAN_BLOCKS = 2;

  struct Token {
    const int32_t* blocks;
    long end, query_row, out_row, first_span, spans;
  };

  struct ContextSpan {
    const Token* token;
    long start, end;
  };

  std::vector<Token> tokens;
  std::vector<ContextSpan> spans;
  std::vector<QueryRun> runs;
  Scratch scratch;

 public:
  void clear() { tokens.clear(), runs.clear(); }

  void add_token(const Chunk& chunk, long position, long query_row, long out_row) {
    tokens.push_back({chunk.blocks, position + 1, query_row, out_row, 0, 0});
  }

  void add_chunk(const Model& model, const Chunk& chunk, long row) {
    const long size = chunk.end - chunk.start, queries = size * GROUP;
    if (size == 1 || queries < MIN_QUERIES) {
      for (long i = 0; i < size; i++) add_token(chunk, chunk.start + i, row + i, row + i);
      return;
    }
    for (long head = 0; head < model.kv_heads; head++)
      for (long first = 0; first < queries; first += QUERIES)
        runs.push_back({&chunk, row, head, first, lesser<long>(queries - first, QUERIES)});
  }

  // The queries must already be scaled by 1 / sqrt(HEAD_SIZE).
  void attend(ThreadPool& pool, const Model& model, long layer, Rows<float> queries,
              Rows<float> out) {
    pool.run(runs.size(),
             [&](long i) { PromptAttention(model, layer, runs[i]).attend(queries, out); });
    divide_contexts(pool.size(), model.layers[layer].window);
    const Rows<float> partials = scratch.rows(spans.size() * model.heads, HEAD_SIZE + STATS);
    pool.run(spans.size(), [&](long i) {
      const auto& [token, start, end] = spans[i];
      TokenAttention(model, queries[token->query_row], partials.from(i * model.heads))
          .attend(layer, token->blocks, start, end);
    });
    pool.run(tokens.size(), [&](long i) {
      const Token& token = tokens[i];
      join_spans(model, partials.from(token.first_span * model.heads), token.spans,
                 out[token.out_row]);
    });
  }

 private:
  // Splits the decoding tokens' contexts into spans of like length, a few for each thread.
  void divide_contexts(long threads, long window) {
    long total = 0;
    for (const Token& token : tokens) total += lesser(token.end, window);
    const long length =
        greater(ceil_div(total, 2 * threads * BLOCK_TOKENS), MIN_SPAN_BLOCKS) * BLOCK_TOKENS;
    spans.clear();
    for (Token& token : tokens) {
      const long start = greater(token.end - window, 0l);
      token.first_span = spans.size();
      for (long at = start - start % BLOCK_TOKENS; at < token.end; at += length)
        spans.push_back({&token, greater(at, start), lesser(at + length, token.end)});
      token.spans = spans.size() - token.first_span;
    }
  }
};
