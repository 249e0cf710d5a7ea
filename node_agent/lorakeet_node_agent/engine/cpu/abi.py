"""The library's structures and functions. source/model.h and source/library.cpp have the same."""

from ctypes import CDLL, Structure, c_double, c_long, c_void_p

from torch import Tensor


class Layer(Structure):
    _fields_ = (
        ("weights", c_void_p * 4),
        ("biases", c_void_p * 4),
        ("norms", c_void_p * 4),
        ("window", c_long),
    )


class LayerExtras(Structure):
    _fields_ = (("gains", c_void_p * 4), ("offsets", c_void_p * 4), ("norms", c_void_p * 4))


class Model(Structure):
    _fields_ = (
        ("layer_count", c_long),
        ("hidden", c_long),
        ("intermediate", c_long),
        ("heads", c_long),
        ("kv_heads", c_long),
        ("head_size", c_long),
        ("max_rank", c_long),
        ("epsilon", c_double),
        ("layers", c_void_p),
        ("blocks", c_void_p),
        ("shrink", c_void_p * 4),
        ("expand", c_void_p * 7),
        ("ranks", c_void_p),
    )


class Chunk(Structure):
    _fields_ = (
        ("start", c_long),
        ("end", c_long),
        ("slot", c_long),
        ("samples", c_long),
        ("blocks", c_void_p),
        ("extras", c_void_p),
    )


_SIGNATURES = {
    "panel_outputs": (c_long, []),
    "new_team": (c_void_p, [c_long]),
    "delete_team": (None, [c_void_p]),
    "new_forward": (c_void_p, [c_void_p, c_void_p]),
    "delete_forward": (None, [c_void_p]),
    "run_layers": (None, [c_void_p, c_void_p, c_long, c_void_p, c_void_p, c_void_p]),
    "run_projection": (None, [c_void_p, c_void_p, c_void_p, c_long, c_void_p, c_long, c_long]),
}


def declare(library: CDLL) -> CDLL:
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def address(tensor: Tensor | None) -> int | None:
    """The caller keeps the tensor alive."""
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()
