"""Jinja's sandbox, made cheap for the plain data that chat templates read.

The sandbox examines each attribute and call as it happens, which takes most of a render. Its
verdict on a built-in type depends only on the type and the name, so it is asked just once.
Anything else takes the sandbox's own way.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.compiler import CodeGenerator, Frame, optimizeconst
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_STOCK = ImmutableSandboxedEnvironment()
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0", "length", "revindex", "revindex0"})
_PLAIN_TYPES = frozenset({bool, int, str, list, dict, type(None)})


def _allowed_methods(example: object) -> dict[str, str]:
    """Map each method that the sandbox hands over as it is to the name of the example's type."""
    return {
        name: type(example).__name__
        for name in dir(example)
        if not name.startswith("_") and _STOCK.getattr(example, name) == getattr(example, name)
    }


_METHODS = _allowed_methods("") | _allowed_methods({})


def _key_of_dict(key: str) -> str:
    return f"(_of[{key!r}] if {key!r} in _of else environment.absent_key({key!r}))"


class _Generator(CodeGenerator):
    """Writes the usual case of a look-up in line. `_of` holds its object, evaluated once."""

    @optimizeconst
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        if name in _DICT_ATTRIBUTES:  # An attribute comes before a key of the same name.
            super().visit_Getattr(node, frame)
            return
        if name in _LOOP_COUNTERS:
            self._write_if_type(f"_of.{name}", node.node, "LoopContext", frame)
        else:
            self._write_if_type(_key_of_dict(name), node.node, "dict", frame)
        self.write(f"environment.getattr(_of, {name!r}))")

    @optimizeconst
    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if type(key) is not str or key in _DICT_ATTRIBUTES:
            super().visit_Getitem(node, frame)
            return
        self._write_if_type(_key_of_dict(key), node.node, "dict", frame)
        self.write(f"environment.getitem(_of, {key!r}))")

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        if forward_caller or not isinstance(method, nodes.Getattr) or method.attr not in _METHODS:
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        name = method.attr
        self._write_if_type(f"_of.{name}", method.node, _METHODS[name], frame)
        self.write(f"environment.checked_method(context, _of, {name!r}))(*()")
        self.signature(node, frame)  # It writes a comma before each argument.
        self.write(")")

    def _write_if_type(self, value: str, of: nodes.Expr, kind: str, frame: Frame) -> None:
        self.write(f"({value} if type(_of := ")
        self.visit(of, frame)
        self.write(f") is {kind} else ")


class Environment(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator

    @staticmethod
    @lru_cache(maxsize=1024)
    def absent_key(key: str) -> Undefined:
        """Only a template's own constants come here. An error names just the object's type."""
        return Undefined(obj={}, name=key)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is Namespace and not attribute.startswith("_"):
            value = object.__getattribute__(obj, "_Namespace__attrs").get(attribute, obj)
            if type(value) in _PLAIN_TYPES:
                return value
        elif kind is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is not Macro:
            return super().call(context, callee, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return callee(context.eval_ctx, *args, **kwargs)

    def checked_method(self, context: Context, obj: Any, name: str) -> Callable[..., Any]:
        return partial(self.call, context, self.getattr(obj, name))

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        # Jinja would render it as nothing, and say so only if it were used further.
        if attribute.startswith("_"):
            raise SecurityError(f"access to attribute {attribute!r} is unsafe")
        return super().unsafe_undefined(obj, attribute)
