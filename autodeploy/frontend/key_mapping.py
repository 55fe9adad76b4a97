"""Recipes for a model's parameters, by transformers' own mapping from checkpoint keys."""

import copy
import dataclasses
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from autodeploy.errors import ModelLoadError, UnsupportedModelError, first_line
from autodeploy.frontend.quantised import dequantising_recipes, quantise_random
from autodeploy.frontend.schemes import SUPPORTED, quantisation_of
from autodeploy.transforms.repeats import members, unnumbered
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.recipes import Random, Recipe, Stored, derive


def _tied_names(model: Any) -> dict[str, str]:
    """Parameter name -> the name of the parameter that it is tied to."""
    return dict(model.all_tied_weights_keys)


def random_recipes(model: Any) -> dict[str, Recipe]:
    """Weights that keep activations near 1 and tokens distinct, so that a router spreads them over its experts."""
    tied = _tied_names(model)
    recipes: dict[str, Recipe] = {}
    embeddings = {f"{path}.weight" for path, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.endswith("bias") or parameter.ndim < 2:
            mean, std = (0.0 if name.endswith("bias") else 1.0), 0.02
        else:
            mean, std = 0.0, 1.0 if name in embeddings - {*tied, *tied.values()} else 0.5 / parameter.shape[-1] ** 0.5
        seed = zlib.crc32(tied.get(name, name).encode())
        recipes[name] = Random(tuple(parameter.shape), parameter.dtype, seed, mean, std)
    if quantisation := quantisation_of(model.config):
        quantise_random(model, recipes, quantisation, _key_finder(model))
    return recipes


def _key_finder(model: Any) -> Callable[[str], str]:
    """From a parameter's name to its key in a published checkpoint. For a stack, that of its first expert."""
    undoing = _by_kind([t.reverse_transform() for t in reversed(get_model_conversion_mapping(model, add_legacy=False))])
    return lambda name: rename_source_key(name, *undoing, reverse=True)[0].replace("*", "0")


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    return renamings, [t for t in transforms if isinstance(t, WeightConverter)]


def own_recipes(model: Any) -> dict[str, Recipe]:
    """For a checkpoint that is a loaded model's own parameters."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    return {
        name: Stored(tuple(parameter.shape), parameter.dtype, first_names[id(parameter)])
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }


def checkpoint_recipes(
    model: Any, checkpoint: Checkpoint, used: Collection[str], may_drop: Callable[[], Collection[str]] = tuple
) -> dict[str, Recipe]:
    """A recipe for each of the `used` names that a checkpoint must supply. A missing, misshapen or lost one raises.

    `may_drop` gives names that are no loss. It is called only if some tensor is lost.
    """
    state = model.state_dict()
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    quantised, parts = dequantising_recipes(model, checkpoint)

    def read(key: str, dtype: torch.dtype) -> Recipe:
        return dataclasses.replace(quantised[key], dtype=dtype) if key in quantised else _stored(checkpoint, key, dtype)

    recipes: dict[str, Recipe] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    names: dict[str, str] = {}
    for key in sorted(checkpoint.keys() - parts | quantised.keys(), key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        names[key] = name
        if name in state and pattern is None:
            recipes[name] = read(key, state[name].dtype)
        elif name in state:
            groups.setdefault(name, []).append((key, pattern))
    for name, sources in groups.items():
        recipes |= _converted(model, name, state[name], sources, by_pattern[sources[0][1]], read)
    for name, partner in 2 * [*_tied_names(model).items()]:  # of several that share a partner, any one may be stored
        for one, other in ((name, partner), (partner, name)):
            if one not in recipes and other in recipes:
                recipes[one] = recipes[other]

    optional = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_missing or ()]
    buffers = dict(model.named_buffers())
    for name in (name for name in used if name in state):
        if name not in recipes and not (name in buffers and any(pattern.search(name) for pattern in optional)):
            raise ModelLoadError(f"The checkpoint has no tensor for {name}. Check its config, or download it again.")
        if name in recipes and recipes[name].shape != state[name].shape:
            raise ModelLoadError(
                f"The checkpoint's {name} has shape {recipes[name].shape}, but its config implies "
                f"{tuple(state[name].shape)}. Check that they belong together."
            )
    if lost := dict(_lost(model, checkpoint, names, set(state), set(used))):
        dropped = may_drop()
        for problem in (problem for name, problem in lost.items() if name not in dropped):
            raise UnsupportedModelError(problem)
    return recipes


def _lost(
    model: Any, checkpoint: Checkpoint, names: dict[str, str], known: set[str], used: set[str]
) -> Iterator[tuple[str, str]]:
    """transformers only warns of a tensor that it has no place for. If a layer that runs had it, results are wrong.

    `names` are the model's for each key. Other heads, towers and layers are no loss, nor are old versions' buffers.
    Yields each name that is lost, with what to tell the user.
    """
    read = {key for key, name in names.items() if name in used}
    layers = {layer for key in read for layer in members(key)}
    kinds = {unnumbered(key) for key, name in names.items() if name in known}
    expected = model._keys_to_ignore_on_load_unexpected or ()
    for key, name in names.items():
        if name in known or any(re.search(pattern, name) for pattern in expected):
            continue
        owner, _, leaf = key.rpartition(".")
        # AutoGPTQ gave every layer a bias, and added it. Nearly all are zero, but some methods fold a shift into them.
        if leaf == "bias" and (f"{owner}.weight" in read or f"{owner}.weight" in used) and bool(checkpoint[key].any()):
            problem = (
                f"The checkpoint's {key} is not zero, but the model's config gives that layer no bias. If the config "
                "has a setting for it, such as attention_bias, set that in model_kwargs."
            )
            yield name, problem
        if leaf == "weight" and unnumbered(key) not in kinds and not layers.isdisjoint(members(key)):
            problem = (
                f"The checkpoint's {key} has no place in a {model.config.model_type} model with this config, so its "
                "layer would compute something else. Correct the config, or set trust_remote_code if the model has "
                "its own code. To drop the tensor, load the model with transformers and give that."
            )
            yield name, problem


def _stored(checkpoint: Checkpoint, key: str, dtype: torch.dtype) -> Stored:
    tensor = checkpoint[key]
    if dtype.is_floating_point and (not tensor.is_floating_point() or tensor.element_size() < 2):
        raise UnsupportedModelError(
            f"The tensor {key} is quantised ({tensor.dtype}), and no quantization_config explains it. "
            f"Use a checkpoint in {SUPPORTED}."
        )
    return Stored(tuple(tensor.shape), dtype, key)


class _Recorder(TorchDispatchMode):
    """Follows a converter over meta tensors, and knows the recipe of each tensor that it makes."""

    def __init__(self) -> None:
        super().__init__()
        self.recipes: dict[torch.Tensor, Recipe] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        assert not func._schema.is_mutable, f"{func} writes in place"
        args, kwargs = tree_map_only(torch.Tensor, self.recipes.__getitem__, (args, kwargs or {}))
        for item, tensor in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            self.recipes[tensor] = derive(tensor, func, args, kwargs, item)
        return result


def _converted(
    model: Any,
    name: str,
    target: torch.Tensor,
    sources: list[tuple[str, str]],
    converter: Any,
    read: Callable[..., Recipe],
) -> dict[str, Recipe]:
    _require_whole_series([key for key, _ in sources], len(target))
    converter, recorder = copy.deepcopy(converter), _Recorder()
    for key, pattern in sources:
        recipe = read(key, target.dtype)
        tensor = torch.empty(recipe.shape, dtype=recipe.dtype, device="meta")
        recorder.recipes[tensor] = recipe
        converter.add_tensor(name, key, pattern, lambda tensor=tensor: tensor)
    try:
        with recorder:
            results = converter.convert(name, model=model, config=model.config)
    except Exception as error:
        raise ModelLoadError(f"Cannot assemble {name} from {sources[0][0]} and its kin: {first_line(error)}") from error
    return {key: recorder.recipes[value[0] if isinstance(value, list) else value] for key, value in results.items()}


def _require_whole_series(keys: list[str], count: int) -> None:
    """Numbered tensors, one per expert, are stacked in order: name the one that is absent."""
    series: dict[tuple[str, str], set[int]] = {}
    for key in keys:
        if numbered := re.fullmatch(r"(.*\.)(\d+)(\..*)", key):
            series.setdefault((numbered[1], numbered[3]), set()).add(int(numbered[2]))
    for (prefix, suffix), numbers in series.items():
        if 1 < len(numbers) < count and max(numbers) < count:
            absent = min(set(range(count)) - numbers)
            raise ModelLoadError(f"The checkpoint has no tensor {prefix}{absent}{suffix}. Download it again.")
