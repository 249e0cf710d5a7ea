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
  long credit = 0, pace = 0;

 public:
  Lookahead() = default;

  // Covers about `bytes` of the spans, after the first `skipped`, in `steps` calls of `step`.
  Lookahead(const Span* spans, long count, long skipped, long bytes, long steps) {
    span = spans, last = spans + count - 1;
    for (; span < last && skipped >= span->bytes; span++) skipped -= span->bytes;
    at = span->start + skipped, end = span->start + span->bytes;
    pace = pieces_of(bytes, steps);
  }

  INLINE void step() {
    for (credit += pace; credit > 0; credit -= CACHE_LINE, at += CACHE_LINE) {
      if (__builtin_expect(at >= end, 0)) {
        if (span == last) return void(credit = pace = 0);
        span++, at = span->start, end = at + span->bytes;
      }
      __builtin_prefetch(at, 0, 2);
    }
  }
};
