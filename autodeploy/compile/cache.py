"""Compiles a model, or finds it compiled. The cache is disposable: an entry that cannot be used is made again."""

import functools
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch

from autodeploy.compile import storage
from autodeploy.compile.model import ONE_RANK, CompiledModel, Mesh
from autodeploy.frontend.edits import transformers_is_patched
from autodeploy.frontend.info import CONFIG_FILES, ModelSource
from autodeploy.frontend.isolation import isolated
from autodeploy.progress import Phases
from autodeploy.weights.checkpoint import Checkpoint, inspected_values, read_json

_COMPILER = ("compile", "custom_ops", "frontend", "transforms", "transforms/sharding", "weights")
_log = logging.getLogger("autodeploy")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "autodeploy")
    return Path(os.environ.get("AUTODEPLOY_CACHE") or default).expanduser()


def compile_models(
    source: ModelSource,
    checkpoint: Checkpoint,
    phases: Phases,
    max_seq_len: int | None = None,
    transforms: Any = None,
    verify: bool = False,
    use_cache: bool = True,
    mesh: Mesh = ONE_RANK,
) -> list[CompiledModel]:
    """One for each rank."""
    key = _key(source, checkpoint, max_seq_len, [transforms, mesh]) if use_cache and not verify else None
    paths = [cache_folder() / f"{key}-{rank}.safetensors" for rank in range(mesh.world_size)] if key else []
    if paths and all(map(os.path.isfile, paths)):
        with phases("Read the compiled model"), suppress(Exception):
            models = list(map(storage.load, paths))
            if all(model.code_stamps == stamps(model.code_stamps) for model in models):
                return models

    with isolated():
        with phases("Export the graph"):
            # Imported here, so that a warm start never loads the passes or transformers' modelling code.
            from autodeploy.compile.pipeline import compile_exported, plan_passes
            from autodeploy.frontend.export import export_source

            plan_passes(transforms, 1)  # a mistake in it should not wait for the export
            exported = export_source(source, checkpoint, max_seq_len)
        with phases("Run the passes"):
            if verify:
                exported.fill(checkpoint)
            models = compile_exported(exported, transforms, verify, mesh, quantization=source.quantization)
            code_stamps = stamps(exported.code_files)
            for model in models:
                model.code_stamps = code_stamps
            for model, path in zip(models, paths, strict=False):
                store(path, functools.partial(storage.save, model))
    return models


def stamps(files: Any) -> dict[str, str]:
    return {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in sorted(files) if os.path.isfile(file)}


def _key(source: ModelSource, checkpoint: Checkpoint, max_seq_len: int | None, settings: Any) -> str | None:
    """A digest of all that shapes the result. None when the user's own code does, since that can change unseen."""
    if source.folder is None or source.trust_remote_code:
        return None
    if transformers_is_patched(read_json(source.folder / "config.json").get("model_type")):
        return None
    try:
        options = json.dumps([source.model_kwargs, source.quantization, settings], sort_keys=True)
    except TypeError:
        return None
    files = [file for name in CONFIG_FILES if (file := source.folder / name).is_file()]
    tensors = sorted((key, tuple(tensor.shape), str(tensor.dtype)) for key, tensor in checkpoint.items())
    installed = distribution("transformers")  # by its place too, since `code_stamps` are of one installation's files
    libraries = (torch.__version__, torch.get_default_dtype(), installed.version, str(installed.locate_file("")))
    facts = (libraries, options, source.dtype, source.random_weights, max_seq_len)
    contents = [source_digest(_COMPILER), *((file.name, file.read_bytes()) for file in files)]
    return hashlib.sha256(repr((facts, tensors, inspected_values(checkpoint), contents)).encode()).hexdigest()[:32]


@functools.cache
def source_digest(folders: tuple[str, ...]) -> bytes:
    """Read once: a process that outlives an upgrade still runs the old code, and must not file its work as the new."""
    package = Path(__file__).parent.parent
    files = (file for folder in folders for file in sorted((package / folder).glob("*.py")))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).digest()


def store(path: Path, write: Callable[[Path], object]) -> None:
    """An entry appears whole or not at all, also when two processes write it at once."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    except Exception as error:
        _log.warning("The compile cache cannot be written, so the next start will be no faster: %s", error)
