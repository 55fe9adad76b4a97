import functools

import pytest
import torch
import torch.nn.functional as F

from autodeploy.transforms import tabulate_positions
from support.graphs import Function, apply, export, op_names, outcome, token_inputs


def run(encode):
    def forward(m, ids, positions):
        return F.embedding(ids, m.table) * encode(m, ids, positions[..., None])

    module = Function(forward, table=(256, 4), learned=(4,), frequencies=torch.tensor([1, 0.1, 0.01, 0.001]))
    gm = export(module, *token_inputs(5), dynamic=(1,))
    scattered = token_inputs(4)[0], torch.tensor([[63, 0, 17, 17]])
    return gm, apply(functools.partial(tabulate_positions, max_seq_len=64), gm, scattered)


def test_a_function_of_the_position_becomes_a_look_up():
    gm, report = run(lambda m, ids, positions: (positions * m.frequencies).cos())
    assert outcome(report) == (1, [])
    assert op_names(gm)[-2:] == ["embedding", "mul"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda m, ids, positions: (positions * m.learned).cos(),
        lambda m, ids, positions: ((positions + ids[..., None]) * m.frequencies).cos(),
    ],
)
def test_what_also_reads_weights_or_tokens_stays(encode):
    assert outcome(run(encode)[1]) == (0, [])
