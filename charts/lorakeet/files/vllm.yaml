# Written by `make generate`. Do not edit.
adapterRamSize: 1073741824
arguments:
- --host=127.0.0.1
- --port=${port}
- --dtype=${dtype}
- --tensor-parallel-size=${tensor_parallel_size}
- --max-model-len=${max_model_len}
- --max-num-seqs=${max_num_seqs}
- --enable-lora
- --max-loras=${slots}
- --max-cpu-loras=${slots}
- --max-lora-rank=${rank}
- --enable-prefix-caching
- --enable-prompt-tokens-details
- --generation-config=vllm
- --disable-uvicorn-access-log
- --structured-outputs-config={"backend":"guidance"}
- --kv-events-config={"enable_kv_cache_events":true,"endpoint":"ipc://${sockets}/events","replay_endpoint":"ipc://${sockets}/replay"}
- --kv-cache-memory-bytes=${device_bytes}
- --kv-transfer-config={"kv_connector":"LorakeetConnector","kv_connector_module_path":"lorakeet_connector.connector","kv_role":"kv_both","kv_load_failure_policy":"recompute","kv_connector_extra_config":{"sockets":"${kv_sockets}"}}
cpuDeviceBytes: 2147483648
defaultArguments:
- --language-model-only
- --tokenizer-mode=hf
- --config-format=hf
- --load-format=hf
- --enable-mixed-moe-lora-format
defaults:
  dtype: auto
  kernels: auto
  kv:
    cold:
      minTokens: 512
      size: 21474836480
      ttl: 604800.0
    device: {}
    fast:
      minTokens: 512
      size: 21474836480
      ttl: 604800.0
    ram:
      enabled: true
      freeFloor: 1073741824
      minTokens: 256
      size: 4294967296
      slots: 4096
    restore: auto
  maxRank: 64
  vllm:
    extraArgs: []
    tensorParallelSize: 1
diskSize: 21474836480
environment:
  GLOO_SOCKET_IFNAME: lo
  NCCL_SOCKET_IFNAME: lo
  VLLM_ALLOW_RUNTIME_LORA_UPDATING: '1'
  VLLM_API_KEY: ''
  VLLM_HOST_IP: 127.0.0.1
  VLLM_NO_USAGE_STATS: '1'
leastAutoSeqs: 32
leastAutoSlots: 8
loraRanks:
- 1
- 8
- 16
- 32
- 64
- 128
- 256
- 320
- 512
noFloat32: 'dtype float32 is refused: on a GPU, vLLM''s LoRA kernels take only 16 bits'
queueBytes: 1073741824
refusedArguments:
  allow-credentials: only the agent calls vLLM, over plain HTTP on loopback
  allowed-headers: only the agent calls vLLM, over plain HTTP on loopback
  allowed-methods: only the agent calls vLLM, over plain HTTP on loopback
  allowed-origins: only the agent calls vLLM, over plain HTTP on loopback
  api-key: only the agent calls vLLM, over plain HTTP on loopback
  api-server-count: only the agent calls vLLM, over plain HTTP on loopback
  asc: only the agent calls vLLM, over plain HTTP on loopback
  chat-template: 'the router applies chat templates: set chatTemplate'
  chat-template-content-format: the router makes prompts and reads replies, so it would have no effect
  config: 'the arguments in a file cannot be checked: list them'
  data-parallel-size: 'an agent drives one engine: add agents'
  default-chat-template-kwargs: the router makes prompts and reads replies, so it would have no effect
  default-mm-loras: adapters are Adapter resources
  disable-log-stats: the agent depends on how it is set
  dp: 'an agent drives one engine: add agents'
  dtype: set dtype
  enable-auto-tool-choice: the router makes prompts and reads replies, so it would have no effect
  enable-force-include-usage: the router makes prompts and reads replies, so it would have no effect
  enable-lora: the agent depends on how it is set
  enable-prefix-caching: the agent depends on how it is set
  enable-prompt-embeds: the router makes prompts and reads replies, so it would have no effect
  enable-prompt-token-ids: the router makes prompts and reads replies, so it would have no effect
  enable-prompt-tokens-details: the agent depends on how it is set
  exclude-tools-when-tool-choice-none: the router makes prompts and reads replies, so it would have no effect
  generation-config: the router sends every sampling field, so it would have no effect
  grpc: only the agent calls vLLM, over plain HTTP on loopback
  headless: only the agent calls vLLM, over plain HTTP on loopback
  hf-config-path: the router reads the tokenizer and the config from the pool's model
  host: only the agent calls vLLM, over plain HTTP on loopback
  https: only the agent calls vLLM, over plain HTTP on loopback
  kv-cache-memory-bytes: set kv.device.size
  kv-events-config: the agent depends on how it is set
  kv-offloading-backend: 'the agent keeps the tiers below the device: set kv.ram, kv.fast or kv.cold'
  kv-offloading-size: 'the agent keeps the tiers below the device: set kv.ram, kv.fast or kv.cold'
  kv-transfer-config: 'the agent keeps the tiers below the device: set kv.ram, kv.fast or kv.cold'
  logprobs-mode: replies would not be what the API promises
  lora-modules: adapters are Adapter resources
  lora-target-modules: vLLM would ignore parts of adapters
  max-cpu-loras: set slots
  max-logprobs: replies would not be what the API promises
  max-lora-rank: set maxRank
  max-loras: set slots
  max-model-len: set maxModelLen
  max-num-queued-reqs: 'the agent owns the queue: use an Adapter''s priority, and tenants'' limits'
  max-num-queued-tokens: 'the agent owns the queue: use an Adapter''s priority, and tenants'' limits'
  max-num-seqs: set maxSeqs
  model: the router reads the tokenizer and the config from the pool's model
  override-generation-config: the router sends every sampling field, so it would have no effect
  port: only the agent calls vLLM, over plain HTTP on loopback
  reasoning-config: the router makes prompts and reads replies, so it would have no effect
  reasoning-effort-map: the router makes prompts and reads replies, so it would have no effect
  reasoning-parser: the router makes prompts and reads replies, so it would have no effect
  reasoning-parser-plugin: the router makes prompts and reads replies, so it would have no effect
  response-role: the router makes prompts and reads replies, so it would have no effect
  return-tokens-as-token-ids: the router makes prompts and reads replies, so it would have no effect
  revision: the router reads the tokenizer and the config from the pool's model
  root-path: only the agent calls vLLM, over plain HTTP on loopback
  scheduling-policy: 'the agent owns the queue: use an Adapter''s priority, and tenants'' limits'
  served-model-name: set servedNames
  skip-tokenizer-init: the router reads the tokenizer and the config from the pool's model
  ssl-ca-certs: only the agent calls vLLM, over plain HTTP on loopback
  ssl-certfile: only the agent calls vLLM, over plain HTTP on loopback
  ssl-keyfile: only the agent calls vLLM, over plain HTTP on loopback
  structured-outputs-config: the agent depends on how it is set
  tensor-parallel-size: set vllm.tensorParallelSize
  tokenizer: the router reads the tokenizer and the config from the pool's model
  tokenizer-revision: the router reads the tokenizer and the config from the pool's model
  tokens-only: the router reads the tokenizer and the config from the pool's model
  tool-call-parser: the router makes prompts and reads replies, so it would have no effect
  tool-parser-plugin: the router makes prompts and reads replies, so it would have no effect
  tool-server: the router makes prompts and reads replies, so it would have no effect
  tool-strict-level: the router makes prompts and reads replies, so it would have no effect
  tp: set vllm.tensorParallelSize
  trust-request-chat-template: the router makes prompts and reads replies, so it would have no effect
  uds: only the agent calls vLLM, over plain HTTP on loopback
  watermark-config: replies would not be what the API promises
sizing:
  hostMemory: LORAKEET_HOST_MEMORY
  moreAutoSeqs: 224
  moreSeqs: LORAKEET_MORE_SEQS
  rankBytes: 8589934592
  slotMemory: LORAKEET_SLOT_MEMORY
wholeNames:
- r
- sc
- watermark
