# A trial on one CPU-only node, with images built and loaded as docs/guides/install.md shows.
pools:
  default:
    slots: 4
    maxRank: 16

agent:
  gpus: 0
  resources:  # The caches shrink to fit the limit.
    requests: {cpu: 250m}
    limits: {memory: 2560Mi}

router:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 512Mi}

operator:
  replicas: 1
