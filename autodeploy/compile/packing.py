"""Keeps quantised weights packed. Passes saw them as plain ones, whose recipes dequantise them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, Node

from autodeploy import custom_ops as ops
from autodeploy.compile.lowering import matrices_of
from autodeploy.compile.model import CompiledModel, Spec
from autodeploy.custom_ops.rounding import round_to_fp8
from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.graph import LINEAR, SLICE, arguments, aten
from autodeploy.weights.recipes import LEAST_GROUP, Derived, Form, Packed, Quantised, Recipe, Rows
from autodeploy.weights.rows import Untraceable, in_chunks, quantised_in, rows_of
from autodeploy.weights.slicing import narrow

_FP8 = Form("fp8", rounds_inputs=True)
_FAST_GROUP = 16


def feature_unit(recipes: Mapping[str, Recipe]) -> int:
    """Sharding should cut a product's inputs at multiples of this."""
    return _FAST_GROUP if any(quantised_in(tuple(recipes.values()))) else 1


def keep_packed(model: CompiledModel) -> CompiledModel:
    """Give each product with a quantised weight a `Packed` recipe for it. Any other use gets the weight's values."""
    recipes = {name: _with_marks_read(recipe) for name, recipe in model.recipes.items()}
    if not any(quantised_in(tuple(recipes.values()))):
        return model
    if model.info.quantization and _count_quantised(recipes) > _count_quantised(model.recipes):
        info = dataclasses.replace(model.info, quantization=f"{model.info.quantization}+fp8")
        model = dataclasses.replace(model, info=info)
    names: dict[Recipe, str] = {}
    *encoder, body, head = (_Packer(graph, recipes, names).run() for graph in model.graphs)
    model = dataclasses.replace(model, encoder=next(iter(encoder), None), body=body, head=head)
    recipes |= {name: recipe for recipe, name in names.items()}
    used = (str(node.target) for graph in model.graphs for node in graph.find_nodes(op="get_attr"))
    return dataclasses.replace(model, recipes={name: recipes[name] for name in used})


def _count_quantised(recipes: Mapping[str, Recipe]) -> int:
    return sum(1 for _ in quantised_in(tuple(recipes.values())))


def _with_marks_read(value: Any) -> Any:
    """`round_to_fp8` as a `Quantised` recipe. What the checkpoint has already quantised stays as it is."""
    if isinstance(value, tuple):
        return tuple(map(_with_marks_read, value))
    if not isinstance(value, Derived):
        return value
    args = _with_marks_read(value.args)
    if value.op is not round_to_fp8:
        return dataclasses.replace(value, args=args)
    return args[0] if any(quantised_in(args)) else Quantised(value.shape, value.dtype, _FP8, "float", args[0])


def _refusal(recipe: Recipe, reason: str) -> UnsupportedModelError:
    name = getattr(next(quantised_in(recipe)).codes, "key", "a quantised weight")
    return UnsupportedModelError(f"Cannot keep {name} packed: it {reason}.")


def _form(rows: Rows, width: int, in_act_order: bool = False) -> Form | None:
    """That of `width` of the source's columns. A cut inside a group makes the groups smaller."""
    if not isinstance(source := rows.source, Quantised):
        return None
    form, start = source.form, rows.column
    if form.group == 1:
        raise Untraceable("has a scale for each input, not for each output")
    if form.kind != "fp8" and source.shape[-1] % LEAST_GROUP:
        raise Untraceable(f"has {source.shape[-1]} inputs, which is no multiple of {LEAST_GROUP}")
    if form.order or (in_act_order and form.group):
        return form if width == source.shape[-1] else dataclasses.replace(form, group=_FAST_GROUP)
    group = None
    if form.group and start // form.group != (start + width - 1) // form.group:
        group = math.gcd(start, form.group)
    if (group or 0) % LEAST_GROUP or (form.kind != "fp8" and (start % LEAST_GROUP or width % LEAST_GROUP)):
        raise Untraceable(f"would be cut at input {start or width}, inside a group. Use another world_size")
    return dataclasses.replace(form, group=group)


def _stacked(recipe: Recipe) -> Packed:
    """Each expert may have an order of its own."""
    rows = rows_of(recipe)
    orders: dict[int, str | None] = {}
    for first, run in in_chunks(rows):
        order = run.source.form.order if isinstance(run.source, Quantised) else None
        if orders.setdefault(first // recipe.shape[1], order) != order:
            raise Untraceable("is among experts whose gate and up projections are in different act-orders")
    order = next(filter(None, orders.values()), None)
    forms = (_form(run, recipe.shape[-1], bool(order)) for run in rows)
    form, *others = {form and dataclasses.replace(form, order=order) for form in forms}
    if others or form is None:
        raise Untraceable("is among experts that are not all quantised alike")
    return Packed(recipe.shape, recipe.dtype, form, tuple(rows))


def _alike_parts(recipe: Recipe) -> list[Recipe]:
    """A matrix, in runs of rows that are quantised alike or are plain."""
    parts: list[Recipe] = []
    start, width = 0, recipe.shape[1]
    for form, runs in itertools.groupby(rows_of(recipe), lambda rows: _form(rows, width)):
        count = sum(map(len, rows := tuple(runs)))
        parts.append(
            Packed((count, width), recipe.dtype, form, rows) if form else narrow(recipe, 0, start, start + count)
        )
        start += count
    return parts


class _Packer:
    """Edits a copy of a staged graph, since ranks may share theirs."""

    def __init__(self, source: Graph, recipes: Mapping[str, Recipe], names: dict[Recipe, str]) -> None:
        self._graph, self._recipes, self._names = Graph(), recipes, names
        self._graph.output(self._graph.graph_copy(source, {}))

    def run(self) -> Graph:
        for node in list(self._graph.nodes):
            for matrix in dict.fromkeys(matrices_of(node)):
                if any(quantised_in(recipe := self._recipes[str(matrix.target)])):
                    try:
                        with self._graph.inserting_before(node):
                            self._pack(node, matrix, recipe)
                    except Untraceable as reason:
                        raise _refusal(recipe, str(reason)) from None
        for node in self._graph.find_nodes(op="get_attr"):
            if not node.users:
                self._graph.erase_node(node)
        return self._graph

    def _pack(self, node: Node, matrix: Node, recipe: Recipe) -> None:
        parts: list[Recipe] = [_stacked(recipe)] if len(recipe.shape) == 3 else _alike_parts(recipe)
        if len(parts) > 1 and node.target not in (LINEAR, ops.fused_linear):
            raise Untraceable("is joined to a weight that is not quantised alike")
        if len(parts) == 1:
            node.replace_input_with(matrix, self._weight(parts[0]))
        else:
            self._split(node, parts)

    def _weight(self, recipe: Recipe) -> Node:
        node = self._graph.get_attr(self._names.setdefault(recipe, f"part_{len(self._names)}"))
        node.meta["spec"] = Spec(recipe.shape, recipe.dtype)
        return node

    def _call(self, like: Node, width: int, op: Any, *args: Any) -> Node:
        node = self._graph.call_function(op, args)
        node.meta["spec"] = like.meta["spec"]._replace(shape=(*like.meta["spec"].shape[:-1], width))
        return node

    def _split(self, node: Node, parts: list[Recipe]) -> None:
        """Undo a merge of products whose weights are not quantised alike."""
        args, products = arguments(node), {}
        x, bias = node.args[0], args["bias"] and self._recipes[args["bias"].target]
        if args.get("norm_eps") is not None:
            x = self._call(node, parts[0].shape[1], ops.rms_norm, x, args["norm_weight"], args["norm_eps"])
        edges = list(itertools.accumulate((part.shape[0] for part in parts), initial=0))
        for part, span in zip(parts, itertools.pairwise(edges), strict=True):
            own_bias = bias and self._weight(narrow(bias, 0, *span))
            products[span] = self._call(node, part.shape[0], LINEAR, x, self._weight(part), own_bias)
        if not args.get("activation") and not args.get("residual"):
            for user in list(node.users):
                _read_directly(user, products)
        if node.users:
            width = node.meta["spec"].shape[-1]
            result = self._call(node, edges[-1], aten.cat.default, list(products.values()), -1)
            if args.get("activation"):
                result = self._call(node, width, ops.activate, result, args["activation"])
            if args.get("residual"):
                result = self._call(node, width, aten.add.Tensor, result, args["residual"])
            node.replace_all_uses_with(result)
        name = node.name
        self._graph.erase_node(node)
        next(iter(products.values())).name = name  # by which `explain` knows its module


def _read_directly(user: Node, products: Mapping[tuple[int, int], Node]) -> None:
    """If `user` slices a merged result within one of `products`, have it slice that."""
    if user.target is not SLICE:
        return
    whole, axis, *bounds = arguments(user).values()
    *others, width = whole.meta["spec"].shape
    picked = range(width)[slice(*bounds)] if axis in (-1, len(others)) else None
    for (start, end), product in products.items():
        if picked and start <= picked[0] and picked[-1] < end:
            user.args, user.kwargs = (product, axis, picked[0] - start, picked[-1] + 1 - start, picked.step), {}
