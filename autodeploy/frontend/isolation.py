"""Keeps compiling apart from what its caller, and other threads, are doing."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

_turn = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """One thread at a time, since export patches torch for the whole process; and with torch's default modes."""
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with _turn, _collector_paused(), torch.inference_mode(False), torch.autocast("cpu", enabled=False), on_cpu:
        yield


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports and graphs are millions of objects that last. The collector would search them again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.collect(1)  # or each young generation would walk them in turn
