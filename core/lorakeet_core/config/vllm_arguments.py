"""The arguments of vLLM's server that a pool may not add, each with the reason."""

from lorakeet_core.errors import quoted

# The values that --max-lora-rank takes.
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
NO_FLOAT32 = "dtype float32 is refused: on a GPU, vLLM's LoRA kernels take only 16 bits"

_BY_REASON = {
    "the router applies chat templates: set chatTemplate": "chat-template",
    "the router makes prompts and reads replies, so it would have no effect": (
        "chat-template-content-format trust-request-chat-template default-chat-template-kwargs "
        "response-role enable-auto-tool-choice exclude-tools-when-tool-choice-none "
        "tool-call-parser tool-parser-plugin tool-strict-level tool-server reasoning-parser "
        "reasoning-parser-plugin reasoning-config enable-prompt-embeds "
        "return-tokens-as-token-ids enable-force-include-usage reasoning-effort-map "
        "enable-prompt-token-ids"
    ),
    "the router reads the tokenizer and the config from the pool's model": (
        "model tokenizer tokenizer-revision revision hf-config-path skip-tokenizer-init tokens-only"
    ),
    "the router sends every sampling field, so it would have no effect": (
        "generation-config override-generation-config"
    ),
    "replies would not be what the API promises": "max-logprobs logprobs-mode watermark-config",
    "the agent owns the queue: use an Adapter's priority, and tenants' limits": (
        "scheduling-policy max-num-queued-reqs max-num-queued-tokens"
    ),
    "only the agent calls vLLM, over plain HTTP on loopback": (
        "host port uds api-key root-path https ssl-keyfile ssl-certfile ssl-ca-certs grpc headless "
        "allowed-origins allowed-methods allowed-headers allow-credentials api-server-count asc"
    ),
    "an agent drives one engine: add agents": "data-parallel-size dp",
    "adapters are Adapter resources": "lora-modules default-mm-loras",
    "vLLM would ignore parts of adapters": "lora-target-modules",
    "the agent depends on how it is set": (
        "enable-lora enable-prefix-caching enable-prompt-tokens-details kv-events-config "
        "structured-outputs-config disable-log-stats"
    ),
    "the arguments in a file cannot be checked: list them": "config",
    "set servedNames": "served-model-name",
    "set dtype": "dtype",
    "set slots": "max-loras max-cpu-loras",
    "set maxRank": "max-lora-rank",
    "set maxSeqs": "max-num-seqs",
    "set maxModelLen": "max-model-len",
    "set kv.device.size": "kv-cache-memory-bytes",
    "the agent keeps the tiers below the device: set kv.ram, kv.fast or kv.cold": (
        "kv-transfer-config kv-offloading-size kv-offloading-backend"
    ),
    "set vllm.tensorParallelSize": "tensor-parallel-size tp",
}
REFUSED_ARGUMENTS = {name: why for why, names in _BY_REASON.items() for name in names.split()}
# These are whole arguments of vLLM's, though a refused name begins with each.
WHOLE_NAMES = ("r", "sc", "watermark")


def check_argument(argument: str) -> str:
    """Return an argument, or raise ValueError if it is a refused one in any spelling.

    vLLM also takes `_` for `-`, `--no-NAME`, `--NAME.KEY` for part of JSON, and abbreviations.
    """
    if argument.startswith("-"):
        flag = argument.replace("=", " ").replace(".", " ").split(" ")[0]
        name = flag.replace("_", "-").lstrip("-").removeprefix("no-")
        meant = [whole for whole in REFUSED_ARGUMENTS if whole.startswith(name)]
        if name and meant and name not in WHOLE_NAMES:
            raise ValueError(f"{quoted(flag)} is refused: {REFUSED_ARGUMENTS[min(meant)]}")
    return argument
