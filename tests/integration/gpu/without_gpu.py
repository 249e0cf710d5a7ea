"""Two ways to try kernels with no GPU: interpret them, or only compile them.

TRITON_INTERPRET would have to be set before anything imports Triton, and would then hold for the
whole process. These patch Triton for the length of a `with` instead.
"""

import contextlib
import functools
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit


@contextlib.contextmanager
def interpreted():
    """In float32 and float16. The interpreter's bfloat16 arithmetic is wrong."""
    twin = functools.cache(interpreter.InterpretedFunction)

    def launch(kernel, *args, **options):
        # Triton's own functions, such as tl.sum, reach the language by another name.
        patches = interpreter._patch_lang(tl.sum.fn)
        try:
            return twin(kernel.fn).run(*args, **options)
        finally:
            patches.restore()

    def call(function, *args, **options):
        return twin(function.fn).rewrite()(*args, **options)

    def patch_tensor(tensor, patches, patch=interpreter._patch_lang_tensor):
        patch(tensor, patches)
        # A scalar is an array of one element, which numpy 2.4 no longer turns into an int.
        patches.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    # Its checks for overflow only assert in debug mode, and take much of the time.
    builder = interpreter.interpreter_builder
    with (
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.multiple(jit.JITFunction, run=launch, __call__=call),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
    ):
        yield


@contextlib.contextmanager
def compiled_for(capability):
    """Launches compile and do not run. Yields each kernel's compiled variants, by its name."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    variants = defaultdict(set)
    run = jit.JITFunction.run

    def launch(kernel, *args, warmup, **options):
        variants[kernel.fn.__name__].add(run(kernel, *args, warmup=True, **options))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", launch),
    ):
        yield variants
