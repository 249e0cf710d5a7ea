apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  annotations:
    kubectl.kubernetes.io/last-applied-configuration: |
      {"apiVersion":"lorakeet.dev/v1alpha1","kind":"Adapter","metadata":{"annotations":{},"name":"released","namespace":"team-a"},"spec":{"canary":{"percent":10,"source":{"secretRef":{"name":"released"},"uri":"s3://adapters/team-a/released","version":"c"}},"pinned":true,"source":{"secretRef":{"name":"released"},"uri":"s3://adapters/team-a/released","version":"b"}}}
  creationTimestamp: "2027-01-02T15:36:02Z"
  generation: 3
  name: released
  namespace: team-a
  resourceVersion: "479"
  uid: c8d9b80a-95fd-4575-8a86-4875590c3632
spec:
  canary:
    percent: 10
    source:
      secretRef:
        name: released
      uri: s3://adapters/team-a/released
      version: c
  pinned: true
  pool: default
  priority: 0
  replicas: 1
  source:
    secretRef:
      name: released
    uri: s3://adapters/team-a/released
    version: b
  tokenizer: adapter
status:
  agents:
  - lorakeet-agent-default-0
  - lorakeet-agent-default-1
  canary:
    percent: 10
    revision: sha256:66e206e5e01dfd441a084e53de7f59972df651367fc2dc9c59310e027fb7a379
    source:
      baseModel: /tmp/lorakeet/tiny-model
      pool: default
      secret: released
      tokenizer: adapter
      uri: s3://adapters/team-a/released
      version: c
  conditions:
  - lastTransitionTime: "2027-01-02T15:36:04Z"
    message: ""
    observedGeneration: 3
    reason: Ready
    status: "True"
    type: Ready
  - lastTransitionTime: "2027-01-02T15:36:03Z"
    message: revision 656786b9cecb answers
    observedGeneration: 3
    reason: Serving
    status: "True"
    type: Serving
  - lastTransitionTime: "2027-01-02T15:36:03Z"
    message: ""
    observedGeneration: 3
    reason: Pinned
    status: "True"
    type: Pinned
  history:
  - copies: 2
    digest: sha256:656786b9cecb4881561a67e6bfe8632b2e99494ce5da0b812585fd57db405051
    secret: released
    time: "2027-01-02T15:36:04.515172Z"
    uri: s3://adapters/team-a/released
    version: b
  - copies: 2
    digest: sha256:26e0d16524067f28e5a5135b95af149660793742f39c7265b2159db76ee70b8b
    secret: released
    time: "2027-01-02T15:36:03.194734Z"
    uri: s3://adapters/team-a/released
    version: a
  observedGeneration: 3
  pinnedAgents:
  - lorakeet-agent-default-0
  pinnedReplicas: 1
  priority: 0
  replicas: 1
  revision: sha256:656786b9cecb4881561a67e6bfe8632b2e99494ce5da0b812585fd57db405051
  shortRevision: 656786b9cecb
  source:
    baseModel: /tmp/lorakeet/tiny-model
    pool: default
    secret: released
    tokenizer: adapter
    uri: s3://adapters/team-a/released
    version: b
