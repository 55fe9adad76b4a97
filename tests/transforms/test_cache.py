import functools

import pytest

from autodeploy import UnsupportedModelError
from autodeploy import custom_ops as ops
from autodeploy import transforms as passes
from support.graphs import export, export_two_layers, op_names, outcome, token_inputs

RECOGNISE = [passes.match_rms_norm, passes.match_rope, passes.match_attention]
TABULATE = functools.partial(passes.tabulate_positions, max_seq_len=64)


def test_attention_takes_in_the_cache_the_rotation_and_the_head_norms():
    gm = export_two_layers("qwen3")
    fusions = [passes.insert_cache, passes.fuse_rope_append, passes.fuse_qk_norm]
    reports = passes.run_passes(gm, [*RECOGNISE, TABULATE, *fusions], verify=token_inputs())
    assert [outcome(report) for report in reports[-3:]] == [(2, [])] * 3
    assert not {"attention", "rope"} & set(op_names(gm))
    assert gm.meta["cache_layout"].layers == (ops.LayerCache(2, 16, 16, None),) * 2


def test_windows_reach_the_layout_and_angles_must_be_tables():
    gm = export_two_layers("gemma2")
    reports = passes.run_passes(gm, [*RECOGNISE, passes.insert_cache, passes.fuse_rope_append], verify=token_inputs())
    assert outcome(reports[-1]) == (0, ["its angles are not a table of the position"] * 2)
    assert [layer.window for layer in gm.meta["cache_layout"].layers] == [8, None]


def test_a_graph_without_attention_is_refused():
    with pytest.raises(UnsupportedModelError, match="no attention was recognised"):
        passes.insert_cache(export(lambda ids, positions: ids + positions, *token_inputs()))
