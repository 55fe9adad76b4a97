"""Reads a model's config, with the user's `model_kwargs`. A change that would have no effect is an error."""

import copy
from collections.abc import Callable
from typing import Any

import transformers

from autodeploy.errors import AutoDeployError, ModelLoadError, OptionError, unknown_name
from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.schemes import settings_beside, stated_settings
from autodeploy.weights.checkpoint import read_json

_ROPE_NAMES = ("rope_scaling", "rope_parameters")  # transformers reads the first of them that is set
_UNSCALED = {"rope_type": "default"}
_KEPT_UNSCALED = ("rope_theta", "partial_rotary_factor")


def load_config(source: ModelSource) -> Any:
    assert source.folder is not None
    raw = read_json(source.folder / "config.json")
    if raw.get("model_type") not in transformers.CONFIG_MAPPING and not source.trust_remote_code:
        if "auto_map" in raw:
            raise ModelLoadError("This model runs code from its own repository. Read it, then set trust_remote_code.")
        raise ModelLoadError(
            f"transformers {transformers.__version__} does not know the model_type {raw.get('model_type')!r} in "
            f"{source.folder / 'config.json'}. Upgrade transformers."
        )

    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
        if source.model_kwargs:
            config = _rebuilt(config, type(config).get_config_dict(source.folder)[0], source.model_kwargs)
    except AutoDeployError:
        raise
    except Exception as error:
        raise ModelLoadError(f"The model's config is invalid: {' '.join(str(error).split())}") from error
    is_stated = stated_settings(config) or "quantization_config" in source.model_kwargs
    if not is_stated and (settings := settings_beside(source.folder)):
        config.quantization_config = settings
    return config


def _rebuilt(original: Any, stated: dict[str, Any], changes: dict[str, Any]) -> Any:
    """From the file again, so that fields which derive from the changed ones follow them."""

    def built(fields: dict[str, Any]) -> Any:
        return type(original).from_dict(copy.deepcopy(fields))

    def is_ignored(change: dict[str, Any]) -> bool:
        fields = _changed(original, stated, change)
        return fields != stated and built(fields).to_dict() == built(stated).to_dict()

    config = built(_changed(original, stated, changes))
    _require_effect(config, changes, is_ignored)
    return config


def _changed(config: Any, stated: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`stated`, from which `config` was built, with `changes`."""
    result = dict(stated)
    for name, value in changes.items():
        if name in ("dtype", "torch_dtype"):
            raise OptionError(f"model_kwargs cannot set {name}. Use the option dtype.")
        if not hasattr(config, name) and name not in (*stated, "quantization_config"):
            raise unknown_name("model_kwargs key", name, config.to_dict())
        own = getattr(config, name, None)
        if isinstance(own, transformers.PreTrainedConfig) and isinstance(value, dict):
            result[name] = _changed(own, stated.get(name) or {}, value)
        elif name in _ROPE_NAMES and isinstance(value, dict | None):
            result |= _changed_rope(stated, own, name, value)
        else:
            result |= {key: _merged(stated.get(key), value) for key in _spellings(config, stated, name)}
    if "num_hidden_layers" in changes:  # per-layer lists shrink with the depth
        per_layer = (k for k, v in stated.items() if k.endswith("layer_types") and isinstance(v, list))
        result |= {key: stated[key][: changes["num_hidden_layers"]] for key in per_layer if key not in changes}
    return result


def _spellings(config: Any, stated: dict[str, Any], name: str) -> set[str]:
    """`name`, and the file's own names for that field, which could override it."""
    aliases = config.attribute_map
    return {name, *(key for key in stated if aliases.get(key, key) == aliases.get(name, name))}


def _changed_rope(stated: dict[str, Any], own: Any, name: str, value: dict[str, Any] | None) -> dict[str, Any]:
    """Under the name that the file uses. Under the other, it would be ignored, or would replace `rope_theta` too."""
    in_file = next((other for other in _ROPE_NAMES if stated.get(other)), name)
    layer_types = [key for key, x in (own or {}).items() if isinstance(x, dict)]
    if layer_types and "rope_parameters" in (name, in_file):
        value = dict.fromkeys(layer_types, _UNSCALED) if value is None else value
        for key in value.keys() - own.keys():
            raise unknown_name("kind of layer in rope_parameters:", key, layer_types)
        return {"rope_scaling": None, "rope_parameters": _merged(own, value)}
    base = stated.get(in_file) or {}
    if value is None:
        return {in_file: {key: x for key, x in base.items() if key in _KEPT_UNSCALED} or None}
    return {in_file: _merged(base, {"rope_type": value["type"]} | value if "type" in value else value)}


def _merged(base: Any, change: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(change, dict):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}


def _require_effect(config: Any, changes: dict[str, Any], is_ignored: Callable[[dict[str, Any]], bool]) -> None:
    """A value that does not end up in its own field may have set another, as `rope_theta` does."""
    for name, value in changes.items():
        own, is_field = getattr(config, name, None), hasattr(config, name)
        if isinstance(own, transformers.PreTrainedConfig) and isinstance(value, dict):
            _require_effect(own, value, lambda change, name=name: is_ignored({name: change}))  # type: ignore[misc]
        elif (not is_field or (isinstance(value, int | float) and own != value)) and is_ignored({name: value}):
            outcome = f"makes it {own!r}, from" if is_field else "takes it from"
            raise OptionError(
                f"model_kwargs' {name}={value!r} has no effect: {type(config).__name__} {outcome} its other fields. "
                "Set those too."
            )
