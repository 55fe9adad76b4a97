"""Runs passes. The driver owns normalising, clean-up, timing, history and verification: no pass repeats them."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from autodeploy.errors import AutoDeployError
from autodeploy.transforms.encoders import encoder_inputs, for_one_pair
from autodeploy.transforms.fakes import sharing_results
from autodeploy.transforms.normalise import normalise_graph, simplify
from autodeploy.transforms.report import Report, Reports
from autodeploy.transforms.snapshot import snapshot

Pass = Callable[[GraphModule], Report | None]


class VerificationError(AutoDeployError):
    """A pass changed what the graph computes."""


def graph_pass[**Options](
    function: Callable[Concatenate[GraphModule, Options], Report | None],
) -> Callable[Concatenate[GraphModule, Options], Report]:
    """Make a function that edits a graph into a pass: it gets a normalised graph, and leaves one that runs."""
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def run(gm: GraphModule, /, *args: Options.args, **kwargs: Options.kwargs) -> Report:
        if not isinstance(gm, GraphModule):
            raise TypeError(
                f"{name} takes a torch.fx.GraphModule, not {type(gm).__name__}. "
                "Pass torch.export.export(module, args).module(), or autodeploy.export(model)."
            )
        started = time.perf_counter()
        if not gm.meta.get("normalised"):
            normalise_graph(gm)
            gm.meta["normalised"] = True
        before = snapshot(gm.graph)
        with sharing_results():
            report = function(gm, *args, **kwargs)
            if report is None or (isinstance(report, Report) and report.matches):
                simplify(gm)
        if not isinstance(report, Report | None):
            raise TypeError(
                f"The pass {name} returned {type(report).__name__}. Edit the graph in place; return a Report or None."
            )
        gm.recompile()
        report = report or Report()
        report.before, report.after = before, snapshot(gm.graph)
        report.name, report.seconds = name, time.perf_counter() - started
        return report

    run.is_graph_pass = True  # type: ignore[attr-defined]
    return run


@graph_pass
def normalise(gm: GraphModule) -> Report:
    """Give each operation one spelling. Every other pass does this first, if it has not been done."""
    return Report()


def run_passes(gm: GraphModule, passes: Iterable[Pass], *, verify: Sequence[Any] | None = None) -> Reports:
    """Apply `passes` in order. With `verify`, example inputs, raise at the first pass that changes the outputs."""
    expected = None if verify is None else _outputs(gm, verify)
    reports = Reports()
    for function in passes:
        plain, options = (
            (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
        )
        apply: Any = plain if hasattr(plain, "is_graph_pass") else graph_pass(plain)
        reports.append(apply(gm, **options))
        if verify is not None and hasattr(plain, "rounds"):  # it is meant to change them
            expected = _outputs(gm, verify)
        elif expected is not None and verify is not None:
            _verify(gm, verify, expected, reports[-1].name)
    return reports


@torch.no_grad()
def _outputs(gm: GraphModule, inputs: Sequence[Any]) -> list[torch.Tensor]:
    inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    if layout := gm.meta.get("cache_layout"):
        length, device = inputs[0].shape[1], inputs[0].device
        inputs += for_one_pair(gm, inputs) if encoder_inputs(gm) else layout.for_one_sequence(length, device)
    return [leaf for leaf in tree_leaves(gm(*inputs)) if isinstance(leaf, torch.Tensor)]


def _verify(gm: GraphModule, inputs: Sequence[Any], expected: list[torch.Tensor], name: str) -> None:
    try:
        gm.graph.lint()
        outputs = _outputs(gm, inputs)
    except Exception as error:
        raise VerificationError(f"After the pass {name}, the graph no longer runs: {error}") from error
    if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in expected]:
        raise VerificationError(f"The pass {name} changed the shape or dtype of the graph's outputs.")
    for got, want in zip(outputs, expected, strict=True):
        if torch.equal(got, want):
            continue
        # Fusing changes rounding; half of the significand's bits must survive.
        allowed = torch.finfo(want.dtype).eps ** 0.5 if want.is_floating_point() else 0.0
        differs = (got != want) & ~(got.isnan() & want.isnan())
        error_size = float((got.double() - want.double())[differs].norm() / want.double().nan_to_num(0, 0, 0).norm())
        if not error_size <= allowed:
            raise VerificationError(
                f"The pass {name} changed the graph's output: relative error {error_size:.2g}, allowed {allowed:.2g}."
            )
