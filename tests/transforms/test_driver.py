import functools
import subprocess
import sys

import pytest
import torch

from autodeploy.transforms import VerificationError, match_rope, normalise, run_passes
from autodeploy.transforms.graph import aten, calls
from support.graphs import export, randn


def retarget(gm, *, target):
    (node,) = calls(gm, aten.exp)
    node.target = target


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (aten.expm1.default, "The pass retarget changed the graph's output: relative error"),
        (aten.log.default, "The pass retarget changed the graph's output: relative error nan"),
        (aten.sum.default, "The pass retarget changed the shape or dtype"),
        (aten.dot.default, "After the pass retarget, the graph no longer runs"),
    ],
)
def test_verification_names_the_first_pass_that_breaks_the_graph(target, message):
    passes = [normalise, functools.partial(retarget, target=target), match_rope]
    with pytest.raises(VerificationError, match=message):
        run_passes(export(torch.exp, randn(8)), passes, verify=(randn(8),))


def test_a_plain_function_gets_a_report_with_its_name():
    gm = export(torch.exp, randn(8))
    reports = run_passes(gm, [normalise, functools.partial(retarget, target=aten.sin.default)])
    assert [report.name for report in reports] == ["normalise", "retarget"]
    assert torch.equal(gm(randn(8)), randn(8).sin())


def test_a_module_that_was_not_exported_is_an_error_with_the_remedy():
    with pytest.raises(TypeError, match=r"not Linear\. Pass torch\.export\.export"):
        match_rope(torch.nn.Linear(2, 2))


def test_importing_the_passes_loads_neither_transformers_nor_triton_nor_the_runtime():
    code = "import sys, autodeploy.transforms; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "autodeploy.transforms.attention" in loaded
    assert not {"transformers", "triton", "autodeploy.runtime"} & set(loaded)
