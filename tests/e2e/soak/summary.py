"""Prints a soak's history in a few lines."""

from collections import Counter

from e2e.soak import checks
from e2e.soak.adapters import PINS


def summarise(history, seconds, seed, violations, *, has_mounts):
    requests = history.requests
    excuses = Counter(filter(None, (checks.excuse(r, history) for r in requests if r.error)))
    lines = [
        f"Soak of {history.ended - history.began:.0f} s, seed {seed}",
        f"Requests: {len(requests):,}, of which {sum(r.has_hung_up for r in requests):,} hung up. "
        f"The slowest took {max((r.ended - r.sent for r in requests), default=0):.1f} s",
        f"Checked: {sum(r.tokens > 0 for r in requests):,} replies, "
        f"{sum(r.tokens for r in requests):,} tokens, "
        f"{len({r.revision for r in requests if r.tokens})} revisions, "
        f"{sum(r.near_ties for r in requests)} tokens that differ at a near tie",
        f"Hit tokens: {_listed({tier: history.hit_tokens[tier] for tier in checks.TIERS})}",
        f"Paused for another tenant: {sum(history.pauses.values()):,} times",
        f"Faults: {_listed(dict(sorted(Counter(f.kind for f in history.faults).items())))}",
        f"Disks were filled by {'a full tmpfs' if has_mounts else 'a limit on file size'}. "
        f"Agents counted: {_listed(history.disk_faults)}",
        f"Pins: {len(checks.judged_pin_samples(history)):,} of {len(history.pins):,} samples. "
        f"The longest that one was on no agent: {checks.longest_pin_gap(history, PINS):.1f} s",
        "Errors excused:" if excuses else "Errors excused: none",
        *(f"  {count:5} {why}" for why, count in excuses.most_common()),
        "Memory after warm-up, MiB:",
    ]
    for life in checks.lives(history, seconds):
        first = life.first / checks.MIB
        last = life.last / checks.MIB
        lines.append(f"  {life.pod:42} {first:6.1f} to {last:6.1f} ({last - first:+.1f})")
    for check, cases in violations.items():
        lines += [f"FAILED, {check}: {len(cases)}", *(f"  {case}" for case in cases[:10])]
    return "\n".join(lines)


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
