"""Reads an adapter's embedding and head: saved matrices, trainable tokens, and added tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.common import MAX_VOCAB_SIZE
from lorakeet_node_agent.model.config import EMBEDDING, HEAD, ModelShapes
from lorakeet_node_agent.model.misfit import Misfit
from lorakeet_node_agent.model.peft.selection import TABLES, Selection
from lorakeet_node_agent.model.peft.tensors import Tensors

_OWN_COPY = ("weight", "modules_to_save.weight")
_WRAPPED = ("base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight")
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class EmbeddingTable:
    """What an adapter saved of the embedding or the head."""

    matrix: Tensor | None = None
    """A whole matrix that replaces the base model's, which it may well equal."""
    token_ids: tuple[int, ...] = ()
    token_rows: Tensor | None = None
    """The rows that replace those of `token_ids`."""


def read_vocab_size(tensors: Tensors, selection: Selection, model: ModelShapes) -> int:
    """Infer the vocabulary's size from the shapes, since no option records a resize."""
    axes = {f"{path}.{name}": 0 for path in TABLES for name in (*_OWN_COPY, *_WRAPPED)}
    axes |= {f"{EMBEDDING}.lora_embedding_A": 1, f"{HEAD}.lora_B.weight": 0}
    shapes = ((tensors.shape(key), axis) for key, axis in axes.items() if key in tensors)
    trained = (token + 1 for ids in selection.trainable_tokens.values() for token in ids)
    size = next((shape[axis] for shape, axis in shapes if len(shape) == 2), None)
    size = max([model.vocab_size, *trained]) if size is None else size
    # Trimming a padded vocabulary to the tokenizer's size is common, and takes off little.
    if not model.vocab_size // 2 <= size <= MAX_VOCAB_SIZE:
        raise Misfit(
            "WrongShape", f"it has {size} embedding rows, and the base model {model.vocab_size}"
        )
    return size


def read_tables(
    tensors: Tensors, selection: Selection, model: ModelShapes, vocab_size: int
) -> dict[str, EmbeddingTable]:
    matrices = _matrices(tensors, selection, model, vocab_size)
    tokens = _trainable_tokens(tensors, selection, model)
    tables = {
        path: EmbeddingTable(matrices[path], *tokens.get(path, ((), None))) for path in TABLES
    }
    for path, table in tables.items():
        lacking = {token for token in table.token_ids if token >= vocab_size}
        if table.matrix is None:
            lacking |= set(range(model.vocab_size, vocab_size)).difference(table.token_ids)
        if lacking:
            raise AdapterRefused(
                "NoEmbeddingRow",
                f"token {min(lacking)} has no row in {path}: resize the embeddings before "
                "training, and save with save_embedding_layers=True",
            )
    return tables


def _matrices(
    tensors: Tensors, selection: Selection, model: ModelShapes, vocab_size: int
) -> dict[str, Tensor | None]:
    shape = vocab_size, model.hidden_size

    def base_keys(path: str) -> list[str]:
        is_wrapped = path in selection.saved or path in selection.adapted
        return [f"{path}.{name}" for name in (_WRAPPED if is_wrapped else ("weight", *_WRAPPED))]

    matrices: dict[str, Tensor | None] = {}
    for paths in _sharing(TABLES, model.tied_embeddings):
        keys = [key for path in paths for key in base_keys(path)]
        matrices |= dict.fromkeys(paths, tensors.take_any(keys, *shape))
    saved = [path for path in TABLES if path in selection.saved]
    for paths in _sharing(saved, bool(saved) and selection.tied):
        keys = [f"{path}.{name}" for path in paths for name in _OWN_COPY]
        matrices |= dict.fromkeys(paths, tensors.take_one_of(keys, *shape))
    return matrices


def _trainable_tokens(
    tensors: Tensors, selection: Selection, model: ModelShapes
) -> dict[str, tuple[tuple[int, ...], Tensor]]:
    listed = selection.trainable_tokens
    # On a tied model the head follows the embedding, unless it lists other tokens.
    follows = EMBEDDING in listed and listed.get(HEAD, listed[EMBEDDING]) == listed[EMBEDDING]
    tokens: dict[str, tuple[tuple[int, ...], Tensor]] = {}
    for paths in _sharing(listed, follows and model.tied_embeddings):
        ids = listed[paths[0]]
        keys = [f"{path}.{_TOKEN_ROWS}" for path in paths]
        if len(set(ids)) < len(ids):
            raise AdapterRefused("InvalidConfig", "trainable_token_indices lists a token twice")
        rows = tensors.take_one_of(keys, len(ids), model.hidden_size)
        tokens |= dict.fromkeys(paths, (ids, rows))
    return tokens


def _sharing(paths: Iterable[str], is_tied: bool) -> list[tuple[str, ...]]:
    """Return the tables' paths in groups, each of which shares one weight."""
    return [TABLES] if is_tied else [(path,) for path in paths]
