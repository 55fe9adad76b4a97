"""Our functions for transformers' attention, mask and experts interfaces. They put our ops into the traced graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface
from transformers.masking_utils import eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from autodeploy import custom_ops as ops
from autodeploy.errors import UnsupportedModelError
from autodeploy.frontend.edits import files_of, is_foreign
from autodeploy.frontend.indexers import plain_indexers
from autodeploy.frontend.masks import trace_predicate
from autodeploy.frontend.routed import grouped_products
from autodeploy.frontend.scans import standing_in
from autodeploy.transforms.graph import ancestors, aten, is_op, module_of, writes

NAME = "autodeploy"
_NO_WEIGHTS = -12_345
_BOOKKEEPING = {"position_ids", "cache_position"}  # tensors that eager attention is handed and does not read


class _Mask(NamedTuple):
    tensor: Tensor
    version: int
    """It rises when the tensor is written in place."""
    indices: Tensor | None = None
    """The chosen keys, without which it is more than its predicate."""


_masks: ContextVar[list[_Mask]] = ContextVar("masks")


@contextmanager
def tracing(model: Any) -> Iterator[None]:
    """Switch `model` to our functions. Until `resolve_masks` is applied, each op's window is the number of its mask.

    A function of the user's own may compute anything, so it stays, and is left to the passes. So is the attention
    of an encoder-decoder model.
    """
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    ExpertsInterface.register(NAME, _experts)
    files = files_of(model)
    own_eager = any(is_foreign(getattr(file, "eager_attention_forward", None)) for file in files)
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if not hasattr(config, "_attn_implementation"):
            continue
        attention = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)
        if not (own_eager if attention is None else is_foreign(attention)):
            ours = type(model)._can_set_attn_implementation() and not model.config.is_encoder_decoder
            config._attn_implementation = NAME if ours else "eager"
        if not is_foreign(ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation)):
            config._experts_implementation = NAME
    token = _masks.set([])
    try:
        with standing_in(files), plain_indexers(files, _declare), grouped_products(model):
            yield
    finally:
        _masks.reset(token)


def _refuse(module: Any, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot compile this model: its {type(module).__name__} {reason}.")


def _mask(**kwargs: Any) -> Tensor:
    """The real mask, for code that reads it. Attention needs only its predicate, and then the mask is dead code."""
    mask = eager_mask(**kwargs | {"allow_is_bidirectional_skip": False})
    _declare(mask, kwargs["mask_function"])
    return mask


def _declare(mask: Tensor, predicate: Any, indices: Tensor | None = None) -> None:
    trace_predicate(predicate, len(_masks.get()))
    _masks.get().append(_Mask(mask, mask._version, indices))


def _is_all_of(view: Tensor, mask: Tensor) -> bool:
    """Whether it is the mask, or a slice that leaves nothing out. Comparing the sizes as text adds no guard."""
    layouts = {str((x.shape, x.stride())) for x in (view, mask)}
    return view is mask or (view._base is mask and len(layouts) == 1)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _BOOKKEEPING:
            raise _refuse(module, f"passes the tensor `{name}` to attention, which is not supported")
    if attention_mask is None:
        raise _refuse(module, "attends with no causal mask, so it is not a causal language model")
    index = next((i for i, mask in enumerate(_masks.get()) if _is_all_of(attention_mask, mask.tensor)), None)
    known = None if index is None else _masks.get()[index]
    if (
        not known
        or known.version != attention_mask._version
        or (known.indices is not None and known.indices is not indices)
    ):
        raise _refuse(module, "builds or edits its own attention mask, which is not supported")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    # Not None, which code that reads the weights only when there are any would pass over.
    weights = query.new_full((*query.shape[:3], key.shape[2]), _NO_WEIGHTS)
    options = (scale, index, softcap and float(softcap), s_aux, None, indices, position_bias)
    return ops.head_major_attention(query, key, value, *options), weights


def require_weights_unread(gm: GraphModule) -> None:
    """The kernels never form attention weights."""
    for node in ancestors([gm.graph.output_node(), *filter(writes, gm.graph.nodes)]):
        if is_op(node, aten.new_full) and node.args[2] == _NO_WEIGHTS:
            raise UnsupportedModelError(
                f"Cannot compile this model: it reads the attention weights of {module_of(node)}."
            )


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Two products around the model's own activation. `match_moe` fuses them when it knows that activation."""

    def product(x: Tensor, name: str) -> Tensor:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return ops.expert_linear(x, top_k_index, weight.transpose(1, 2) if module.is_transposed else weight, bias)

    if module.has_gate:
        hidden = module._apply_gate(product(hidden_states, "gate_up_proj"))
    else:
        hidden = module.act_fn(product(hidden_states, "up_proj"))
    results = product(hidden, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results.flatten(0, 1), top_k_index.flatten()).view_as(results)
    return (results * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)
