"""Gives adapters names that Kubernetes takes, and keeps their old names as aliases.

A name follows from the old name alone, so it stays the same when other adapters come and go.
"""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from lorakeet_core.errors import quoted
from lorakeet_core.names import check_object_name
from lorakeet_core.protocol.adapter import Alias

# With the hash, a name is then short enough to be a label's value too.
_STEM_CHARACTERS = 54
_HASH_CHARACTERS = 8
_ALIAS: TypeAdapter[str] = TypeAdapter(Alias)


@dataclass
class Naming:
    name: str
    aliases: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """A message for each old name under which the adapter will not answer."""


def name_adapters(
    old_names: Sequence[Sequence[str]], namespace: str, base_models: Container[str]
) -> list[Naming]:
    """Name adapters, each after the first of its old names. Of two claims, the earlier wins."""
    # macOS may store an accent apart from its letter, where a client sends one character.
    spellings = [
        list(dict.fromkeys([*own, *(unicodedata.normalize("NFC", old) for old in own)]))
        for own in old_names
    ]
    owners: dict[str, int] = {}
    firsts = ((own[0], index) for index, own in enumerate(spellings))
    others = ((old, index) for index, own in enumerate(spellings) for old in own[1:])
    for old, index in itertools.chain(firsts, others):
        owners.setdefault(old, index)
    names: dict[str, int] = {}
    for index, (old, *_) in enumerate(spellings):
        free = (n for n in _names_for(old) if owners.get(n, index) == index and n not in names)
        names[next(free)] = index
    # A full name means its adapter, whatever the aliases say.
    owners |= {f"{namespace}/{name}": index for name, index in names.items()}
    namings = [Naming(name) for name in names]
    for index, naming in enumerate(namings):
        for old in spellings[index]:
            if old in base_models:
                cause = "that is the base model's name"
            elif owners[old] != index:
                cause = f"that means {namings[owners[old]].name}"
            elif not _is_alias(old):
                cause = "an alias is up to 256 characters of UTF-8, with no control character"
            else:
                naming.aliases += [] if old == naming.name else [old]
                continue
            full_name = f"{namespace}/{naming.name}"
            naming.lost.append(f"it answers as {full_name}, but not as {quoted(old)}: {cause}")
    return namings


def _names_for(old: str) -> Iterator[str]:
    """Yield the valid names for an old one, best first. Only a deliberate clash needs many."""
    with suppress(ValueError):
        yield check_object_name(old)
    letters = unicodedata.normalize("NFKD", old.casefold()).encode("ascii", "ignore").decode()
    words = re.findall(r"[a-z0-9]+", letters.lower())
    stem = "-".join(words)[:_STEM_CHARACTERS].rstrip("-") or "adapter"
    mark = hashlib.sha256(old.encode(errors="surrogatepass")).hexdigest()[:_HASH_CHARACTERS]
    yield f"{stem}-{mark}"
    yield from (f"{stem}-{mark}-{number}" for number in itertools.count(2))


def _is_alias(text: str) -> bool:
    try:
        _ALIAS.validate_python(text)
    except ValidationError:
        return False
    return True
