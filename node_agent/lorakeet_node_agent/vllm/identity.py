"""Tells one base model from another, though it is vLLM that reads the weights."""

from pathlib import Path

from lorakeet_core.base_models import judge_base
from lorakeet_core.digests import digest_fields, hash_file
from lorakeet_core.settings import PoolSettings

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")


def model_identity(folder: Path, pool: PoolSettings) -> str:
    """Extra arguments count, since one may quantise the weights or the cache."""
    fields = [("lorakeet-vllm-model", b"1"), ("dtype", pool.dtype.encode())]
    fields += [("argument", argument.encode()) for argument in pool.vllm.extra_args]
    if folder.parent.name == "snapshots":
        # The hub's cache, in which the weights may or may not be yet.
        return digest_fields([*fields, ("commit", folder.name.encode())])
    files = [folder / "config.json", *sorted(p for p in folder.iterdir() if p.suffix in _WEIGHTS)]
    return digest_fields(fields + [(path.name, hash_file(path)) for path in files])


def is_same_model(served: str, folder: Path, pool: PoolSettings) -> bool:
    """`served` is what vLLM was started with, perhaps in another container."""
    verdict = judge_base(served, pool.model_copy(update={"accepted_base_models": None}))
    if not verdict.warning:
        return True
    try:
        names = "config.json", "tokenizer.json"
        return all(hash_file(Path(served, name)) == hash_file(folder / name) for name in names)
    except OSError:
        # The last resort, since many folders are called `model` or `checkpoint-500`.
        return Path(served).name.lower() == Path(pool.model).name.lower()
