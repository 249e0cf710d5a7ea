"""Finds where each tensor lies in a file that `torch.save` wrote, and reads none of them.

A few bytes of a pickle can take any amount of time or memory, so this runs in a worker process.
It does without torch, which would take seconds to import. Each refusal is a ValueError that
continues a sentence about the file.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from lorakeet_core.errors import quoted

MAX_INDEX_BYTES = 4 * 1024**2
MAX_TENSORS = 16_384
MAX_NAME_CHARACTERS = 512
_MAX_DIMENSIONS = 8
# Tied tensors share their bytes, and PEFT saves an embedding under up to three keys.
_MAX_VIEWS = 8
_REMEDY = "save it as safetensors"
# A zip entry's header gives the lengths of its name and extra field, after which its data begins.
_LOCAL_HEADER = struct.Struct("<26xHH")


class StorageType(NamedTuple):
    dtype: str
    itemsize: int


_STORAGES = {
    "DoubleStorage": StorageType("float64", 8),
    "FloatStorage": StorageType("float32", 4),
    "HalfStorage": StorageType("float16", 2),
    "BFloat16Storage": StorageType("bfloat16", 2),
    "LongStorage": StorageType("int64", 8),
    "IntStorage": StorageType("int32", 4),
    "ShortStorage": StorageType("int16", 2),
    "CharStorage": StorageType("int8", 1),
    "ByteStorage": StorageType("uint8", 1),
    "BoolStorage": StorageType("bool", 1),
}


class Storage(NamedTuple):
    kind: StorageType
    start: int
    """The storage's offset in the file, in bytes."""
    elements: int


class View(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Refusal(ValueError):
    """A fault that we have worded ourselves, unlike the errors of a damaged archive."""


def read_index(path: Path) -> dict[str, View]:
    try:
        with path.open("rb") as file:
            return _checked(_unpickle(file), path.stat().st_size)
    except MemoryError:
        raise
    except _Refusal as refusal:
        raise ValueError(str(refusal)) from None
    except Exception as error:  # Each layer of a damaged archive fails in its own way.
        raise ValueError(damaged(error)) from None


def damaged(error: Exception) -> str:
    return f"is truncated or damaged ({' '.join(str(error).split())[:200]}): copy it again"


def _unpickle(file: BinaryIO) -> Any:
    if (start := file.read(2)) != b"PK":
        _refuse_code(start + file.read(MAX_INDEX_BYTES))
        raise _Refusal(f"predates torch 1.6: {_REMEDY}")
    with zipfile.ZipFile(file) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise _Refusal(f"is compressed: {_REMEDY}")
        root = PurePosixPath(archive.infolist()[0].filename).parts[0]
        if archive.getinfo(f"{root}/data.pkl").file_size > MAX_INDEX_BYTES:
            raise _Refusal(f"has too large an index: {_REMEDY}")
        order = f"{root}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise _Refusal(f"is big-endian: {_REMEDY}")
        return _Unpickler(file, archive, root).load()


def _refuse_code(pickled: bytes) -> None:
    """Name any code in a pickle that is refused anyway, since its owner must hear of that."""
    texts = ["", ""]
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name in ("GLOBAL", "INST", "STACK_GLOBAL"):
            module, _, name = (argument or " ".join(texts)).partition(" ")
            _safe_global(module, name)
        elif isinstance(argument, str):
            texts = [texts[1], argument]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{root}/data.pkl")))
        self._file = file
        self._archive = archive
        self._root = root

    def find_class(self, module: str, name: str) -> Any:
        return _safe_global(module, name)

    def persistent_load(self, saved: Any) -> Storage:
        _, kind, key, _, elements = saved
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if kind not in _STORAGES.values() or elements * kind.itemsize != entry.file_size:
            raise _Refusal(f"claims more than it holds, or less: {_REMEDY}")
        self._file.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        return Storage(kind, entry.header_offset + _LOCAL_HEADER.size + sum(lengths), elements)


def _safe_global(module: str, name: str) -> Any:
    """Return a harmless substitute for a global that a pickle names, or refuse the file."""
    match module, name:
        case "collections", "OrderedDict":
            return OrderedDict
        case "torch", _ if name in _STORAGES:
            return _STORAGES[name]
        case "torch._utils", "_rebuild_tensor_v2":
            return _view
        case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return lambda view, *_: view
        # Trainers hang attributes on tensors, which torch then saves together with their class.
        case "torch._tensor", "_rebuild_from_type_v2":
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        case "torch", "Tensor":
            return None
    raise _Refusal(
        f"holds code, not only tensors: it calls {quoted(f'{module}.{name}')}. "
        f"Nothing was run; {_REMEDY}"
    )


def _view(
    storage: Storage, offset: int, shape: Any, strides: Any, _: bool, __: Any, flags: Any = None
) -> View:
    if flags and any(flags.values()):
        raise _Refusal(f"holds a lazily negated tensor: {_REMEDY}")
    return View(storage, offset, tuple(shape), tuple(strides))


def _checked(content: Any, file_size: int) -> dict[str, View]:
    """Return the unpickled views once checked, since only small, plain values may go back."""
    views = dict(content) if isinstance(content, dict) else None
    if views is None or not all(type(name) is str and _is_view(views[name]) for name in views):
        raise _Refusal("is not a mapping of names to tensors")
    check_names(list(views))
    sizes = [math.prod(view.shape) * view.storage.kind.itemsize for view in views.values()]
    is_stretched = any(math.prod(view.shape) > view.storage.elements for view in views.values())
    if is_stretched or sum(sizes) > _MAX_VIEWS * file_size:
        raise _Refusal(f"claims more than it holds: {_REMEDY}")
    return views


def check_names(names: list[str], most: int = MAX_TENSORS) -> None:
    if len(names) > most:
        raise _Refusal(f"has over {most:,} tensors: save only the adapter")
    if max(map(len, names), default=0) > MAX_NAME_CHARACTERS:
        raise _Refusal(f"has a tensor whose name is over {MAX_NAME_CHARACTERS} characters")


def _is_view(view: Any) -> bool:
    if type(view) is not View or type(view.storage) is not Storage:
        return False
    numbers = (view.storage.elements, view.offset, *view.shape, *view.strides)
    are_counts = all(type(number) is int and 0 <= number < 2**63 for number in numbers)
    return are_counts and len(view.shape) == len(view.strides) <= _MAX_DIMENSIONS
