apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  annotations:
    kubectl.kubernetes.io/last-applied-configuration: |
      {"apiVersion":"lorakeet.dev/v1alpha1","kind":"Adapter","metadata":{"annotations":{},"name":"released","namespace":"team-a"},"spec":{"canary":{"percent":10,"source":{"secretRef":{"name":"released"},"uri":"s3://adapters/team-a/released","version":"c"}},"pinned":true,"source":{"secretRef":{"name":"released"},"uri":"s3://adapters/team-a/released","version":"b"}}}
  creationTimestamp: "2027-01-02T15:20:58Z"
  generation: 3
  name: released
  namespace: team-a
  resourceVersion: "470"
  uid: f3432cae-d40e-45fc-99ff-ac1c185071dd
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
    revision: sha256:713c94fb5c14d87ea9d2b0116214b9c0a797f45d0e185fc87ad57bde0bc50585
    source:
      baseModel: /tmp/lorakeet/tiny-model
      pool: default
      secret: released
      tokenizer: adapter
      uri: s3://adapters/team-a/released
      version: c
  conditions:
  - lastTransitionTime: "2027-01-02T15:20:59Z"
    message: ""
    observedGeneration: 3
    reason: Ready
    status: "True"
    type: Ready
  - lastTransitionTime: "2027-01-02T15:20:58Z"
    message: revision 69185dc231fe answers
    observedGeneration: 3
    reason: Serving
    status: "True"
    type: Serving
  - lastTransitionTime: "2027-01-02T15:20:58Z"
    message: ""
    observedGeneration: 3
    reason: Pinned
    status: "True"
    type: Pinned
  history:
  - copies: 2
    digest: sha256:69185dc231fe1dad0c23296610d99dee515f3c5e277e660747d3f07575b2ee81
    secret: released
    time: "2027-01-02T15:20:59.539917Z"
    uri: s3://adapters/team-a/released
    version: b
  - copies: 2
    digest: sha256:5932997b55fc1956a024fe1900055ab2cc3ca619d508b13c231dce6d3a3027bd
    secret: released
    time: "2027-01-02T15:20:58.886777Z"
    uri: s3://adapters/team-a/released
    version: a
  observedGeneration: 3
  pinnedAgents:
  - lorakeet-agent-default-0
  pinnedReplicas: 1
  priority: 0
  replicas: 1
  revision: sha256:69185dc231fe1dad0c23296610d99dee515f3c5e277e660747d3f07575b2ee81
  shortRevision: 69185dc231fe
  source:
    baseModel: /tmp/lorakeet/tiny-model
    pool: default
    secret: released
    tokenizer: adapter
    uri: s3://adapters/team-a/released
    version: b
