"""Finds backends by name: those that ship here, and those that other packages register."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points

from autodeploy.bench.protocol import Backend, Setup
from autodeploy.errors import OptionError, first_line, unknown_name

GROUP = "autodeploy.bench.backends"
_SHIPPED = {  # not read from metadata, so that a checkout runs without being installed
    "autodeploy": "engine:EngineBackend",
    "transformers": "transformers:TransformersBackend",
    "vllm": "vllm:VllmBackend",
    "openai": "openai:OpenAiBackend",
}
_CLOSE_TIMEOUT_S = 30.0
_ALIASES = {"pytorch": "autodeploy", "_autodeploy": "autodeploy"}


def find_backend(name: str) -> EntryPoint:
    """Imports nothing."""
    known = {point.name: point for point in entry_points(group=GROUP)}
    known |= {key: EntryPoint(key, f"{__name__}.{value}", GROUP) for key, value in _SHIPPED.items()}
    if (name := _ALIASES.get(name, name)) not in known:
        raise unknown_name("backend", name, known)
    return known[name]


def load_backend(name: str) -> Callable[[Setup], Backend]:
    point = find_backend(name)
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        cause = first_line(error).rstrip(".")
        raise OptionError(f"Cannot load the {name} backend: {cause}. Install what it needs.") from None


@contextmanager
def closing(backend: Backend) -> Iterator[Backend]:
    """An engine that hangs on its way out must not hold up the report. After an error, the process just ends."""
    yield backend
    closer = threading.Thread(target=backend.close, daemon=True)
    closer.start()
    closer.join(_CLOSE_TIMEOUT_S)
