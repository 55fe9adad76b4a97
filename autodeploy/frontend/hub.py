"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from autodeploy.errors import ModelLoadError, first_line
from autodeploy.weights.checkpoint import entry_names, shard_names

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_NESTED_FILES = ["*/*.json", "*/*.txt", "*/*.model"]  # of the same model in other formats
_LONGEST_TIMEOUT_S = 2**31 // 1000


def find_model(model: str | PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """A folder that holds the model, downloaded if need be. Without `weights`, only its small files are fetched."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists():
            raise ModelLoadError(f"{model} is a file. Give the folder that holds the model's config.json.")
        if not isinstance(model, str) or model.startswith(("/", ".", "~")):
            raise ModelLoadError(f"There is no folder {model}. Give a model's folder, or an id such as org/name.")
        with _explained(model, revision):
            folder = _download(model, revision, weights)
    if weights and (folder / "adapter_config.json").is_file():
        raise ModelLoadError(f"{model} holds an adapter. Merge it with peft's merge_and_unload(), and give the result.")
    if not (folder / "config.json").is_file():
        raise ModelLoadError(f"{model} has no config.json. Give a model in the format that transformers saves.")
    return folder


def local_folder(name: str) -> Path | None:
    """The folder of the small files that go with a loaded model's `name_or_path`, if there is one."""
    try:
        return find_model(name, weights=False) if name else None
    except ModelLoadError:
        return None


def bound_hub_timeouts() -> None:
    """A timeout that is set huge, to mean none, overflows in the Hub's client from 25 days on."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _LONGEST_TIMEOUT_S))


def _download(model: str, revision: str | None, weights: bool) -> Path:
    bound_hub_timeouts()
    # Asked for alone, because a snapshot's errors do not tell a gated model from a lost connection.
    folder = Path(hub.hf_hub_download(model, "config.json", revision=revision)).parent
    commit = folder.name

    def fetch(patterns: list[str]) -> None:
        hub.snapshot_download(model, revision=commit, allow_patterns=patterns, ignore_patterns=_NESTED_FILES)

    with hub.utils.disable_progress_bars():
        fetch(_SMALL_FILES)
    names = entry_names(folder) if weights else ()
    for name in names:
        try:
            entry = Path(hub.hf_hub_download(model, name, revision=commit))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and not any((folder / n).exists() for n in names):
                raise
            continue
        if entry.suffix == ".json" and not all((folder / shard).exists() for shard in shard_names(entry)):
            fetch(shard_names(entry))
        break
    return folder


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        message = f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        message = f"{model} has no revision {revision!r}. Give one of its branches, tags or commits."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"{model!r} is not a folder or a model on the Hub. Check the id; if private, run `hf auth login`."
    except errors.RemoteEntryNotFoundError:
        message = f"{model} has no config.json on the Hub. Check the id, and that it is a transformers model."
    except ModelLoadError:
        raise
    except Exception as error:
        cause = first_line(error.__cause__ or error).rstrip(".")
        message = f"Cannot download {model}: {cause}. Check the id, the connection and your access (`hf auth login`)."
    else:
        return
    raise ModelLoadError(message) from None
