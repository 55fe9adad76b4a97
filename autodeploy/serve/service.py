"""What all routes share: the engine, the settings, the metrics and the queue's limit."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from autodeploy.errors import EngineError
from autodeploy.llm import LLM
from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.metrics import Metrics
from autodeploy.serve.settings import Settings


class Service:
    """Only the event loop's thread may admit."""

    def __init__(self, llm: LLM, settings: Settings, defaults: dict[str, Any]) -> None:
        self.llm, self.settings, self.defaults = llm, settings, defaults
        self.created = int(time.time())
        self.metrics = Metrics(llm.stats)
        self._capacity, self._admitted = llm.options.max_batch_size + settings.max_queue, 0
        self.metrics.admitted.set_function(lambda: self._admitted)
        self._audio_clients = 0
        self.metrics.audio_clients.set_function(lambda: self._audio_clients)
        self.takes_audio = bool(llm.encoder and llm.encoder.features)
        self.draining, self.live_streams = False, set[object]()

    def require_model(self, name: str | None) -> None:
        if name and name != self.settings.name:
            message = f"There is no model {name!r:.200}. This server has {self.settings.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def require_health(self) -> None:
        try:
            self.llm.check_health()
        except EngineError as error:
            raise ApiError(503, str(error), code="engine_unavailable") from None

    def require_origin(self, headers: Mapping[str, str]) -> None:
        """A browser lets any page post a form to any server, or open a WebSocket to it, but says which page it was."""
        origin = headers.get("origin", "").lower()
        is_own = not origin or origin.partition("://")[2] == headers.get("host", "").lower()
        if not is_own and origin not in [one.lower().rstrip("/") for one in self.settings.allowed_origins]:
            message = f"Pages from {origin!r:.200} may not use this server. --allow-origin lets them."
            raise ApiError(403, message, code="origin_not_allowed")

    def explained(self, error: Exception) -> ApiError:
        try:
            self.require_health()
        except ApiError as unavailable:
            return unavailable
        return as_api_error(error)

    @contextmanager
    def admit_audio(self) -> Iterator[None]:
        """Hold a place for an upload or a live stream, or refuse at once."""
        self.require_health()
        if self._audio_clients >= (most := self.settings.max_audio_clients):
            message = f"The server has its limit of {most:,} audio clients. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._audio_clients += 1
        try:
            yield
        finally:
            self._audio_clients -= 1

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        """Hold places in the queue until the reply has been sent, or refuse at once."""
        self.require_health()
        if sequences > self._capacity:
            raise ApiError(400, f"The request has {sequences:,} sequences. The limit is {self._capacity:,}.", "n")
        if self._admitted + sequences > self._capacity:
            message = f"The queue is full: the server holds at most {self._capacity:,} sequences. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences
