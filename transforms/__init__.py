"""Passes over exported graphs, and the tools to write more. Nothing here needs transformers, a GPU or the engine."""

from autodeploy.transforms.activation import match_activation
from autodeploy.transforms.attention import match_attention
from autodeploy.transforms.cache import fuse_qk_norm, fuse_rope_append, insert_cache
from autodeploy.transforms.counting import match_positions
from autodeploy.transforms.display.diff import diff
from autodeploy.transforms.display.drawing import draw
from autodeploy.transforms.display.summary import summary
from autodeploy.transforms.driver import VerificationError, graph_pass, normalise, run_passes
from autodeploy.transforms.graph import Builder, arguments, is_static, shape, val
from autodeploy.transforms.latents import absorb_latents
from autodeploy.transforms.linears import (
    fuse_linear_activation,
    fuse_norm_linear,
    fuse_residual,
    fuse_residual_norm,
    fuse_sibling_linears,
)
from autodeploy.transforms.moe import match_moe
from autodeploy.transforms.pattern import ANY, Pattern, capture, casts, one_of, op, reshapes, views
from autodeploy.transforms.positions import tabulate_positions
from autodeploy.transforms.quantise import quantise_fp8
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.rewrite import Match, Miss, require, rewrite
from autodeploy.transforms.rms_norm import match_rms_norm
from autodeploy.transforms.rope import match_rope
from autodeploy.transforms.routing import fuse_routing
from autodeploy.transforms.sharding.apply import apply_sharding, copy_graph
from autodeploy.transforms.sharding.batched import shard_bmm
from autodeploy.transforms.sharding.experts import shard_ep
from autodeploy.transforms.sharding.fusion import (
    fuse_all_reduces,
    fuse_allreduce_residual_rms_norm,
    fuse_linear_allreduce,
)
from autodeploy.transforms.sharding.lockstep import in_lockstep
from autodeploy.transforms.sharding.tensor import shard_tp
from autodeploy.transforms.tokenwise import prove_tokenwise

__all__ = [
    "ANY",
    "Builder",
    "Match",
    "Miss",
    "Pattern",
    "Report",
    "Site",
    "VerificationError",
    "absorb_latents",
    "apply_sharding",
    "arguments",
    "capture",
    "casts",
    "copy_graph",
    "diff",
    "draw",
    "fuse_all_reduces",
    "fuse_allreduce_residual_rms_norm",
    "fuse_linear_activation",
    "fuse_linear_allreduce",
    "fuse_norm_linear",
    "fuse_qk_norm",
    "fuse_residual",
    "fuse_residual_norm",
    "fuse_rope_append",
    "fuse_routing",
    "fuse_sibling_linears",
    "graph_pass",
    "in_lockstep",
    "insert_cache",
    "is_static",
    "match_activation",
    "match_attention",
    "match_moe",
    "match_positions",
    "match_rms_norm",
    "match_rope",
    "normalise",
    "one_of",
    "op",
    "prove_tokenwise",
    "quantise_fp8",
    "require",
    "reshapes",
    "rewrite",
    "run_passes",
    "shape",
    "shard_bmm",
    "shard_ep",
    "shard_tp",
    "summary",
    "tabulate_positions",
    "val",
    "views",
]
