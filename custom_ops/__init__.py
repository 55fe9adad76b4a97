"""The canonical and fused ops, as `torch.ops.autodeploy.*`. Each is defined by its torch reference."""

from autodeploy.custom_ops.activation import Activation, activate
from autodeploy.custom_ops.attention import attention, head_major_attention, rope
from autodeploy.custom_ops.cross import cross_attention, encoder_attention, paged_cross_attention, store_keys
from autodeploy.custom_ops.latent import latent_attention
from autodeploy.custom_ops.lengths import cached_lengths, sequence_lengths
from autodeploy.custom_ops.linear import fused_linear
from autodeploy.custom_ops.logits import adjust_logits, score_logits
from autodeploy.custom_ops.moe import expert_linear, moe, route
from autodeploy.custom_ops.norm import add_rms_norm, rms_norm
from autodeploy.custom_ops.paged import paged_attention
from autodeploy.custom_ops.recurrent import cached_conv, cached_recurrence, causal_conv, recurrence
from autodeploy.custom_ops.registry import CACHED, REFERENCES
from autodeploy.custom_ops.sampling import sample
from autodeploy.custom_ops.sparse import paged_select_keys, select_keys
from autodeploy.custom_ops.step import CacheLayout, LayerCache, Step

__all__ = [
    "CACHED",
    "REFERENCES",
    "Activation",
    "CacheLayout",
    "LayerCache",
    "Step",
    "activate",
    "add_rms_norm",
    "adjust_logits",
    "attention",
    "cached_conv",
    "cached_lengths",
    "cached_recurrence",
    "causal_conv",
    "cross_attention",
    "encoder_attention",
    "expert_linear",
    "fused_linear",
    "head_major_attention",
    "latent_attention",
    "moe",
    "paged_attention",
    "paged_cross_attention",
    "paged_select_keys",
    "recurrence",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "score_logits",
    "select_keys",
    "sequence_lengths",
    "store_keys",
]
