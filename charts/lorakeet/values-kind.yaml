# A trial on one CPU-only node, with images built and loaded as docs/guides/install.md shows.
pools:
  default:
    slots: 4
    maxRank: 16
    kv: {device: {size: 512Mi}}

agent:
  gpus: 0
  resources:
    requests: {cpu: 250m, memory: 1Gi}

router:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

operator:
  replicas: 1
