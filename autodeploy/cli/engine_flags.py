"""The flags that every command which builds an engine shares."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from autodeploy.errors import OptionError

Model = Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.", show_default=False)]

_FLAGS: dict[str, tuple[type, str]] = {
    "config": (Path, "A YAML file of LLM's options. Flags win over it."),
    "device": (str, "cpu, cuda or cuda:N. Default: the GPU, if there is one."),
    "dtype": (str, "bfloat16, float16 or float32. Default: the checkpoint's on a GPU, float32 on a CPU."),
    "quantization": (str, "fp8: quantise linear layers and experts on loading. A quantised checkpoint needs no flag."),
    "kv_cache_dtype": (str, "auto, which is the model's dtype, or fp8."),
    "max_batch_size": (int, "The most sequences that run at once."),
    "max_num_tokens": (int, "The most tokens in one step."),
    "max_seq_len": (int, "The longest prompt and output together."),
    "compile_backend": (str, "torch-simple, torch-compile, torch-cudagraph or torch-opt."),
    "attn_backend": (str, "triton, flashinfer, triton+flashinfer or torch."),
    "decoding_type": (str, "Decode speculatively, with drafts from NGram lookup or from a DraftTarget model."),
    "max_draft_len": (int, "The most tokens to draft for a sequence at once."),
    "speculative_model": (str, "DraftTarget's model: an id or a folder."),
    "tp": (int, "Shard the model over this many ranks."),
    "ep": (int, "Deal experts to this many sets of ranks. It must divide --tp, which defaults to it."),
    "world_size": (int, "Another name for --tp."),
    "revision": (str, "A branch, tag or commit on the Hub."),
    "tokenizer": (str, "Another id or folder to take the tokenizer from."),
    "trust_remote_code": (bool, "Run Python code from the model's repository."),
    "skip_loading_weights": (bool, "Use random weights."),
}
_OPTIONS = {"tp": "tensor_parallel_size", "ep": "moe_expert_parallel_size"}
_SECTION_KEYS = {
    "kv_cache_dtype": ("kv_cache_config", "dtype"),
    **{key: ("speculative_config", key) for key in ("decoding_type", "max_draft_len", "speculative_model")},
}


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def flag(name: str, description: str, **settings: Any) -> Any:
    """An option that can be spelled with dashes or, as in TensorRT-LLM, with underscores."""
    spellings = dict.fromkeys(f"--{spelling}" for spelling in (name.replace("_", "-"), name))
    return typer.Option(*spellings, help=description, **settings)


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise OptionError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content := {} if content is None else content, dict) or not all(
        isinstance(key, str) for key in content
    ):
        raise OptionError(f"{path} must hold options as `name: value` lines.")
    if "model" in content:
        raise OptionError(f"{path} cannot set 'model'. Give the model on the command line.")
    return content


def _overlay(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A flag for a key of a section leaves the section's other keys as they are."""
    options = dict(config)
    for name, value in given.items():
        if name not in _SECTION_KEYS:
            options[name] = value
            continue
        section, key = _SECTION_KEYS[name]
        if not isinstance(keys := options.get(section) or {}, dict):
            raise OptionError(f"{section} must be a section of `name: value` lines, not {keys!r:.60}.")
        options[section] = keys | {key: value}
    return options


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the shared flags. It receives those that were set as its `options`, a dict for `LLM`."""

    flags = {name: spec for name, spec in _FLAGS.items() if name not in inspect.signature(command).parameters}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {_OPTIONS.get(name, name): value for name in flags if (value := arguments.pop(name)) is not None}
        config = read_config(given.pop("config")) if "config" in given else {}
        command(**arguments, options=_overlay(config, given))

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    annotations: dict[str, Any] = {
        name: Annotated[kind | None, flag(name, text, rich_help_panel="Engine")] for name, (kind, text) in flags.items()
    }
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a)
        for name, a in annotations.items()
    ]
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return run
