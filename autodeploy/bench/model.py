"""What a benchmark knows of a model without loading it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autodeploy.bench.protocol import Request
from autodeploy.bench.reference import MODELS
from autodeploy.errors import ModelLoadError

_MAX_START_IDS = 2


@dataclass(frozen=True)
class Model:
    name: str
    path: str
    folder: Path | None = None
    """Holds the small files, and perhaps not yet the weights. None: only a backend knows this model."""
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def vocab_size(self) -> int | None:
        return self.config.get("vocab_size")

    @property
    def is_reference(self) -> bool:
        return self.folder in MODELS.values()

    def seq_len(self, request: Request) -> int:
        """The positions that it takes. An encoder has its own for the prompt, and the decoder starts with its marks."""
        prompt, output = request.lengths
        return output + (_MAX_START_IDS if self.config.get("is_encoder_decoder") else prompt)

    def tokenizer(self, options: dict[str, Any]) -> Any:
        from autodeploy.frontend.tokenizer import load_tokenizer

        name = options.get("tokenizer") or self.folder or self.path
        tokenizer = load_tokenizer(name, options.get("trust_remote_code", False))
        tokenizer.clean_up_tokenization_spaces = False  # so that its text is the engine's
        return tokenizer


def open_model(name: str, path: str | None = None, revision: str | None = None, download: bool = True) -> Model:
    """`name` is a folder, a reference model or a Hub id, in that order. `path` says where its files are instead."""
    path = path or name
    if path in MODELS and not Path(path).is_dir():
        path = str(MODELS[path])
    if not ((folder := Path(path)) / "config.json").is_file():
        if not download:
            return Model(name, path)
        from autodeploy.frontend.hub import find_model

        folder = find_model(path, revision, weights=False)
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelLoadError(f"Cannot read {folder / 'config.json'}: {error}. Repair the file.") from None
    return Model(name, path, folder, config.get("text_config") or config)
