# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: adapters.lorakeet.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: lorakeet.dev
  scope: Namespaced
  names:
    kind: Adapter
    listKind: AdapterList
    plural: adapters
    singular: adapter
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
    additionalPrinterColumns:
    - name: Pool
      type: string
      jsonPath: .spec.pool
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Pinned
      type: string
      jsonPath: .status.conditions[?(@.type=="Pinned")].status
      priority: 0
    - name: Priority
      type: integer
      jsonPath: .status.priority
      priority: 0
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
      priority: 0
    - name: Revision
      type: string
      jsonPath: .status.shortRevision
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Canary
      type: integer
      jsonPath: .status.canary.percent
      priority: 1
    - name: Device bytes
      type: integer
      jsonPath: .status.deviceBytes
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Pin message
      type: string
      jsonPath: .status.conditions[?(@.type=="Pinned")].message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A LoRA adapter that Lorakeet serves, as the model NAMESPACE/NAME.
        required:
        - spec
        properties:
          spec:
            properties:
              pool:
                default: default
                description: The pool whose base model this adapter was trained on.
                maxLength: 63
                pattern: ^[a-z0-9](?:[-a-z0-9]*[a-z0-9])?$
                type: string
              source:
                properties:
                  uri:
                    description: 'What PEFT saved: hf://ORG/REPO, s3://BUCKET/PREFIX, https://HOST/A.tar.gz
                      or file:///PATH.'
                    maxLength: 4096
                    minLength: 1
                    pattern: ^[^\x00-\x1f]*$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.startsWith('hf://') || self.startsWith('s3://') || self.startsWith('https://')
                        || self.startsWith('file:///')
                      message: must start with one of hf://, s3://, https://, file:///
                  version:
                    description: Free text. Set a new one to read the uri again.
                    maxLength: 256
                    type: string
                  digest:
                    maxLength: 71
                    pattern: ^sha256:[0-9a-f]{64}$
                    type: string
                    description: 'Serve exactly this revision: one in status.history, or else the one
                      that the uri has.'
                  secretRef:
                    properties:
                      name:
                        description: A Secret in the same namespace, with the label lorakeet.dev/secret=source.
                        maxLength: 253
                        pattern: ^[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: &id001
                    - name
                    type: object
                    description: Credentials for the uri. Changing them makes no new revision.
                required: &id002
                - uri
                type: object
                description: The files to serve. Changing it makes a new revision, and nothing else does.
              pinned:
                default: false
                description: Keep the adapter in a device slot.
                type: boolean
              priority:
                default: 0
                description: Higher wins a pin, and is evicted later. From -1000 to 1000.
                maximum: 1000
                minimum: -1000
                type: integer
                x-kubernetes-validations:
                - rule: self >= -1000 && self <= 1000
                  message: must be from -1000 to 1000
              replicas:
                default: 1
                description: Agents that have it checked on disk and, if it is pinned, in a device slot.
                  From 1 to 10000.
                maximum: 10000
                minimum: 1
                type: integer
                x-kubernetes-validations:
                - rule: self >= 1 && self <= 10000
                  message: must be from 1 to 10000
              canary:
                properties:
                  source:
                    properties:
                      uri:
                        description: 'What PEFT saved: hf://ORG/REPO, s3://BUCKET/PREFIX, https://HOST/A.tar.gz
                          or file:///PATH.'
                        maxLength: 4096
                        minLength: 1
                        pattern: ^[^\x00-\x1f]*$
                        type: string
                        x-kubernetes-validations:
                        - rule: self.startsWith('hf://') || self.startsWith('s3://') || self.startsWith('https://')
                            || self.startsWith('file:///')
                          message: must start with one of hf://, s3://, https://, file:///
                      version:
                        description: Free text. Set a new one to read the uri again.
                        maxLength: 256
                        type: string
                      digest:
                        maxLength: 71
                        pattern: ^sha256:[0-9a-f]{64}$
                        type: string
                        description: 'Serve exactly this revision: one in status.history, or else the
                          one that the uri has.'
                      secretRef:
                        properties:
                          name:
                            description: A Secret in the same namespace, with the label lorakeet.dev/secret=source.
                            maxLength: 253
                            pattern: ^[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required: *id001
                        type: object
                        description: Credentials for the uri. Changing them makes no new revision.
                    required: *id002
                    type: object
                    description: The files to try. To promote them, copy this to spec.source and remove
                      the canary.
                  percent:
                    default: 0
                    description: 'Its share of conversations. The header x-lorakeet-side: canary always
                      reaches it. From 0 to 100.'
                    maximum: 100
                    minimum: 0
                    type: integer
                    x-kubernetes-validations:
                    - rule: self >= 0 && self <= 100
                      message: must be from 0 to 100
                required:
                - source
                type: object
                description: A second revision, which takes a share of the traffic.
              tokenizer:
                default: adapter
                description: '`base` ignores the tokenizer and chat template in the adapter''s folder.'
                enum:
                - adapter
                - base
                type: string
              aliases:
                description: More model names for it, for callers of this namespace.
                items:
                  maxLength: 256
                  minLength: 1
                  pattern: ^[^\x00-\x1f]*$
                  type: string
                maxItems: 32
                type: array
              sharedWith:
                description: Other namespaces that may call it, as NAMESPACE/NAME, or "*" for all.
                items:
                  maxLength: 63
                  pattern: ^(\*|[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)$
                  type: string
                maxItems: 256
                type: array
              suspend:
                description: Answer its requests with a 403, and give up its pins. It keeps its revision
                  and history.
                type: boolean
            required:
            - source
            type: object
            description: What to serve, and how much it matters.
          status:
            description: What the agents report. Only the operator writes it.
            properties:
              observedGeneration:
                description: The generation of the spec that this status speaks of.
                type: integer
              revision:
                type: string
                description: The digest of the files that are served.
              shortRevision:
                type: string
                description: The start of that digest, for tables.
              source:
                properties:
                  pool:
                    description: The pool that it was checked against.
                    type: string
                  uri:
                    description: The source.uri that it was read from. A hash stands for any query.
                    type: string
                  version:
                    description: The source.version at the time.
                    type: string
                  ownTokenizer:
                    type: string
                    description: How its tokenizer differs from the base model's, if it does.
                  tokenizerRefusal:
                    properties:
                      reason:
                        description: Why, in one stable word.
                        type: string
                      message:
                        description: Why, in full.
                        type: string
                    required: &id003
                    - reason
                    - message
                    type: object
                    description: Why its own tokenizer cannot be used, if it cannot.
                  tokenizer:
                    description: Whose tokenizer it is served with.
                    enum: &id004
                    - adapter
                    - base
                    type: string
                  baseModel:
                    type: string
                    description: The base model that its config names.
                  secret:
                    type: string
                    description: The Secret for reading that uri.
                  namedBy:
                    properties:
                      uri:
                        description: The spec's source.uri.
                        type: string
                      version:
                        description: The spec's source.version.
                        type: string
                    required: &id005
                    - uri
                    type: object
                    description: The source whose digest names it, if one does.
                  hasNoEffect:
                    type: boolean
                    description: Whether its weights leave the base model's output as it is.
                required: &id006
                - pool
                - uri
                type: object
                description: Where the served revision came from.
              deviceBytes:
                type: integer
                description: What the served revision takes of an agent's device, if its engine counts
                  that.
                format: int64
              extrasBytes:
                type: integer
                description: The part of that which is trained embeddings and other extras.
                format: int64
              activated:
                type: boolean
                description: Whether it is an activated adapter.
              candidate:
                properties:
                  revision:
                    description: The digest of its files.
                    type: string
                  source:
                    properties:
                      pool:
                        description: The pool that it was checked against.
                        type: string
                      uri:
                        description: The source.uri that it was read from. A hash stands for any query.
                        type: string
                      version:
                        description: The source.version at the time.
                        type: string
                      ownTokenizer:
                        type: string
                        description: How its tokenizer differs from the base model's, if it does.
                      tokenizerRefusal:
                        properties:
                          reason:
                            description: Why, in one stable word.
                            type: string
                          message:
                            description: Why, in full.
                            type: string
                        required: *id003
                        type: object
                        description: Why its own tokenizer cannot be used, if it cannot.
                      tokenizer:
                        description: Whose tokenizer it is served with.
                        enum: *id004
                        type: string
                      baseModel:
                        type: string
                        description: The base model that its config names.
                      secret:
                        type: string
                        description: The Secret for reading that uri.
                      namedBy:
                        properties:
                          uri:
                            description: The spec's source.uri.
                            type: string
                          version:
                            description: The spec's source.version.
                            type: string
                        required: *id005
                        type: object
                        description: The source whose digest names it, if one does.
                      hasNoEffect:
                        type: boolean
                        description: Whether its weights leave the base model's output as it is.
                    required: *id006
                    type: object
                    description: Where it came from.
                required: &id008
                - revision
                - source
                type: object
                description: A new revision that is being placed, to take over from any served one.
              firstRead:
                properties:
                  wantedBy:
                    properties:
                      uri:
                        description: The spec's source.uri.
                        type: string
                      version:
                        description: The spec's source.version.
                        type: string
                      pool:
                        description: The spec's pool.
                        type: string
                      digest:
                        type: string
                        description: The spec's source.digest.
                    required: &id007
                    - uri
                    - pool
                    type: object
                    description: The spec that asked for it.
                  digest:
                    type: string
                    description: The digest of the files. Only these may take traffic under this uri and
                      version.
                  refusal:
                    properties:
                      reason:
                        description: Why, in one stable word.
                        type: string
                      message:
                        description: Why, in full.
                        type: string
                    required: *id003
                    type: object
                    description: Why the files are refused, if they are.
                required: &id009
                - wantedBy
                type: object
                description: What the spec's source held when it was first read, for as long as that cannot
                  serve.
              recall:
                properties:
                  digest:
                    description: The digest of its files. Set source.digest to one in the history to roll
                      back.
                    type: string
                  uri:
                    description: The source.uri that it was read from.
                    type: string
                  version:
                    description: The source.version at the time.
                    type: string
                  secret:
                    type: string
                    description: The Secret for reading that uri.
                  wantedBy:
                    properties:
                      uri:
                        description: The spec's source.uri.
                        type: string
                      version:
                        description: The spec's source.version.
                        type: string
                      pool:
                        description: The spec's pool.
                        type: string
                      digest:
                        type: string
                        description: The spec's source.digest.
                    required: *id007
                    type: object
                    description: The spec that asked for it.
                required:
                - digest
                - uri
                - wantedBy
                type: object
                description: A revision that is to take over once it is checked again, such as a promoted
                  canary.
              canary:
                properties:
                  revision:
                    description: The digest of its files.
                    type: string
                  source:
                    properties:
                      pool:
                        description: The pool that it was checked against.
                        type: string
                      uri:
                        description: The source.uri that it was read from. A hash stands for any query.
                        type: string
                      version:
                        description: The source.version at the time.
                        type: string
                      ownTokenizer:
                        type: string
                        description: How its tokenizer differs from the base model's, if it does.
                      tokenizerRefusal:
                        properties:
                          reason:
                            description: Why, in one stable word.
                            type: string
                          message:
                            description: Why, in full.
                            type: string
                        required: *id003
                        type: object
                        description: Why its own tokenizer cannot be used, if it cannot.
                      tokenizer:
                        description: Whose tokenizer it is served with.
                        enum: *id004
                        type: string
                      baseModel:
                        type: string
                        description: The base model that its config names.
                      secret:
                        type: string
                        description: The Secret for reading that uri.
                      namedBy:
                        properties:
                          uri:
                            description: The spec's source.uri.
                            type: string
                          version:
                            description: The spec's source.version.
                            type: string
                        required: *id005
                        type: object
                        description: The source whose digest names it, if one does.
                      hasNoEffect:
                        type: boolean
                        description: Whether its weights leave the base model's output as it is.
                    required: *id006
                    type: object
                    description: Where it came from.
                  percent:
                    description: Its share of conversations.
                    type: integer
                  candidate:
                    properties:
                      revision:
                        description: The digest of its files.
                        type: string
                      source:
                        properties:
                          pool:
                            description: The pool that it was checked against.
                            type: string
                          uri:
                            description: The source.uri that it was read from. A hash stands for any query.
                            type: string
                          version:
                            description: The source.version at the time.
                            type: string
                          ownTokenizer:
                            type: string
                            description: How its tokenizer differs from the base model's, if it does.
                          tokenizerRefusal:
                            properties:
                              reason:
                                description: Why, in one stable word.
                                type: string
                              message:
                                description: Why, in full.
                                type: string
                            required: *id003
                            type: object
                            description: Why its own tokenizer cannot be used, if it cannot.
                          tokenizer:
                            description: Whose tokenizer it is served with.
                            enum: *id004
                            type: string
                          baseModel:
                            type: string
                            description: The base model that its config names.
                          secret:
                            type: string
                            description: The Secret for reading that uri.
                          namedBy:
                            properties:
                              uri:
                                description: The spec's source.uri.
                                type: string
                              version:
                                description: The spec's source.version.
                                type: string
                            required: *id005
                            type: object
                            description: The source whose digest names it, if one does.
                          hasNoEffect:
                            type: boolean
                            description: Whether its weights leave the base model's output as it is.
                        required: *id006
                        type: object
                        description: Where it came from.
                    required: *id008
                    type: object
                    description: A new canary that is being placed, to take over from this one.
                required:
                - revision
                - source
                type: object
                description: The revision that takes a share of the traffic.
              canaryCandidate:
                properties:
                  revision:
                    description: The digest of its files.
                    type: string
                  source:
                    properties:
                      pool:
                        description: The pool that it was checked against.
                        type: string
                      uri:
                        description: The source.uri that it was read from. A hash stands for any query.
                        type: string
                      version:
                        description: The source.version at the time.
                        type: string
                      ownTokenizer:
                        type: string
                        description: How its tokenizer differs from the base model's, if it does.
                      tokenizerRefusal:
                        properties:
                          reason:
                            description: Why, in one stable word.
                            type: string
                          message:
                            description: Why, in full.
                            type: string
                        required: *id003
                        type: object
                        description: Why its own tokenizer cannot be used, if it cannot.
                      tokenizer:
                        description: Whose tokenizer it is served with.
                        enum: *id004
                        type: string
                      baseModel:
                        type: string
                        description: The base model that its config names.
                      secret:
                        type: string
                        description: The Secret for reading that uri.
                      namedBy:
                        properties:
                          uri:
                            description: The spec's source.uri.
                            type: string
                          version:
                            description: The spec's source.version.
                            type: string
                        required: *id005
                        type: object
                        description: The source whose digest names it, if one does.
                      hasNoEffect:
                        type: boolean
                        description: Whether its weights leave the base model's output as it is.
                    required: *id006
                    type: object
                    description: Where it came from.
                required: *id008
                type: object
                description: A canary that is being placed, while there is no other.
              canaryFirstRead:
                properties:
                  wantedBy:
                    properties:
                      uri:
                        description: The spec's source.uri.
                        type: string
                      version:
                        description: The spec's source.version.
                        type: string
                      pool:
                        description: The spec's pool.
                        type: string
                      digest:
                        type: string
                        description: The spec's source.digest.
                    required: *id007
                    type: object
                    description: The spec that asked for it.
                  digest:
                    type: string
                    description: The digest of the files. Only these may take traffic under this uri and
                      version.
                  refusal:
                    properties:
                      reason:
                        description: Why, in one stable word.
                        type: string
                      message:
                        description: Why, in full.
                        type: string
                    required: *id003
                    type: object
                    description: Why the files are refused, if they are.
                required: *id009
                type: object
                description: As firstRead, for the canary's source.
              history:
                description: The revisions that it has served, the present one first.
                items:
                  properties:
                    digest:
                      description: The digest of its files. Set source.digest to one in the history to
                        roll back.
                      type: string
                    uri:
                      description: The source.uri that it was read from.
                      type: string
                    version:
                      description: The source.version at the time.
                      type: string
                    secret:
                      type: string
                      description: The Secret for reading that uri.
                    time:
                      description: When it first began to serve.
                      format: date-time
                      type: string
                    copies:
                      description: How many of the adapter's agents have its files. The archive is not
                        counted.
                      type: integer
                  required:
                  - digest
                  - uri
                  - time
                  type: object
                type: array
              priority:
                description: 'The priority in force: the spec''s, or the namespace''s cap.'
                type: integer
              agents:
                description: The agents that keep a checked copy. There are two or more if the pool has
                  two.
                items:
                  type: string
                type: array
              replicas:
                description: How many of the spec's replicas have a checked copy.
                type: integer
              pinnedAgents:
                description: The agents that have it pinned in a device slot.
                items:
                  type: string
                type: array
              pinnedReplicas:
                description: How many of the spec's replicas are pinned.
                type: integer
              outrankedBy:
                type: string
                description: The Adapter, as namespace/name, that it lost a pin to.
              conditions:
                description: Ready, Serving and Pinned.
                items:
                  properties:
                    type:
                      description: 'Ready: the current spec answers. Serving: some revision does. Pinned:
                        every replica is.'
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one stable word.
                      type: string
                    message:
                      description: Why, in full.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that it speaks of.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            type: object
