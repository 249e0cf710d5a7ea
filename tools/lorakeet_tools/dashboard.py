"""Builds the Grafana dashboard.

Queries sum what each process counts for itself, and take the `max` of what several report alike.
"""

from lorakeet_core.types import Json
from lorakeet_tools.grafana import Line, graph, label_variable, lay_out, stat, table

THIS_INSTALLATION = 'installation="$installation"'
DISKS = 'tier=~"fast|cold"'
FAULTS = (
    'outcome=~"internal_error|unavailable|unknown_revision|agent_lost|overloaded|waited_too_long"'
)


def unpooled(name: str, *matchers: str) -> str:
    """Select a metric that has no `pool` label."""
    return f"lorakeet_{name}{{{', '.join((THIS_INSTALLATION, *matchers))}}}"


def pooled(name: str, *matchers: str) -> str:
    return unpooled(name, 'pool=~"$pool"', *matchers)


def rate(series: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series}[$__rate_interval]))"


def total(series: str, by: str = "") -> str:
    return f"sum by ({by}) (increase({series}[$__range]))"


def quantile(share: float, buckets: str, by: str = "le") -> str:
    return f"histogram_quantile({share}, {rate(buckets, by)})"


def quantiles(name: str, prefix: str = "") -> dict[str, str]:
    return {f"{prefix}p{p}": quantile(p / 100, pooled(f"{name}_bucket")) for p in (50, 90, 99)}


def of_leader(name: str, by: str = "pool") -> str:
    return f"max by ({by}) ({pooled(f'operator_{name}')})"


def overview() -> list[Line]:
    requests = pooled("requests_total")
    first_token = pooled("time_to_first_token_seconds_bucket")
    agents_down = f"max by (pool, agent) ({pooled('agent_up')}) == bool 0"
    return [
        [
            stat("Requests", "Over the time range.", "short", f"round({total(requests)})"),
            stat(
                "Failed",
                "For a cause that is not the client's: overload, a lost agent, an internal error.",
                "percentunit",
                f"{total(pooled('requests_total', FAULTS))} / ({total(requests)} > 0)",
                bad_from=0.01,
            ),
            stat(
                "First token, p90",
                "Over the time range.",
                "s",
                f"histogram_quantile(0.9, {total(first_token, 'le')})",
            ),
            stat(
                "Cache hits",
                "The share of prompt tokens that were not computed again.",
                "percentunit",
                f"{total(pooled('cached_tokens_total'))}"
                f" / ({total(pooled('prompt_tokens_total'))} > 0)",
            ),
            stat(
                "Agents down", "No router reaches them.", "none", f"sum({agents_down})", bad_from=1
            ),
            stat(
                "Pins unmet",
                "Replicas that are asked for and not held.",
                "none",
                f"sum({of_leader('pins_unmet', 'pool, reason')})",
                bad_from=1,
            ),
        ]
    ]


def requests() -> list[Line]:
    predicted = pooled("predicted_time_to_first_token_seconds_bucket")
    waited, waits = (rate(pooled(f"agent_wait_seconds_{n}"), "wait") for n in ("sum", "count"))
    return [
        [
            graph(
                "Requests by outcome",
                "Of all routers.",
                "reqps",
                {"{{outcome}}": f"{rate(pooled('requests_total'), 'outcome')} > 0"},
                stacked=True,
            ),
            graph(
                "Time to first token",
                "From arrival at a router, beside what routing predicted.",
                "s",
                quantiles("time_to_first_token_seconds")
                | {"predicted p90": quantile(0.9, predicted)},
            ),
            graph(
                "What first tokens waited for",
                "The mean for a request, as agents measured it.",
                "s",
                {"{{wait}}": f"{waited} / ({waits} > 0)"},
                stacked=True,
            ),
        ],
        [
            graph(
                "Tokens",
                "The cached ones are among the prompt's.",
                "cps",
                {k: rate(pooled(f"{k}_tokens_total")) for k in ("prompt", "cached", "output")},
            ),
            graph(
                "Time per output token",
                "Each reply's mean, after its first token.",
                "s",
                quantiles("time_per_output_token_seconds"),
            ),
            graph(
                "Request duration", "Of whole replies.", "s", quantiles("request_duration_seconds")
            ),
            graph(
                "Actual over predicted first token",
                "Routing chooses well while this stays near 1.",
                "none",
                quantiles("first_token_actual_to_predicted_ratio"),
            ),
        ],
    ]


def disks() -> list[Line]:
    hits = f"increase({pooled('agent_kv_hit_tokens_total', DISKS)}[$__range])"
    prefill = f"avg_over_time({pooled('agent_prefill_token_seconds')}[$__range])"
    restores = f"increase({pooled('agent_kv_restore_seconds_total', DISKS)}[$__range])"
    saved = f"sum by (tier) ({hits} * ignoring (tier) group_left () {prefill} - {restores})"
    writes, reads = (pooled(f"agent_kv_{way}_bytes_total", DISKS) for way in ("written", "read"))
    written = f"({total(writes, 'tier')} > 0)"
    idle = "No writes"
    prompts = total(pooled("agent_prompt_tokens_total"))
    left = pooled("agent_kv_budget_left_bytes")
    return [
        [
            stat(
                "Read back for each byte written",
                "Over the time range. Near 0, the disk wears for nothing: raise its minTokens, "
                "set a dailyWriteBudget, or switch it off.",
                "none",
                f"{total(reads, 'tier')} / {written}",
                by="tier",
                absent=idle,
            ),
            stat(
                "Prefill saved for each GiB written",
                "The time to compute the tokens that it served, at each agent's measured rate, "
                "less the time spent restoring. Below 0, the disk costs time.",
                "s",
                f"{saved} / {written} * 2^30",
                by="tier",
                absent=idle,
            ),
            stat(
                "Prompt tokens served",
                "Its share of all prompt tokens.",
                "percentunit",
                f"sum by (tier) ({hits}) / scalar({prompts} > 0)",
                by="tier",
            ),
            stat(
                "Written a day, by the busiest agent",
                "At the pace of the time range. Compare it with the drive's endurance.",
                "bytes",
                f"max by (tier) ({total(writes, 'pool, agent, tier')}) / $__range_s * 86400",
                by="tier",
            ),
        ],
        [
            graph(
                "Disk traffic",
                "Of all agents.",
                "Bps",
                {"{{tier}} written": rate(writes, "tier"), "{{tier}} read": rate(reads, "tier")},
            ),
            graph(
                "Write budget left",
                "On the agent that has least. A disk with no dailyWriteBudget has no line.",
                "bytes",
                {"{{pool}} {{tier}}": f"min by (pool, tier) ({left})"},
            ),
            graph(
                "Disk faults",
                "Each is a miss, and fails no request.",
                "cps",
                {
                    "{{agent}} {{tier}} {{fault}}": (
                        f"{rate(pooled('agent_kv_faults_total'), 'agent, tier, fault')} > 0"
                    )
                },
            ),
        ],
    ]


def tiers() -> list[Line]:
    held, size = (f"sum by (tier) ({pooled(f'agent_kv_{n}')})" for n in ("bytes", "size_bytes"))
    hits = rate(pooled("agent_kv_hit_tokens_total"), "tier")
    dropped = rate(pooled("agent_kv_dropped_blocks_total"), "tier, reason")
    return [
        [
            graph(
                "Hit rate by tier",
                "The share of prompt tokens that each served.",
                "percentunit",
                {"{{tier}}": f"{hits} / scalar({rate(pooled('agent_prompt_tokens_total'))} > 0)"},
                stacked=True,
            ),
            graph(
                "How full",
                "Of all agents. The device's size leaves out what adapters have borrowed.",
                "percentunit",
                {"{{tier}}": f"{held} / ({size} > 0)"},
            ),
            graph(
                "Blocks dropped",
                "For the device, `full` counts every eviction.",
                "cps",
                {"{{tier}} {{reason}}": f"{dropped} > 0"},
            ),
        ]
    ]


def adapters() -> list[Line]:
    buckets = unpooled("canary_time_to_first_token_seconds_bucket")
    canaries = quantile(0.9, buckets, "le, adapter, side")
    failing = rate(unpooled("adapter_requests_total", 'outcome!~"ok|aborted"'), "adapter, outcome")
    slow = quantile(0.9, unpooled("adapter_time_to_first_token_seconds_bucket"), "le, adapter")
    device = rate(unpooled("adapter_device_seconds_total"), "adapter")
    pinned = pooled("agent_adapter_memory_bytes", 'state="pinned"')
    pin_size = pooled("agent_adapter_memory_pin_size_bytes")
    return [
        [
            graph(
                "Adapter memory",
                "Of all agents' devices. Where KV shares it, what is free serves KV.",
                "bytes",
                {"{{state}}": f"sum by (state) ({pooled('agent_adapter_memory_bytes')})"},
                stacked=True,
            ),
            graph(
                "Slots",
                "Of all agents. Empty ones are as many more adapters as would fit.",
                "none",
                {"{{state}}": f"sum by (state) ({pooled('agent_slots')})"},
                stacked=True,
            ),
            graph(
                "Loads and evictions",
                "Loads are by where the adapter was when it was needed.",
                "cps",
                {
                    "from {{origin}}": rate(pooled("agent_adapter_loads_total"), "origin"),
                    "evictions": rate(pooled("agent_adapter_evictions_total")),
                    "failures": rate(pooled("agent_adapter_load_failures_total")),
                },
            ),
            graph(
                "Adapters",
                "By the reason of their condition Ready.",
                "none",
                {"{{reason}}": f"sum by (reason) ({of_leader('adapters', 'pool, state, reason')})"},
                stacked=True,
            ),
        ],
        [
            graph(
                "Pins",
                "In replicas.",
                "none",
                {f"{{{{pool}}}} {kind}": of_leader(f"pins_{kind}") for kind in ("wanted", "held")},
            ),
            graph(
                "Pins' memory",
                "The share that pins have of what they may take.",
                "percentunit",
                {"{{pool}}": f"sum by (pool) ({pinned}) / (sum by (pool) ({pin_size}) > 0)"},
            ),
            table(
                "Adapters that are not pinned as they ask",
                "The 100 of highest priority. `lorakeet status ADAPTER` says more.",
                f"max by (adapter, pool, reason) ({pooled('adapter_pin_unmet')})",
                "None",
            ),
            graph(
                "Canaries: first token, p90",
                "The 20 slowest sides, of all pools.",
                "s",
                {"{{adapter}} {{side}}": f"topk(20, {canaries})"},
            ),
        ],
        [
            graph(
                "Adapters that fail most",
                "Errors and refusals, in all pools.",
                "reqps",
                {"{{adapter}} {{outcome}}": f"topk(10, {failing} > 0)"},
            ),
            graph(
                "Slowest adapters: first token, p90",
                "From few buckets. `lorakeet status --usage slowest` is more exact.",
                "s",
                {"{{adapter}}": f"topk(10, {slow})"},
            ),
            graph(
                "Adapters that take most device time",
                "In devices, of all pools.",
                "none",
                {"{{adapter}}": f"topk(10, {device} > 0)"},
            ),
        ],
    ]


def capacity() -> list[Line]:
    by_tenant = rate(unpooled("tenant_output_tokens_total"), "tenant")
    return [
        [
            graph(
                "Demand against agents",
                "Demand is how many agents the work would fill.",
                "none",
                {
                    "{{pool}} demand": f"max by (pool) ({pooled('pool_demand')})",
                    "{{pool}} agents up": of_leader("agents_up"),
                },
            ),
            graph(
                "Demand by term",
                "The largest is the demand.",
                "none",
                {"{{pool}} {{term}}": of_leader("demand", "pool, term")},
            ),
            graph(
                "Requests on each agent",
                "Running and waiting.",
                "none",
                {
                    "{{agent}}": f"sum by (agent) ({pooled('agent_requests_running')}"
                    f" + {pooled('agent_requests_waiting')})"
                },
            ),
            graph(
                "Busiest tenants",
                "Output tokens, in all pools.",
                "cps",
                {"{{tenant}}": f"topk(10, {by_tenant} > 0)"},
            ),
        ]
    ]


def services() -> list[Line]:
    names = "router", "operator", "agent"
    cpu = {name: unpooled(f"{name}_process_cpu_seconds_total") for name in names}
    passes = (rate(unpooled(f"operator_reconcile_seconds_{part}")) for part in ("sum", "count"))
    return [
        [
            stat("Leaders", "There should be one.", "none", f"sum({unpooled('operator_leader')})"),
            stat(
                "Failing tasks",
                "The leader's log has the cause.",
                "none",
                f"sum(max by (task) ({unpooled('operator_failing')}))",
                bad_from=1,
            ),
            stat(
                "Problems",
                "Faults in the operator's input. `lorakeet status` lists them.",
                "none",
                f"max({unpooled('operator_problems')})",
                bad_from=1,
            ),
            stat(
                "Failovers",
                "Tries on a further agent, over the time range.",
                "short",
                f"round({total(unpooled('failovers_total'))})",
            ),
        ],
        [
            graph(
                "CPU of the busiest",
                "In cores. A router uses about one at most: near that, add routers.",
                "none",
                {name: f"max(rate({series}[$__rate_interval]))" for name, series in cpu.items()},
            ),
            graph(
                "Memory of the largest",
                "Resident.",
                "bytes",
                {n: f"max({unpooled(f'{n}_process_resident_memory_bytes')})" for n in names},
            ),
            graph(
                "Reconcile time",
                "The mean of a pass of the planner.",
                "s",
                {"a pass": "{} / ({} > 0)".format(*passes)},
            ),
            table(
                "Settings that are overridden",
                "Settings in /ui shows the values that make them permanent.",
                f"{of_leader('override_active', 'pool, key')} == 1",
                "None",
            ),
        ],
    ]


def dashboard() -> Json:
    rows = {
        "Overview": overview(),
        "Requests": requests(),
        "KV tiers": tiers(),
        "Is a disk worth its writes?": disks(),
        "Adapters": adapters(),
        "Capacity": capacity(),
        "Services": services(),
    }
    variables = [
        {"name": "datasource", "label": "Prometheus", "type": "datasource", "query": "prometheus"},
        label_variable("installation", "lorakeet_adapters", many=False),
        label_variable("pool", unpooled("agent_up"), many=True),
    ]
    return {
        "uid": "lorakeet",
        "title": "Lorakeet",
        "tags": ["lorakeet"],
        "schemaVersion": 39,
        "graphTooltip": 1,  # All panels share one crosshair.
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": variables},
        "panels": lay_out(rows),
    }
