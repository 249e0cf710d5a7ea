# Scales the agents of the pool `default`, for the release `lorakeet` in the namespace `lorakeet`.
# It needs KEDA, and the values serviceMonitor.enabled and pools.default.autoscaled.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: lorakeet-agent-default
  namespace: lorakeet
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: lorakeet-agent-default
  # At 0, a request waits for a node and the model. Set 2 to keep the pool up, through upgrades too.
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  # The last agent goes when every trigger has been 0 for this long. A pinned adapter keeps it.
  # An hour lets the others go first, one by one, and hand their files over.
  cooldownPeriod: 3600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A queue goes on growing while new agents load the model, so add few at a time.
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Pods, value: 2, periodSeconds: 300}]
        # An agent that goes takes its cache with it, and hands over its pins first.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  # The trigger that asks for more agents wins.
  triggers:
    - type: prometheus
      # Agents = demand / threshold, rounded up.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: max(avg_over_time(lorakeet_operator_demand{installation="lorakeet/lorakeet", pool="default", term!~"pins|rollouts"}[2m]))
        threshold: "0.75"
        # With no leader there is no series. That must hold the agents as they are, not count as 0.
        ignoreNullValues: "false"
    - type: prometheus
      # Pins and rollouts take an exact number of agents, and need no headroom. Whoever may write an
      # Adapter can ask for any number, so cap them with the tenants' maxPins.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: max(lorakeet_operator_demand{installation="lorakeet/lorakeet", pool="default", term=~"pins|rollouts"})
        threshold: "1"
        ignoreNullValues: "false"
    - type: prometheus
      # Any request asks for one agent: one that waits for it, or one that came and went between two
      # scrapes. Once an agent is up, the requests are in its queue, where the first trigger sees them.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum(lorakeet_requests_awaiting_agent{installation="lorakeet/lorakeet", pool="default"})
          + sum(increase(lorakeet_requests_total{installation="lorakeet/lorakeet", pool="default"}[5m]))
          > bool 0
        threshold: "1"
        ignoreNullValues: "false"
