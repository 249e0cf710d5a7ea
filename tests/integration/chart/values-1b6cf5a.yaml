# The defaults of the chart at commit 1b6cf5a, which an upgrade with --reuse-values keeps.
pools:
  default: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sources: {}
tenants: {}
routing: {}
auth:
  requireKeys: true
  adminTokenSecret: {name: '', key: token}
adapterVolume:
  mountPath: /adapters
  source: {}
agent:
  image: {repository: lorakeet-agent, tag: '', digest: '', pullPolicy: IfNotPresent}
  kind: StatefulSet
  replicas: 2
  autoscaled: false
  gpus: 1
  runtimeClassName: ''
  startupSeconds: 1800
  terminationGracePeriodSeconds: 120
  maxUnavailable: 1
  volumes: {}
  resources:
    requests: {cpu: '1', memory: 4Gi}
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ''
  podAnnotations: {}
  podLabels: {}
  vllm:
    image: {repository: vllm/vllm-openai, tag: v0.32.0, digest: '', pullPolicy: IfNotPresent}
    resources:
      requests: {cpu: '2', memory: 8Gi}
    env: []
router:
  replicas: 2
  autoscaled: false
  terminationGracePeriodSeconds: 120
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
operator:
  replicas: 2
  resyncSeconds: 60
  readSecrets: true
  resources:
    requests: {cpu: 100m, memory: 256Mi}
redis:
  url: ''
  passwordSecret: {name: '', key: password}
  caSecret: {name: '', key: ca.crt}
  image: {repository: redis, tag: 8.2-alpine, digest: '', pullPolicy: IfNotPresent}
  resources:
    requests: {cpu: 50m, memory: 64Mi}
image: {repository: lorakeet, tag: '', digest: '', pullPolicy: IfNotPresent}
imagePullSecrets: []
existingSecret: ''
serviceAccountAnnotations:
  agent: {}
  operator: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
crd: {install: true}
networkPolicy:
  enabled: true
  clients: []
  admins: []
logs: {format: '', level: ''}
tracing: {endpoint: '', sampleRatio: 1}
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  installation: ''
prometheusRule:
  enabled: false
  labels: {}
  without: []
grafanaDashboard:
  enabled: false
  labels: {}
  annotations: {}
ingress:
  enabled: false
  className: ''
  host: ''
  tlsSecret: ''
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
streamTimeoutSeconds: 3600
