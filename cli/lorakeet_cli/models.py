"""Finds a base model's files: in a folder, or on the Hugging Face hub."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from lorakeet_cli.console import say
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.protocol.digests import GENERATION_CONFIG, TOOLS_TEMPLATE
from lorakeet_node_agent.model.config import (
    WEIGHTS_INDEX,
    read_model_config,
    read_model_shapes,
    weight_files,
)

_OPTIONAL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOLS_TEMPLATE,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
)


def find_model(model: str, engine: str = "torch", *, weights: bool = True) -> Path:
    """Return a folder with all that an agent needs, or only its small files. It may download."""
    # vLLM gets its weights itself, in whatever format they are.
    is_native = engine == "torch"
    check = read_model_config if is_native else read_model_shapes
    try:
        folder = Path(model).expanduser()
        if folder.is_dir():
            folder = folder.absolute()
        else:
            folder = _download(model, check, weights and is_native)
        check(folder)
        needed = ["tokenizer.json"] if weights else []
        if weights and is_native:
            needed += weight_files(folder)
        for name in needed:
            if not (folder / name).is_file():
                raise SetupError(f"it has no {name}")
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library.
        raise SetupError(f"cannot serve the model {quoted(model, 300)}: {_cause(error)}") from None
    return folder


def _download(repository: str, check: Callable[[Path], object], weights: bool) -> Path:
    # The config comes first, so that a model we cannot run is refused before its weights arrive.
    folder = Path(hf_hub_download(repository, "config.json")).parent
    check(folder)

    def fetch(name: str) -> None:
        # The folder is named after the commit. Asking for that commit keeps the files consistent.
        try:
            hf_hub_download(repository, name, revision=folder.name)
        except LocalEntryNotFoundError:
            if name not in _OPTIONAL_FILES:
                raise SetupError(f"the hub cannot be reached to download {name}") from None
        except EntryNotFoundError:
            pass  # If it is needed, `find_model` names it.

    for name in _OPTIONAL_FILES:
        fetch(name)
    for name in weight_files(folder) if weights else ():
        if not (folder / name).is_file():
            say(f"Downloading {name} of {repository}")
            fetch(name)
    return folder


def _cause(error: Exception) -> str:
    if isinstance(error, HFValidationError):
        return "there is no such folder, and it is not a Hugging Face model name"
    if isinstance(error, GatedRepoError):
        return "it is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, HfHubHTTPError | LocalEntryNotFoundError):
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not isinstance(refusal, HfHubHTTPError):
            return "there is no such folder, and the Hugging Face hub cannot be reached"
        return (
            "there is no such folder, and the Hugging Face hub answers "
            f"{refusal.response.status_code} (check the name; a private model needs HF_TOKEN)"
        )
    return str(error) or type(error).__name__
