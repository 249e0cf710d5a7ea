// The functions that Python calls. Only one thread at a time may use a pool.

#include "forward.h"
#include "sampler.h"
#include "scorer.h"

#pragma GCC visibility push(default)
extern "C" {

long panel_outputs() { return PANEL; }

ThreadPool* new_pool(long size) { return new ThreadPool(size); }
void delete_pool(ThreadPool* pool) { delete pool; }

Forward* new_forward(ThreadPool* pool, const Model* model) { return new Forward(*pool, *model); }
void delete_forward(Forward* forward) { delete forward; }

void run_layers(Forward* forward, const Chunk* chunks, long count, float* hidden,
                const float* cosines, const float* sines) {
  forward->run(chunks, count, hidden, cosines, sines);
}

// `outputs` is a whole number of panels. With no pool, the calling thread does it all.
void run_projection(ThreadPool* pool, float* out, float* in, long rows, const Weight* panels,
                    long outputs, long inputs) {
  ThreadPool alone(1);
  multiply(pool ? *pool : alone, {out, outputs}, {in, inputs}, rows, {panels, outputs, inputs});
}

void run_unpacked(ThreadPool* pool, float* out, float* in, long rows, const Stored* matrix,
                  long outputs, long inputs) {
  constexpr long SHARE = 64;
  pool->run(ceil_div(outputs, SHARE), [&](long task) {
    const long first = task * SHARE;
    dot_each({out + first, outputs}, {in, inputs}, {matrix + first * inputs, inputs}, rows,
             lesser(outputs - first, SHARE));
  });
}

void run_sampler(ThreadPool* pool, long* tokens, const float* logits, long stride, long width,
                 const Draw* draws, long rows) {
  pool->run(rows, [&](long row) {
    tokens[row] = Sampler(width).pick(logits + row * stride, draws[row]);
  });
}

void run_scorer(ThreadPool* pool, float* values, long* numbers, const long* tokens,
                const float* logits, long stride, long width, long count, long rows) {
  pool->run(rows, [&](long row) {
    const long first = row * (count + 1);
    Scorer(logits + row * stride, width, count).score(tokens[row], values + first, numbers + first);
  });
}
}
#pragma GCC visibility pop
