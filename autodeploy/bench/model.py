"""What a benchmark knows of a model without loading it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.bench.reference import MODELS


@dataclass(frozen=True)
class Model:
    name: str
    path: str
    folder: Path
    """Holds the small files, and perhaps not yet the weights."""
    config: dict[str, Any]

    @property
    def vocab_size(self) -> int | None:
        return self.config.get("vocab_size")

    @property
    def is_reference(self) -> bool:
        return self.folder in MODELS.values()


def open_model(name: str, path: str | None = None, revision: str | None = None) -> Model:
    """`name` is a folder, a reference model or a Hub id, in that order. `path` says where its files are instead."""
    from autodeploy.frontend.hub import find_model
    from autodeploy.weights.checkpoint import read_json

    path = path or name
    if path in MODELS and not Path(path).is_dir():
        path = str(MODELS[path])
    folder = find_model(path, revision, weights=False)
    config = read_json(folder / "config.json")
    return Model(name, path, folder, config.get("text_config") or config)
