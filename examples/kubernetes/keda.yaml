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
  # Never 0: requests that find no agent add no demand. Two keep the pool up through an upgrade.
  minReplicaCount: 2
  maxReplicaCount: 8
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
        query: max(avg_over_time(lorakeet_operator_demand{installation="lorakeet/lorakeet", pool="default", term!="pins"}[2m]))
        threshold: "0.75"
        # With no leader there is no series. That must hold the agents as they are, not count as 0.
        ignoreNullValues: "false"
    - type: prometheus
      # Pins take an exact number of agents, and need no headroom. Whoever may write an Adapter can
      # ask for any number, so cap them with the tenants' maxPins.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: max(lorakeet_operator_demand{installation="lorakeet/lorakeet", pool="default", term="pins"})
        threshold: "1"
        ignoreNullValues: "false"
