"""Reads each library's `quantization_config`. A format or a variant that is not known here is refused by name."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autodeploy.errors import ModelLoadError, UnsupportedModelError, first_line
from autodeploy.frontend.info import QUANTISATION_FILES
from autodeploy.weights.checkpoint import read_json
from autodeploy.weights.recipes import LEAST_GROUP, Form, Layout

Settings = dict[str, Any]
Rules = list[tuple[str, "Scheme | None"]]
SUPPORTED = "FP8, 4-bit GPTQ, AWQ or compressed-tensors, MXFP4, or 16-bit"


class Scheme(NamedTuple):
    form: Form
    layout: Layout = "rows"
    block: int = 1
    """Neighbouring rows that share their scales."""


@dataclass(frozen=True)
class Quantisation:
    method: str
    rules: list[tuple[re.Pattern[str], Scheme | None]]
    """For a module, the first whose pattern matches the start of its name holds. None leaves it plain."""

    def planned(self, *names: str) -> Scheme | None:
        """What the config says of a module that goes by any of `names`."""
        return next((scheme for pattern, scheme in self.rules if any(map(pattern.match, names))), None)

    def found(self, name: str) -> Scheme | None:
        """For a module that has quantised tensors. Writers' lists of exceptions are less reliable than those."""
        schemes = {scheme for _, scheme in self.rules if scheme}
        matching = (scheme for pattern, scheme in self.rules if scheme and pattern.match(name))
        return schemes.pop() if len(schemes) == 1 else next(matching, None)


class _Variant(Exception):
    """Names what is not supported."""


def _places(config: Any) -> list[tuple[Any, str]]:
    return [
        (own, name)
        for name in ("quantization_config", "compression_config")
        for own in (config, config.get_text_config())
    ]


def stated_settings(config: Any) -> Any:
    return next(filter(None, (getattr(*place, None) for place in _places(config))), None)


def forget_settings(config: Any) -> None:
    for own, name in _places(config):
        vars(own).pop(name, None)


def settings_beside(folder: Path) -> Settings | None:
    """Those in a file of their own."""
    for name, method in zip(QUANTISATION_FILES, ("modelopt", "gptq", "awq"), strict=True):
        if (folder / name).is_file():
            return {"quant_method": method} | read_json(folder / name)
    return None


def quantisation_of(config: Any) -> Quantisation | None:
    if not (settings := stated_settings(config)):
        return None
    method = "an unnamed method"
    try:
        settings = settings if isinstance(settings, dict) else settings.to_dict()
        method = method_of(settings)
        if method not in _READERS:
            raise _Variant
        rules = [(re.compile(pattern), scheme) for pattern, scheme in _READERS[method](settings)]
    except _Variant as variant:
        name = f"{method}, {variant}" if variant.args else method
        raise UnsupportedModelError(
            f"This checkpoint is quantised ({name}), which is not supported. Use one in {SUPPORTED}."
        ) from None
    except (LookupError, AttributeError, TypeError, ValueError, re.error) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise ModelLoadError(f"The model's quantization_config ({method}) is invalid: {fault}.") from None
    return Quantisation(method, rules) if rules else None


def method_of(settings: Settings) -> str:
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        return "bitsandbytes"
    if method is None and "quant_algo" in settings:
        return "modelopt"
    return str(getattr(method, "value", method or "an unnamed method")).lower()


def _require(settings: Settings, name: str, *allowed: Any) -> Any:
    """The setting, with text in lower case. It is None if it is absent or empty."""
    value = settings.get(name)
    value = None if value in ({}, []) else value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise _Variant(f"with {name}" if isinstance(value, dict) else f"{name}={settings.get(name)!r:.60}")
    return value


def _group(size: Any) -> int | None:
    if size in (None, -1):
        return None
    if not isinstance(size, int) or size <= 0 or size % LEAST_GROUP:
        raise _Variant(f"in groups of {size!r:.20}, which is no multiple of {LEAST_GROUP}")
    return size


def _int4(group: Any, has_zeros: bool, reordered: bool = False) -> Form:
    size = _group(group)
    return Form("int4", size, torch.float16, has_zeros, "random" if reordered and size else None)


def _fp8(block: Any, rounds_inputs: bool) -> Scheme:
    rows, columns = block or (1, None)
    if not isinstance(rows, int) or rows < 1:
        raise ValueError(f"a block cannot have {rows!r:.20} rows")
    return Scheme(Form("fp8", _group(columns), rounds_inputs=rounds_inputs), "rows", rows)


def _except(names: Iterable[str] | None) -> Rules:
    """Lists of exceptions hold prefixes, suffixes and wildcards."""
    globs = (glob for name in names or () for glob in (name, f"{name}.*", f"*.{name}", f"*.{name}.*"))
    return [("|".join(patterns), None)] if (patterns := list(map(fnmatch.translate, globs))) else []


def _gptq(settings: Settings) -> Rules:
    def scheme(own: Settings) -> Scheme:
        _require(own, "bits", 4)
        _require(own, "pack_dtype", None, "int32")
        for name in ("is_marlin_format", "rotation", "adapter"):
            _require(own, name, None, False)
        stated = {_require(own, name, None, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")} - {None}
        if len(stated) > 1:
            raise ValueError("its format and its checkpoint_format differ")
        form = _int4(own.get("group_size", -1), not own.get("sym", True), bool(own.get("desc_act")))
        return Scheme(form, "gptq_v2" if "gptq_v2" in stated else "gptq")

    rules: Rules = [
        (pattern[2:], None) if pattern.startswith("-:") else (pattern.removeprefix("+:"), scheme(settings | changes))
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]
    listed = [f".*{re.escape(name)}$" for names in settings.get("modules_in_block_to_quantize") or () for name in names]
    return [*rules, *_except(settings.get("modules_to_not_convert")), ("|".join(listed), scheme(settings))]


def _awq(settings: Settings) -> Rules:
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size", 128)} | settings
    _require(settings, "bits", 4)
    for name in ("version", "format", "checkpoint_format"):
        _require(settings, name, None, "gemm")
    for name in ("rotation", "adapter"):
        _require(settings, name, None, False)
    if settings.get("backend") == "llm-awq":
        raise _Variant("backend='llm-awq'")
    return [*_except(settings.get("modules_to_not_convert")), ("", Scheme(_int4(settings["group_size"], True), "awq"))]


def _block_fp8(settings: Settings) -> Rules:
    _require(settings, "fmt", None, "e4m3")
    _require(settings, "scale_fmt", None, "float", "ue8m0")
    _require(settings, "activation_scheme", None, "dynamic", "static")
    exceptions = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
    return [*_except(exceptions), ("", _fp8(settings.get("weight_block_size"), True))]


def _modelopt(settings: Settings) -> Rules:
    settings = settings | settings.get("quantization", {})
    if _require(settings, "quant_algo", None, "fp8", "fp8_per_channel_per_token") is None:
        return []  # only the cache was calibrated
    return [*_except(settings.get("exclude_modules") or settings.get("ignore")), ("", _fp8(None, True))]


def _mxfp4(settings: Settings) -> Rules:
    return [*_except(settings.get("modules_to_not_convert")), (".*experts", Scheme(Form("mxfp4", 32, torch.uint8)))]


def _compressed_tensors(settings: Settings) -> Rules:
    settings = settings | (settings.get("quantization_config") or {})
    _require(settings, "transform_config", None)
    if (stored := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Variant(f"sparse in the format {stored!r}")
    targets: list[tuple[str, Scheme | None]] = [(name, None) for name in settings.get("ignore") or ()]
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            scheme = _compressed_scheme(group, group.get("format") or settings.get("format"))
            targets += [(name, scheme) for name in group["targets"]]
    if not any(scheme for _, scheme in targets):
        return []
    # As in the library: exceptions, then names, then expressions, then classes.
    targets.sort(key=lambda x: (x[1] is not None, x[0] == "Linear", x[0].startswith("re:")))
    patterns = ("" if x == "Linear" else x[3:] if x.startswith("re:") else f"{re.escape(x)}$" for x, _ in targets)
    return [(pattern, scheme) for pattern, (_, scheme) in zip(patterns, targets, strict=True)]


def _compressed_scheme(group: Settings, stored: Any) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")

    def named(part: Settings) -> str:
        return f"{part.get('type', 'int')}{part.get('num_bits', 8)}"

    kinds = (named(weights), inputs and named(inputs))
    formats = ("pack-quantized",) if kinds[0] == "int4" else ("float-quantized", "naive-quantized")
    if kinds not in (("int4", None), ("float8", None), ("float8", "float8")):
        raise _Variant(f"{kinds[0]} weights" + f" and {kinds[1]} activations" * bool(inputs))
    _require({"format": stored}, "format", *formats, "mixed-precision")
    _require(group, "output_activations", None)
    if kinds[0] == "int4":
        _require(weights, "strategy", None, "group", "channel")
        reordered = weights.get("actorder") in (True, "group", "dynamic")
        return Scheme(_int4(weights.get("group_size"), not weights.get("symmetric", True), reordered))
    _require(weights, "symmetric", None, True)
    _require(weights, "strategy", None, "tensor", "channel", "block")
    block = weights.get("block_structure")
    return _fp8([*map(int, block.split("x"))] if isinstance(block, str) else block, bool(inputs))


_READERS: dict[str, Callable[[Settings], Rules]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _block_fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
}
