"""Reads `matmul`, `bmm` and `einsum` as one thing: operands whose axes have labels."""

import string
from typing import Any, NamedTuple

from torch.fx import Node

from autodeploy.transforms.graph import Builder, aten, is_op, shape, val

PRODUCTS = (aten.matmul, aten.bmm, aten.mm, aten.einsum)


class Contraction(NamedTuple):
    """`einsum(f"{','.join(labels)}->{result}", *operands)`, with a letter for every axis."""

    operands: list[Node]
    labels: list[str]
    result: str

    @staticmethod
    def of(node: Any) -> "Contraction | None":
        if not is_op(node, *PRODUCTS, aten.linear):
            return None
        equation, operands = node.args[:2] if is_op(node, aten.einsum) else ("", node.args[:2])
        if is_op(node, aten.linear):
            equation = "...k,jk->...j"
        elif not equation:
            equation = "...k,k->..." if val(operands[1]).ndim == 1 else "...ik,...kj->...ij"
        inputs, arrow, result = equation.replace(" ", "").partition("->")
        spare = [letter for letter in string.ascii_letters if letter not in equation]

        def spell_out(labels: str, tensor: Node) -> str:
            count = val(tensor).ndim - len(labels.replace("...", ""))
            return labels.replace("...", "".join(reversed(spare[:count]))) if count >= 0 else "??"

        labels = [spell_out(*pair) for pair in zip(inputs.split(","), operands, strict=True)]
        if not arrow or any(len(set(own)) < len(own) for own in labels):
            return None
        return Contraction(list(operands), labels, spell_out(result, node))


def arrange(emit: Builder, x: Node, labels: str, wanted: str) -> Node:
    """`x`, whose axes are `labels`, with its axes as in `wanted`. Those that it lacks have size 1."""
    sizes = dict(zip(labels, shape(x), strict=True))
    ordered = emit.permute(x, [labels.index(label) for label in wanted if label in labels])
    return emit.reshape(ordered, [sizes.get(label, 1) for label in wanted])
