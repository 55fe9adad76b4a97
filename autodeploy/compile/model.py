"""The result of compiling: plain data, with no reference to the model's code."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from autodeploy.custom_ops import CacheLayout
from autodeploy.custom_ops.collectives import COLLECTIVES
from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.frontend.info import ModelInfo
from autodeploy.weights.recipes import Recipe


class Spec(NamedTuple):
    """A tensor node's type, as its `meta["spec"]`. The size that follows the number of tokens is -1."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Mesh(NamedTuple):
    """How a model is spread over ranks."""

    world_size: int = 1
    ep_size: int = 1
    """The sets of ranks that experts are dealt to."""
    only_experts: bool = False
    fuses_products: bool = False
    """With the collectives that sum them."""


ONE_RANK = Mesh()


@dataclass
class CompiledModel:
    body: Graph
    """`(input_ids, position_ids, step, caches) -> values`: everything up to the last attention, for every token."""
    head: Graph
    """`(*values) -> logits`: the rest, for only the tokens that need logits."""
    recipes: dict[str, Recipe]
    """For each attribute that the graphs read."""
    constants: dict[str, torch.Tensor]
    cache_layout: CacheLayout
    info: ModelInfo
    max_seq_len: int
    code_stamps: dict[str, str] = field(default_factory=dict)
    """A digest of each source file that the graphs came from."""
    encoder: Graph | None = None
    """`(*inputs, caches, spans, slots)`: it leaves the keys and values of cross-attention in the caches."""
    encoder_info: EncoderInfo | None = None

    @property
    def graphs(self) -> list[Graph]:
        """In the order in which they run."""
        return [graph for graph in (self.encoder, self.body, self.head) if graph is not None]

    @property
    def nodes(self) -> list[Node]:
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def weight_bytes(self) -> int:
        return sum(recipe.nbytes for recipe in set(self.recipes.values()))

    @property
    def collectives(self) -> tuple[list[str], list[str]]:
        """Those of the body, and those of the head, in order. All but `all_gather` are sums."""
        body, head = (
            [node.target._schema.name.partition("::")[2] for node in graph.nodes if node.target in COLLECTIVES]
            for graph in (self.body, self.head)
        )
        return body, head
