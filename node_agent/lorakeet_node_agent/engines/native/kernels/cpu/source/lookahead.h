// Fetches memory that a later phase needs, a few lines at a time, amid arithmetic.
#pragma once

#include "simd.h"

struct Span {
  const char* start;
  long bytes;
};

INLINE void prefetch(const char* start, long bytes) {
  for (long at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(start + at, 0, 2);
}

class Lookahead {
  const char *at = nullptr, *end = nullptr;
  const Span *span = nullptr, *last = nullptr;
  long lines_left = 0, lines_each = 0;

 public:
  Lookahead() = default;

  // Covers about `bytes` of the spans, after the first `skipped`, in `steps` calls of `step`.
  Lookahead(const Span* spans, long count, long skipped, long bytes, long steps) {
    span = spans, last = spans + count - 1;
    for (; span < last && skipped >= span->bytes; span++) skipped -= span->bytes;
    at = span->start + skipped, end = span->start + span->bytes;
    lines_left = ceil_div(bytes, CACHE_LINE), lines_each = ceil_div(lines_left, steps);
  }

  INLINE void step() {
    if (lines_left <= 0) return;
    lines_left -= lines_each;
    for (long line = 0; line < lines_each; line++, at += CACHE_LINE) {
      if (__builtin_expect(at >= end, 0)) {
        if (span == last) return void(lines_left = 0);
        span++, at = span->start, end = at + span->bytes;
      }
      __builtin_prefetch(at, 0, 2);
    }
  }
};
