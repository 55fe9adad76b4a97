"""Keeps compiling apart from what its caller, and other threads, are doing."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_turn = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """One thread at a time, since export patches torch for the whole process; and with torch's default modes."""
    with _turn, _collector_paused(), torch.inference_mode(False), default_modes(torch.device("cpu")):
        yield


@contextmanager
def default_modes(device: torch.device) -> Iterator[None]:
    """Without the caller's default device, which would take the host's buffers, or autocast, which graphs keep."""
    with ExitStack() as stack:
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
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
