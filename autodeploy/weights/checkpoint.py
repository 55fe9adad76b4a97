"""A checkpoint's tensors, memory-mapped: nothing is read until a tensor's values are."""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from autodeploy.errors import ModelLoadError, first_line

Checkpoint = Mapping[str, torch.Tensor]

_USUAL_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"Cannot read {path}: {error}. Repair the file or download it again.") from None
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} does not hold a JSON object. Repair the file or download it again.")
    return content


def shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(map(_is_inside, files.values())):
        raise ModelLoadError(f"{index} must map each tensor to a file inside the model's folder.")
    return sorted(set(files.values()))


def _is_inside(name: Any) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def entry_names(folder: Path) -> tuple[str, ...]:
    """The files that may hold the weights or their index, in order of preference."""
    if (name := read_json(config := folder / "config.json").get("transformers_weights")) is None:
        return _USUAL_ENTRIES
    if not _is_inside(name):
        raise ModelLoadError(f"transformers_weights in {config} must name a file inside the model's folder.")
    return (name,)


def weight_files(folder: Path) -> list[Path]:
    names = entry_names(folder)
    entry = next((folder / name for name in names if (folder / name).is_file()), None)
    if entry is None:
        raise ModelLoadError(
            f"{folder} has no weights: expected one of {', '.join(names)}. "
            "To run with random weights, set skip_loading_weights."
        )
    files = [folder / name for name in shard_names(entry)] if entry.suffix == ".json" else [entry]
    if absent := [file.name for file in files if not file.is_file()]:
        raise ModelLoadError(f"{entry} lists {absent[0]}, which is missing. Download the model again.")
    return files


def open_checkpoint(folder: Path) -> Checkpoint:
    tensors: dict[str, torch.Tensor] = {}
    for file in weight_files(folder):
        tensors |= _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file)
    return tensors


def inspected_values(checkpoint: Checkpoint) -> str:
    """A digest of the few values that compiling reads: a quantised layer's order and size, and if a bias is zero."""
    digest = hashlib.sha256()
    for key in sorted(checkpoint):
        leaf = key.rpartition(".")[2]
        if leaf in ("g_idx", "weight_g_idx", "weight_shape"):
            digest.update(checkpoint[key].long().numpy().tobytes())
        elif leaf == "bias" and checkpoint[key].ndim == 1:
            digest.update(bytes([bool(checkpoint[key].any())]))
    return digest.hexdigest()


def _open_safetensors(file: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(file, "pt") as handle:
            return {key: handle.get_tensor(key) for key in handle.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise ModelLoadError(f"Cannot read {file}: {_damage(file) or error}. Download it again.") from None


def _damage(file: Path) -> str | None:
    """Which tensor a truncated file cuts short; the library says only that the sizes disagree."""
    try:
        with file.open("rb") as stream:
            header_size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(header_size, 100_000_000)))
        available = file.stat().st_size - 8 - header_size
        ends = sorted((entry["data_offsets"][1], key) for key, entry in header.items() if key != "__metadata__")
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return None
    return next((f"it is truncated, and the tensor {key} is cut short" for end, key in ends if end > available), None)


def _open_pickle(file: Path) -> dict[str, torch.Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise ModelLoadError(
            f"{file} holds more than tensors, or is damaged, and loading it could run code. Use a safetensors copy."
        ) from None
    except Exception as error:  # the unpickler raises whatever a stray byte leads it to
        raise ModelLoadError(f"Cannot read {file}: {first_line(error)}. Download it again.") from None
    if not isinstance(content, Mapping):
        raise ModelLoadError(f"{file} does not hold tensors by name. Save the model with save_pretrained.")
    return {key: tensor for key, tensor in content.items() if isinstance(tensor, torch.Tensor)}
