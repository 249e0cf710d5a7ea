// What Python calls, one thread at a time for each team.

#include "forward.h"
#include "sampler.h"

#pragma GCC visibility push(default)
extern "C" {

long panel_outputs() { return PANEL; }

Team* new_team(long size) { return new Team(size); }
void delete_team(Team* team) { delete team; }

Forward* new_forward(Team* team, const Model* model) { return new Forward(*team, *model); }
void delete_forward(Forward* forward) { delete forward; }

void run_layers(Forward* forward, const Chunk* chunks, long count, float* hidden,
                const float* cosines, const float* sines) {
  forward->run(chunks, count, hidden, cosines, sines);
}

// `outputs` is a whole number of panels.
void run_projection(Team* team, float* out, float* in, long rows, const Weight* panels,
                    long outputs, long inputs) {
  multiply(*team, {out, outputs}, {in, inputs}, rows, {panels, outputs, inputs});
}

void run_unpacked(Team* team, float* out, float* in, long rows, const Stored* matrix, long outputs,
                  long inputs) {
  constexpr long SHARE = 64;
  team->run(pieces_of(outputs, SHARE), [&](long task) {
    const long first = task * SHARE;
    dot_each({out + first, outputs}, {in, inputs}, {matrix + first * inputs, inputs}, rows,
             lesser(outputs - first, SHARE));
  });
}

void run_sampler(Team* team, long* tokens, const float* logits, long stride, long width,
                 const Draw* draws, long rows) {
  team->run(rows, [&](long row) {
    tokens[row] = Sampler(width).pick(logits + row * stride, draws[row]);
  });
}
}
#pragma GCC visibility pop
