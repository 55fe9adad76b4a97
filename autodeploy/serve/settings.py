"""The server's own options. Those of the engine are in `autodeploy.options`."""

import re
from dataclasses import dataclass, field

from autodeploy.errors import OptionError
from autodeploy.validation import integer, number


@dataclass(frozen=True)
class Settings:
    name: str
    """What requests call the model."""
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 8 * 2**20
    max_queue: int = 4096
    """Sequences that may wait, beyond the `max_batch_size` that run."""
    drain_timeout_s: float = 25.0
    access_log: bool = False
    max_audio_bytes: int = 128 * 2**20
    max_audio_s: float = 4 * 3600.0
    max_audio_clients: int = 256
    idle_timeout_s: float = 60.0
    allowed_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.name or not self.name.isprintable():
            raise OptionError(f"The model cannot be served as {self.name!r}. Choose a --served-model-name.")
        if not self.host:
            raise OptionError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for every interface.")
        if self.api_key is not None and not (self.api_key and all("!" <= char <= "~" for char in self.api_key)):
            raise OptionError("The API key must be one or more ASCII letters, digits or symbols, with no space.")
        integer("--port", self.port, 0, 65535)
        integer("--max-body-bytes", self.max_body_bytes, 1024)
        integer("--max-queue", self.max_queue, 0, 500_000)
        number("--drain-timeout", self.drain_timeout_s, 0, 1e6)
        integer("--max-audio-bytes", self.max_audio_bytes, 1024)
        number("--max-audio-seconds", self.max_audio_s, 0, 1e9, above_low=True)
        integer("--max-audio-clients", self.max_audio_clients, 1, 100_000)
        number("--idle-timeout", self.idle_timeout_s, 0, 1e6, above_low=True)
        for origin in self.allowed_origins:
            if not re.fullmatch(r"[\w+.-]+://[^/*\s]+/?", origin):
                raise OptionError(f"--allow-origin takes a scheme and a host, as in https://a.example, not {origin!r}.")
