import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.transforms import match_attention, match_rms_norm, match_rope, shape
from support.graphs import apply, export, export_two_layers, only_call, op_names, outcome, randn, token_inputs

SIZE = 8


def both(table):
    return torch.cat((table, table), -1)


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * both(cos) + torch.cat((-second, first), -1) * both(sin)


def halves(x, cos, sin):
    first, second = x[..., : SIZE // 2], x[..., SIZE // 2 :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def every_two(x, cos, sin):
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def assigned(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return out


def assigned_turn(x, cos, sin):
    turned = torch.zeros_like(x)
    turned[..., : SIZE // 2] = -x[..., SIZE // 2 :]
    turned[..., SIZE // 2 :] = x[..., : SIZE // 2]
    return x * both(cos) + turned * both(sin)


def complex_product(x, cos, sin):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos, sin)).flatten(3).type_as(x)


def regrouped(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


INTERLEAVED = {
    **dict.fromkeys([rotate_half, halves, assigned_turn], False),
    **dict.fromkeys([every_two, pairs, assigned, complex_product], True),
}


def inputs(batch=2, tokens=5, size=SIZE):
    """x is (batch, tokens, heads, size); the tables are (tokens, 1, pairs)."""
    angles = randn(tokens, 1, SIZE // 2, seed=1)
    return randn(batch, tokens, 3, size), angles.cos(), angles.sin()


def run(function, size=SIZE, dynamic=True):
    gm = export(function, *inputs(size=size), dynamic=[(0, 1), (0,), (0,)] if dynamic else None)
    return gm, apply(match_rope, gm, inputs(3, 7, size) if dynamic else inputs(size=size))


def head_major(rotate):
    return lambda x, cos, sin: rotate(x.transpose(1, 2), cos[:, 0], sin[:, 0]).transpose(1, 2)


@pytest.mark.parametrize("layout", [lambda rotate: rotate, head_major])
@pytest.mark.parametrize("rotate", INTERLEAVED)
def test_each_spelling_in_either_layout_rotates_the_input_itself(rotate, layout):
    gm, report = run(layout(rotate), dynamic=layout is head_major)
    call = only_call(gm, ops.rope)
    assert (outcome(report), call["interleaved"], call["x"].op) == ((1, []), INTERLEAVED[rotate], "placeholder")
    assert op_names(gm)[-1] == "rope"


@pytest.mark.parametrize("rotate", [pairs, complex_product])
def test_heads_that_are_split_just_before_and_merged_just_after(rotate):
    x, cos, sin = inputs()
    flat = (x.flatten(2), cos, sin)
    gm = export(lambda x, cos, sin: rotate(x.unflatten(2, (3, SIZE)), cos, sin).flatten(2), *flat)
    assert outcome(apply(match_rope, gm, flat)) == (1, [])


def test_pairs_that_are_written_as_halves():
    assert outcome(run(regrouped)[1]) == (1, [])


def concatenated(rotate):
    return lambda x, cos, sin: torch.cat((rotate(x[..., :SIZE], cos, sin), x[..., SIZE:]), -1)


def three_pieces(x, cos, sin):
    first, second = x[..., : SIZE // 2], x[..., SIZE // 2 : SIZE]
    return torch.cat((first * cos + second * -sin, first * sin + second * cos, x[..., SIZE:]), -1)


def overwritten(rotate):
    def partial(x, cos, sin):
        x = x.clone()
        x[..., :SIZE] = rotate(x[..., :SIZE], cos, sin)
        return x

    return partial


@pytest.mark.parametrize(
    "rotate",
    [
        three_pieces,
        *(part(whole) for part in (concatenated, overwritten) for whole in (halves, pairs, complex_product)),
    ],
)
def test_partial_rotation_is_one_op(rotate):
    gm, report = run(head_major(rotate), size=20, dynamic=False)
    call = only_call(gm, ops.rope)
    assert (outcome(report), call["x"].op, shape(call["cos"])[-1]) == ((1, []), "placeholder", SIZE)
    assert op_names(gm)[-1] == "rope"


def test_casts_around_half_precision_are_absorbed():
    x, cos, sin = inputs()
    gm = export(complex_product, x.bfloat16(), cos, sin)
    assert outcome(apply(match_rope, gm, (x.bfloat16(), cos, sin))) == (1, [])
    assert "to" not in op_names(gm)


def leaking(x, cos, sin):
    product = x * both(cos)
    return product + torch.cat((-x[..., 4:], x[..., :4]), -1) * both(sin), product


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x, cos, sin: x * both(cos) + torch.cat((x[..., 4:], -x[..., :4]), -1) * both(sin),
            "its sine has the wrong sign: it rotates the other way",
        ),
        (
            lambda x, cos, sin: x * both(cos) + x.roll(4, -1) * both(sin),
            "it mixes features with tables, but not as a rotation of pairs",
        ),
        (leaking, "its inner value `mul` is also used by `output`"),
    ],
)
def test_near_misses(function, reason):
    assert outcome(run(function, dynamic=False)[1]) == (0, [reason])


def test_latent_attention_is_left_with_no_permute_of_its_heads():
    gm = export_two_layers("deepseek_v3")
    assert outcome(apply([match_rms_norm, match_rope], gm, token_inputs())) == (4, [])
    apply(match_attention, gm, token_inputs())
    from_first_rope = op_names(gm)[op_names(gm).index("rope") :]
    assert not {"permute", "copy", "slice_scatter", "new_empty"} & set(from_first_rope)


def test_a_rotation_that_is_written_to_a_cache():
    def function(x, table, cache):
        two = x.unflatten(-1, (-1, 2))
        first = two[..., 0] * table[..., 0] - two[..., 1] * table[..., 1]
        second = two[..., 1] * table[..., 0] + two[..., 0] * table[..., 1]
        cache[:, :5] = torch.stack((first, second), -1).flatten(3)
        return cache.sum(1)

    x, *tables = inputs()
    example = (x, torch.stack(tables, -1), torch.zeros(2, 9, 3, SIZE))
    assert outcome(apply(match_rope, export(function, *example), example)) == (1, [])
