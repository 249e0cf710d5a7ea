"""Reads the sampling settings of a generation_config.json, which requests take as defaults.

They only fill in for a request, so one that cannot be used is a warning and stops no model.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta, ValidationError, convert

from lorakeet_core.config.user_files import read_json_object
from lorakeet_core.protocol.digests import GENERATION_CONFIG
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_core.types import Json

# The agent parses a tenant's file on its event loop. A real one has a few hundred bytes.
MAX_BYTES = 256 * 1024
# Only transformers applies these. Trainers also save them unset, with the value that is given here.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), None),
    **dict.fromkeys(("sequence_bias", "stop_strings", "exponential_decay_length_penalty"), None),
}
# Each has the range of the request's field.
_APPLIED = {
    "do_sample": bool,
    "temperature": Annotated[float, Meta(ge=0, le=2)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": Annotated[int, Meta(ge=-1, lt=2**31)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "repetition_penalty": Annotated[float, Meta(ge=0.01, le=100)],
    "presence_penalty": Annotated[float, Meta(ge=-2, le=2)],
    "frequency_penalty": Annotated[float, Meta(ge=-2, le=2)],
    "max_new_tokens": Annotated[int, Meta(ge=1, lt=2**31)],
}


@dataclass(frozen=True)
class GenerationConfig:
    settings: Json = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    """What the file asks for that is not applied, and why."""

    def over(self, base: "GenerationConfig") -> "GenerationConfig":
        """Fill in from the base model's key by key, as transformers' `generate` does."""
        return GenerationConfig(base.settings | self.settings, self.warnings)

    def sampling_defaults(self) -> SamplingDefaults:
        settings = self.settings.copy()
        # transformers is also greedy if the key is missing, but vLLM and the API then sample.
        if not settings.pop("do_sample", True):
            settings["temperature"] = 0.0
        settings["max_tokens"] = settings.pop("max_new_tokens", None)
        return SamplingDefaults(**settings)


def read_generation_config(folder: Path) -> GenerationConfig:
    if not (path := folder / GENERATION_CONFIG).is_file():
        return GenerationConfig()
    try:
        saved = read_json_object(path, MAX_BYTES)
    except ValueError as error:
        return GenerationConfig(warnings=(f"no sampling defaults are read, since {error}",))
    settings = {}
    causes = {}
    for key, value in saved.items():
        if key in _APPLIED and value is not None:
            try:
                settings[key] = convert(value, _APPLIED[key], strict=False)
            except (ValidationError, UnicodeError) as error:
                causes[key] = str(error)
        elif key in _NOT_APPLIED and value and value != _NOT_APPLIED[key]:
            causes[key] = "requests have no such default"
    warnings = (f"{key} in {GENERATION_CONFIG} is not applied ({causes[key]})" for key in causes)
    return GenerationConfig(settings, tuple(warnings))
