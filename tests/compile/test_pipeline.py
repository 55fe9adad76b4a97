import functools
import sys

import pytest

from autodeploy import OptionError
from autodeploy import custom_ops as ops
from autodeploy.compile.pipeline import PIPELINE, plan_passes
from autodeploy.transforms import VerificationError, arguments, capture, graph_pass, op, rewrite
from autodeploy.transforms.graph import aten, calls, op_name
from support.engines import assert_follows, logits_of, small_model, start

NAMES = [function.__name__ for function in PIPELINE if function.__name__ != "quantise_fp8"]


@pytest.fixture(scope="module")
def model():
    return small_model("llama")


@graph_pass
def scale_attention(gm, *, factor=2.0):
    def replace(match):
        return match.emit.amend(match.root, scale=factor * arguments(match.root)["scale"])

    return rewrite(gm, op(ops.attention, ...), replace)


def test_a_pass_of_ones_own_changes_what_the_engine_computes(model):
    sharper = small_model("llama")
    for layer in sharper.model.layers:
        layer.self_attn.scaling *= 3
    assert not logits_of(sharper, [5, 6, 7]).allclose(logits_of(model, [5, 6, 7]), atol=0.01)
    with start(model, transforms={"sharper": {"function": scale_attention, "factor": 3.0}}) as llm:
        assert_follows(sharper, llm, lengths=(9,), new_tokens=2)


def test_a_pass_can_be_switched_off_and_a_plain_function_placed(model):
    seen = []

    def look(gm):
        seen.extend(op_name(node) for node in gm.graph.nodes)

    transforms = {
        "match_rms_norm": False,
        "fuse_rope_append": {"enabled": False},
        "look": {"function": look, "after": NAMES[-1]},
    }
    with start(model, transforms=transforms, verify_passes=True) as llm:
        assert_follows(model, llm, lengths=(9,), new_tokens=2)
    assert [seen.count(name) for name in ("rms_norm", "rsqrt", "rope", "paged_attention")] == [0, 5, 4, 2]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_pass_may_be_annotated_with_names_that_only_a_type_checker_imports():
    def mine(gm: GraphModule, *, factor: Factor = 2): ...  # noqa: F821

    planned = plan_passes({"mine": {"function": graph_pass(mine), "factor": 3}}, 8)
    assert {"factor": 3} in [function.keywords for function in planned]


def test_verification_names_the_pass_that_broke_the_numbers(model):
    harmless = functools.partial(scale_attention, factor=1.0)

    def drop_residuals(gm):
        return rewrite(gm, op(aten.add, capture("y", op(aten.linear, ...)), capture("x")), lambda match: match["y"])

    with pytest.raises(VerificationError, match="The pass drop_residuals changed the graph's output"):
        start(model, transforms=[harmless, drop_residuals, harmless], verify_passes=True)


@pytest.mark.slow
def test_verification_runs_the_graph_once_it_has_a_cache(model):
    def halve_scale(gm):
        node = calls(gm, ops.paged_attention)[0]
        node.args = tuple((arguments(node) | {"scale": arguments(node)["scale"] / 2}).values())

    with pytest.raises(VerificationError, match="The pass halve_scale changed the graph's output"):
        start(model, transforms={"late": {"function": halve_scale, "after": "insert_cache"}}, verify_passes=True)


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        (None, NAMES),
        ({"match_rope": True}, NAMES),
        ({"match_rope": False}, [name for name in NAMES if name != "match_rope"]),
        ({"match_rope": scale_attention}, ["scale_attention" if name == "match_rope" else name for name in NAMES]),
        ({"mine": {"function": scale_attention, "after": "normalise"}}, [NAMES[0], "scale_attention", *NAMES[1:]]),
        ([scale_attention], " ".join(NAMES).replace("prove_tokenwise", "scale_attention prove_tokenwise").split()),
    ],
)
def test_the_order_of_the_passes(transforms, expected):
    assert [planned.func.__name__ for planned in plan_passes(transforms, 64)] == expected


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"match_ropes": False}, r"Unknown pass 'match_ropes'\. Did you mean 'match_rope'\?"),
        ({"mine": {"function": scale_attention, "after": "normalize"}}, r"Did you mean 'normalise'\?"),
        ({"mine": {"function": scale_attention, "facter": 2}}, r"Did you mean 'factor'\?"),
        ({"tabulate_positions": {"max_seq_len": 8}}, "Unknown option of the pass tabulate_positions"),
        ({"prove_tokenwise": False}, "cannot be switched off"),
        ({"insert_cache": scale_attention}, "cannot be switched off, replaced or moved"),
        *(({"quantise_fp8": enabled}, "The option quantization='fp8'") for enabled in (True, False)),
        ({"match_rope": "off"}, "must be True, False, a function or a dict"),
        (["match_rope"], "must be a list of passes"),
    ],
)
def test_a_mistake_in_transforms_is_an_error_with_the_remedy(model, transforms, message):
    with pytest.raises(OptionError, match=message):
        start(model, transforms=transforms)
