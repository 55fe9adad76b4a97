"""From a request's fields and the model's generation config to `SamplingParams`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from autodeploy.errors import ModelLoadError, OptionError
from autodeploy.runtime.guided import GuidedDecodingParams
from autodeploy.runtime.params import SamplingParams
from autodeploy.serve.protocol import GenerationRequest, ResponseFormat

_CONFIGURED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SHARED = {field.name for field in dataclasses.fields(SamplingParams)} & GenerationRequest.model_fields.keys()
_ANY_VOCABULARY = 2**31


def read_defaults(folder: Path) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model's generation config sets."""
    if not (path := folder / "generation_config.json").is_file():
        return {}
    try:
        config = dict(json.loads(path.read_bytes()))
        defaults = {name: config[name] for name in _CONFIGURED if config.get(name) is not None}
        if config.get("do_sample") is False:
            defaults["temperature"] = 0
        if config.get("max_new_tokens") is not None:
            defaults["max_tokens"] = config["max_new_tokens"]
        SamplingParams(**defaults).checked(_ANY_VOCABULARY)
    except (OSError, ValueError, TypeError) as error:
        raise ModelLoadError(f"Cannot use {path}: {str(error).rstrip('.')}. Repair the file.") from None
    return defaults


def sampling_params(body: GenerationRequest, defaults: dict[str, Any], **own: Any) -> SamplingParams:
    """`own` wins over the request, which wins over `defaults`. The engine checks the values."""
    given = {name: getattr(body, name) for name in _SHARED & body.model_fields_set}
    if body.logit_bias:
        given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    if body.stream_options and not body.stream:
        raise OptionError("stream_options needs stream=true.")
    fields: dict[str, Any] = {"temperature": 1.0} | defaults | given | own
    return SamplingParams(**fields)


def guide(wanted: ResponseFormat | None) -> GuidedDecodingParams | None:
    if wanted is None or wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else None
    any_object = wanted.type == "json_object"
    return GuidedDecodingParams(json=schema, json_object=any_object, regex=wanted.regex, choice=wanted.choice)
