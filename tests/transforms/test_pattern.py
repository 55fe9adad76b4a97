import re
from pathlib import Path

import pytest
import torch

from autodeploy.transforms import ANY, capture, casts, normalise, one_of, op, require, reshapes, rewrite, views
from autodeploy.transforms.pattern import fits
from support.graphs import export, op_names, outcome, randn

aten = torch.ops.aten
X, Y = capture("x"), capture("y")


def graph_of(function):
    gm = export(function, randn(2, 3), randn(2, 3))
    normalise(gm)
    return gm


@pytest.mark.parametrize(
    ("pattern", "function", "expected"),
    [
        (op(aten.mul, X, op(aten.exp, Y)), lambda a, b: a.exp() * b, [{"x": "b", "y": "a"}]),
        (op(aten.sub, X, op(aten.exp, Y)), lambda a, b: a.exp() - b, []),
        (op(aten.mul, X, op(aten.exp, X)), lambda a, b: a.exp() * b, []),
        (op(aten.add, X, Y), lambda a, b: torch.add(a, b, alpha=2), []),
        (op(aten.add, X, Y, ...), lambda a, b: torch.add(a, b, alpha=2), [{"x": "a", "y": "b"}]),
        (op(aten.sum, X, [1], keepdim=True), lambda a, b: a.sum(1, keepdim=True), [{"x": "a"}]),
        (op(aten.cat, [ANY, X], ...), lambda a, b: torch.cat((a, b)), [{"x": "b"}]),
        (one_of(op(aten.sin, X), op(aten.cos, Y)), lambda a, b: a.cos(), [{"y": "a"}]),
        (op(aten.mul, X, capture("y", where=lambda y: y == 3)), lambda a, b: a * 2, []),
        (casts(op(aten.exp, X)), lambda a, b: a.exp().half(), [{"x": "a"}]),
        (casts(op(aten.exp, X)), lambda a, b: a.exp().long(), []),
        (reshapes(op(aten.exp, X)), lambda a, b: a.exp().T.flatten(), []),
        (views(op(aten.exp, X)), lambda a, b: a.exp().T.flatten(), [{"x": "a"}]),
    ],
)
def test_what_fits(pattern, function, expected):
    gm = graph_of(function)
    names = dict(zip(gm.graph.find_nodes(op="placeholder"), "ab", strict=True))
    (result,) = gm.graph.output_node().all_input_nodes
    assert [{name: names[x] for name, x in fit.captures.items()} for fit in fits(pattern, result)] == expected


def test_a_miss_leaves_nothing_behind():
    def rule(match):
        match.emit(aten.neg.default, match["x"])
        require(False, "it is not wanted")

    gm = graph_of(lambda a, b: a.exp())
    assert outcome(rewrite(gm, op(aten.exp, X), rule)) == (0, ["it is not wanted"])
    assert op_names(gm) == ["exp"]


def test_a_write_in_the_middle_of_a_region_is_a_miss():
    def function(a, b):
        y = a.exp()
        a.zero_()
        return y.log()

    report = rewrite(graph_of(function), op(aten.log, op(aten.exp, X)), lambda match: match["x"])
    assert outcome(report) == (0, ["`zero_` writes to memory in the middle of it"])


def test_the_examples_in_the_manual(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "passes.md").read_text()
    standalone = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "LLM" not in code]
    namespace = {}
    for code in standalone:
        exec(code, namespace)
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", manual, re.DOTALL))
    assert op_names(namespace["gm"]) == ["softplus"]
