"""Changes to Triton's interpreter, which runs the kernels when there is no GPU."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

_BUILDER = interpreter.interpreter_builder


def skip_idle_work():
    """It is more than half of the interpreter's time."""
    # Each integer op computes an overflow check, which is asserted only in a debug mode that is off.
    _BUILDER.options = dataclasses.replace(_BUILDER.options, sanitize_overflow=_BUILDER.options.debug)

    # Each call of a device function patches triton.language anew. Once for each module in a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in patched:
            patched[module] = patch(function)
        return patched[module]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def keep_comparisons_boolean():
    """A scalar comparison is broadcast with the dtype of its operands, and Triton 3.9 refuses that as a mask."""
    splat = _BUILDER.create_splat

    def splat_as_it_is(kind, scalar):
        return splat(kind, interpreter.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    _BUILDER.create_splat = splat_as_it_is
