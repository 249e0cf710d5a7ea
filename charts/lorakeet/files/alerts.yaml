# A Prometheus rules file. The chart narrows each `installation` matcher to its own release.
groups:
  - name: lorakeet
    rules:
      - alert: LorakeetPinUnmet
        # A pool with no pods has been scaled to zero.
        expr: |
          max by (installation, pool, adapter, reason) (lorakeet_adapter_pin_unmet{installation=~".*"})
          unless on (installation, pool) lorakeet_operator_agents_expected{installation=~".*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.adapter }} is not pinned as it asks: {{ $labels.reason }}"
          description: >-
            Its requests in pool {{ $labels.pool }} may wait for it to load.
            `lorakeet status {{ $labels.adapter }}` has the cause.

      - alert: LorakeetAdapterThrash
        # Evictions alone are how a small pool serves many adapters. They must also cost requests time.
        expr: |
          sum by (installation, pool) (rate(lorakeet_agent_wait_seconds_sum{installation=~".*", wait=~"slot_wait|adapter_load"}[10m]))
            / sum by (installation, pool) (rate(lorakeet_agent_wait_seconds_count{installation=~".*", wait="adapter_load"}[10m]))
            > 0.25
          and sum by (installation, pool) (rate(lorakeet_agent_adapter_evictions_total{installation=~".*"}[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Adapters keep evicting each other in pool {{ $labels.pool }}
          description: >-
            A request waits {{ $value | humanizeDuration }} on average for its adapter.
            Raise `adapters.deviceSize`, `adapters.ramSize` or any number in `slots`, pin fewer
            adapters, or add agents.

      - alert: LorakeetWriteBudgetSpent
        expr: |
          count by (installation, pool, tier) (
            min_over_time(lorakeet_agent_kv_budget_left_bytes{installation=~".*"}[15m]) == 0
            and ignoring (reason) rate(lorakeet_agent_kv_dropped_blocks_total{installation=~".*", reason="budget"}[15m]) > 0
          )
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The write budget of the {{ $labels.tier }} disk is spent in pool {{ $labels.pool }}
          description: >-
            {{ $value }} agent(s) drop conversations that they would have written.
            If the disk is worth its writes, raise `kv.{{ $labels.tier }}.dailyWriteBudget`.

      - alert: LorakeetTierFailing
        # A failing disk is tried again now and then, and looks well for that moment.
        expr: max by (installation, pool, agent, tier) (max_over_time(lorakeet_agent_kv_failing{installation=~".*"}[5m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier of {{ $labels.agent }} is set aside
          description: >-
            Requests recompute what it would have served. The agent's log and
            lorakeet_agent_kv_faults_total have the fault.

      - alert: LorakeetAgentLost
        expr: |
          max by (installation, pool, agent) (
            lorakeet_agent_up{installation=~".*"} - lorakeet_agent_ejected{installation=~".*"}
          ) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No router can use {{ $labels.agent }}
          description: >-
            It is down, hung or still starting, and the rest of pool {{ $labels.pool }} has its work.
            See its pod's Events and log.

      - alert: LorakeetPoolDown
        # A pool at zero is down only if requests keep waiting, and one that leaves zero has 15 minutes to start.
        expr: |
          max by (installation, pool) (lorakeet_agent_up{installation=~".*"}) == 0
            unless on (installation, pool) min_over_time(lorakeet_operator_agents_expected{installation=~".*"}[15m]) == 0
          or max by (installation, pool) (
            min_over_time(lorakeet_requests_awaiting_agent{installation=~".*"}[15m]) > 0
            and lorakeet_requests_awaiting_agent{installation=~".*"} offset 15m
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No agent of pool {{ $labels.pool }} is up
          description: >-
            Its requests wait for their tenant's maxWait, and get a 503. See the agents' Events and
            logs, or the autoscaler if there are no pods.

      - alert: LorakeetRequestsFailing
        expr: |
          sum by (installation, pool) (rate(lorakeet_requests_total{installation=~".*", outcome=~"internal_error|unavailable|unknown_revision|agent_lost|overloaded|waited_too_long"}[5m]))
            / sum by (installation, pool) (rate(lorakeet_requests_total{installation=~".*"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail{{ with $labels.pool }} in pool {{ . }}{{ end }}"
          description: >-
            The cause is not the clients'. lorakeet_requests_total has it as `outcome`:
            for `overloaded` and `waited_too_long`, add agents.

      - alert: LorakeetOverrideActive
        expr: max by (installation, pool, key) (lorakeet_operator_override_active{installation=~".*"}) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.key }} is overridden in pool {{ $labels.pool }}"
          description: >-
            The agents do not run what the values say.
            Settings in /ui can reset it, and shows the lines that make it permanent.

      - alert: LorakeetNoLeader
        # Routers stand witness, since operators that are down have no series.
        expr: |
          count by (installation) (lorakeet_adapters{installation=~".*"} or lorakeet_operator_leader{installation=~".*"})
          unless on (installation) lorakeet_operator_leader{installation=~".*"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator leads
          description: >-
            Requests are served, but no change takes effect, lost pins are not placed again, and
            there is no demand to scale by. See the operators' logs, and the API server.

      - alert: LorakeetOperatorFailing
        expr: max by (installation, task) (lorakeet_operator_failing{installation=~".*"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The operator's task {{ $labels.task }} keeps failing
          description: >-
            The leader's log has the cause. For publish_catalog and reach_routers, see Redis and the
            routers. For write_status and keep_overrides, see the API server and the operator's role.
            keep_overrides also fails while the overrides' ConfigMap is missing or damaged.
