# A pool is one base model on a set of agents. It takes the settings of `lorakeet up` (slots,
# maxPinned, kv and so on), and any key of `agent` below. `default: null` removes this one.
# With `engine: vllm`, each of its agents drives a vLLM server in its own pod.
pools:
  default:
    model: HuggingFaceTB/SmolLM2-135M-Instruct

# allowedPrefixes: where Adapters may point, with {namespace} for their own. By default, only hf://
# and file://<adapterVolume.mountPath>/{namespace}/.
# Also s3Endpoints, maxSize, historyLimit, archiveUri, archiveSecretRef and adoptArchiveOf.
sources: {}

# Limits for a namespace, or for "*": pools, maxPins, maxPriority, allowedPrefixes,
# requestsPerMinute, tokensPerMinute, maxRequests and maxWait.
tenants: {}

# policy: lorakeet, or a baseline. Also addedWorkWeight, loadFactor and maxImbalance.
routing: {}

auth:
  # Clients need a key from a Secret labelled lorakeet.dev/secret=api-key, whose namespace is then
  # their tenant. With false, whoever can reach the router can call every adapter.
  requireKeys: true
  # The admin port's token. With no name, the operator generates one.
  adminTokenSecret: {name: "", key: token}
  # Its read-only token, which Prometheus gets. It must differ from the admin token.
  readTokenSecret: {name: "", key: token}

# The adapters' files, mounted read-only in every agent.
adapterVolume:
  mountPath: /adapters
  # Any volume source, such as {persistentVolumeClaim: {claimName: adapters, readOnly: true}}.
  # With none, agents see the examples that their image has in /adapters/default.
  source: {}

# For the agents of every pool. A pool's own key replaces the one here; `image`, `volumes`,
# `vllm` and `vllm.image` are replaced entry by entry.
agent:
  image:
    repository: lorakeet-agent
    tag: ""  # The chart's appVersion.
    digest: ""
    pullPolicy: IfNotPresent
  kind: StatefulSet  # Or DaemonSet: one agent on each node that nodeSelector matches.
  replicas: 2
  autoscaled: false  # Leaves `replicas` to an autoscaler.
  # nvidia.com/gpu, and a toleration for it. 0 runs on the CPU. Only vLLM can use more than one,
  # and there 1 means as many as the pool's vllm.tensorParallelSize.
  gpus: 1
  runtimeClassName: ""
  startupSeconds: 1800  # Time to download and load the model.
  terminationGracePeriodSeconds: 120  # Up to half hands over pins; the rest saves KV.
  maxUnavailable: 1  # The disruption budget of a StatefulSet.
  # Each is mounted at /mnt/NAME. `model` is the Hugging Face cache and `store` keeps adapter
  # files. `fast` and `cold` are the KV disks, once kv.fast.enabled or kv.cold.enabled is set.
  # One that is named here while it is off can be switched on in the dashboard, with no restart.
  # A StatefulSet's `store` is by default a claim of the default StorageClass: 25Gi, or a quarter
  # more than adapters.diskSize if that is more. The rest are emptyDir unless named here, and so
  # is a DaemonSet's `store`. Other volumes may hold a model folder.
  # An entry is any volume source, or {claim: {size: 100Gi, storageClassName: fast}} for a
  # claim of each agent's own, which in a DaemonSet lasts only as long as the pod.
  # An emptyDir with no sizeLimit gets one that fits what it holds.
  volumes: {}
  # What the model's files take, such as 16Gi. It is requested as disk if `model` is an emptyDir,
  # and as memory if there is no GPU. With 0, a CPU is given 1Gi for the weights.
  modelSize: 0
  # An agent runs as many threads as its CPU limit, or else its request. Its memory request follows
  # from the pool's sizes: by default 9Gi with a GPU, 12Gi with none, and 8Gi beside vLLM. Under a
  # memory limit, the sizes that are not set shrink to fit. docs/guides/memory.md has the sums.
  resources:
    requests: {cpu: "1"}
  env: []  # Such as HF_TOKEN. A vLLM container gets them too.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []  # By default, spread over zones and nodes where possible.
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  # The vLLM container of a pool with `engine: vllm`. It gets the GPUs, and `volumes` at the same
  # paths. A pool's own `vllm` also takes tensorParallelSize and extraArgs.
  vllm:
    image:
      repository: vllm/vllm-openai  # With `gpus: 0`, use vllm/vllm-openai-cpu.
      tag: v0.32.0
      digest: ""
      pullPolicy: IfNotPresent
    resources:  # Its memory request follows from the pool too: by default 16Gi for each GPU.
      requests: {cpu: "2"}
    env: []  # For vLLM alone. One replaces its namesake in `env` above.

# `router`, `operator` and `redis` also take the keys from `resources` to `podLabels` above.
router:
  replicas: 2
  autoscaled: false
  terminationGracePeriodSeconds: 120  # A longer reply is cut when its router stops.
  service:
    type: ClusterIP
    annotations: {}
  resources:  # With its cache of prompts full and 300 long chats open, a router takes 500Mi.
    requests: {cpu: 250m, memory: 1Gi}

operator:
  replicas: 2  # One leads.
  resyncSeconds: 60  # How often it lists everything, in case a watch has missed a change.
  # For API keys and `secretRef`. It asks only for Secrets labelled lorakeet.dev/secret, but a role
  # cannot name a label, so this lets it list every Secret.
  readSecrets: true
  resources:
    requests: {cpu: 100m, memory: 256Mi}

redis:
  # An external Redis: redis://HOST:6379/0, or rediss://USER@HOST:6379/0 for TLS.
  # With none, the chart runs one. It keeps nothing that cannot be rebuilt.
  url: ""
  passwordSecret: {name: "", key: password}
  caSecret: {name: "", key: ca.crt}
  image:
    repository: redis
    tag: 8.2-alpine
    digest: ""
    pullPolicy: IfNotPresent
  resources:
    requests: {cpu: 50m, memory: 64Mi}

# The operator and the routers.
image:
  repository: lorakeet
  tag: ""  # The chart's appVersion.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret with the key `token`, which agents demand of every call. With none, the operator
# generates one.
existingSecret: ""

tls:
  enabled: true  # Between the pods, and to the bundled Redis. Turn it off under a service mesh.
  # A Secret with tls.crt, tls.key and ca.crt, for the name lorakeet-internal.NAMESPACE.svc, where
  # `lorakeet` is the name of the API's Service. With none, the operator keeps a CA.
  existingSecret: ""
  # Secrets with tls.crt and tls.key. With one, that port of the routers takes only HTTPS.
  clientPortSecret: ""
  adminPortSecret: ""

# For ambient cloud credentials, such as {eks.amazonaws.com/role-arn: ...}. Agents read sources and
# write the archive. The operator only lists the archive, and erases from it.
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

crd:
  install: true  # Or apply crds/ yourself, at each upgrade too.

networkPolicy:
  enabled: true
  clients: []  # Peers that may call the OpenAI API. With none, all may.
  # Peers, such as Prometheus, that may call the admin port and scrape agents and operators.
  # This namespace may call the admin port anyway, and with serviceMonitor it may scrape all three.
  admins: []

logs:
  format: ""  # json, the default, or text.
  level: ""  # debug, info, the default, warning or error.

# OpenTelemetry spans from routers and agents.
tracing:
  endpoint: ""  # A collector's OTLP/HTTP port, as in http://collector.monitoring:4318.
  sampleRatio: 1  # The share traced of requests that come with no traceparent.

# For prometheus-operator: scrapes routers, agents and operators.
serviceMonitor:
  enabled: false
  labels: {}  # Those that your Prometheus selects by, such as {release: kube-prometheus-stack}.
  interval: 30s
  installation: ""  # This label of every series tells releases apart. By default, NAMESPACE/RELEASE.

# For prometheus-operator: the alerts of files/alerts.yaml, for this release's series.
prometheusRule:
  enabled: false
  labels: {}
  without: []  # The names of alerts to leave out.

# files/dashboard.json in a ConfigMap, for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {}  # By default, {grafana_dashboard: "1"}.
  annotations: {}  # Such as the sidecar's folder.

# Both publish only /v1, /tokenize and /detokenize.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}  # Added to those that turn ingress-nginx's buffering off.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
streamTimeoutSeconds: 3600  # How long either lets a reply take.
