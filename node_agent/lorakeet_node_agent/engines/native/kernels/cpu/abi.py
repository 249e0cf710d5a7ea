"""The ctypes side of the C++ library. Each structure mirrors one in source/, field for field."""

import weakref
from collections.abc import Iterable, Mapping
from ctypes import CDLL, Structure, c_double, c_long, c_void_p

from torch import Tensor

from lorakeet_node_agent.model.config import ATTENTION_NORM, KEY_NORM, MLP_NORM, QUERY_NORM
from lorakeet_node_agent.model.layout import layer_path

NORMS = (ATTENTION_NORM, MLP_NORM, QUERY_NORM, KEY_NORM)
Addresses = tuple[int | None, ...]


class LayerStruct(Structure):
    _fields_ = (
        ("weights", c_void_p * 4),
        ("biases", c_void_p * 4),
        ("norms", c_void_p * 4),
        ("window", c_long),
    )


class LayerExtrasStruct(Structure):
    _fields_ = (("gains", c_void_p * 4), ("offsets", c_void_p * 4), ("norms", c_void_p * 4))


class AdapterStruct(Structure):
    _fields_ = (
        ("shrink", c_void_p * 7),
        ("expand", c_void_p * 7),
        ("ranks", c_long * 7),
        ("extras", c_void_p),
    )


class ModelStruct(Structure):
    _fields_ = (
        ("layer_count", c_long),
        ("hidden", c_long),
        ("intermediate", c_long),
        ("heads", c_long),
        ("kv_heads", c_long),
        ("epsilon", c_double),
        ("layers", c_void_p),
        ("blocks", c_void_p),
    )


class ChunkStruct(Structure):
    _fields_ = (
        ("start", c_long),
        ("end", c_long),
        ("kept_rows", c_long),
        ("blocks", c_void_p),
        ("adapter", c_void_p),
    )


class DrawStruct(Structure):
    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("top_k", c_long),
        ("seed", c_long),
    )


_SIGNATURES = {
    "panel_outputs": (c_long, []),
    "new_pool": (c_void_p, [c_long]),
    "delete_pool": (None, [c_void_p]),
    "new_forward": (c_void_p, [c_void_p, c_void_p]),
    "delete_forward": (None, [c_void_p]),
    "run_layers": (None, [c_void_p, c_void_p, c_long, c_void_p, c_void_p, c_void_p]),
    "run_projection": (None, [c_void_p, c_void_p, c_void_p, c_long, c_void_p, c_long, c_long]),
    "run_unpacked": (None, [c_void_p, c_void_p, c_void_p, c_long, c_void_p, c_long, c_long]),
    "run_sampler": (None, [c_void_p, c_void_p, c_void_p, c_long, c_long, c_void_p, c_long]),
    "run_scorer": (None, [c_void_p] * 5 + [c_long] * 4),
}


class ThreadPool:
    """The library, and the threads that run its kernels. The calling thread is one of them."""

    def __init__(self, library: CDLL, threads: int) -> None:
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype = result
            function.argtypes = arguments
        self.library = library
        self.handle: int = library.new_pool(threads)
        # The pool is not deleted at exit, when the engine's thread may be amid a step.
        weakref.finalize(self, library.delete_pool, self.handle).atexit = False


def addresses(tensors: Mapping[str, Tensor], keys: Iterable[str]) -> Addresses:
    return tuple(address(tensors.get(key)) for key in keys)


def in_layer(tensors: Mapping[str, Tensor], layer: int, modules: Iterable[str]) -> Addresses:
    return addresses(tensors, (layer_path(layer, module) for module in modules))


def address(tensor: Tensor | None) -> int | None:
    """Return a tensor's address, or None for no tensor. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()
