import itertools
import pickle
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from autodeploy.errors import OptionError
from autodeploy.transforms import (
    Miss,
    Report,
    Site,
    diff,
    draw,
    graph_pass,
    match_activation,
    match_attention,
    match_moe,
    match_rms_norm,
    match_rope,
    op,
    rewrite,
    run_passes,
    summary,
)
from autodeploy.transforms.graph import aten, calls
from autodeploy.transforms.repeats import fold_paths
from support.graphs import Function, export, export_two_layers, randn

SVG = "{http://www.w3.org/2000/svg}"
LATE_EPSILON = "its epsilon is outside the square root"


def norm(m, x):
    return m.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def almost_norm(m, x):
    return m.w * (x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6))


def stack(*norms):
    def block(function):
        return Function(lambda m, x: x + m.mix(m.norm(x)), norm=Function(function, w=(8,)), mix=nn.Linear(8, 8))

    def forward(m, x):
        for layer in m.blocks:
            x = layer(x).tanh()
        return x

    return export(Function(forward, blocks=nn.ModuleList(map(block, norms))), randn(2, 5, 8), dynamic=(1,))


@pytest.fixture(scope="module")
def report():
    return match_rms_norm(stack(norm, norm, norm, almost_norm, almost_norm))


def panels(drawing):
    """For each graph in a drawing, its boxes: the outline's attributes, with `label` and `caption`."""
    found = []
    for group in ElementTree.fromstring(drawing.svg).iter(f"{SVG}g"):
        boxes = [box for box in group if box.find(f"{SVG}title") is not None]
        texts = [
            dict(zip(("label", "caption"), (x.text for x in box.iter(f"{SVG}text")), strict=True)) for box in boxes
        ]
        found += [[box.find(f"{SVG}rect").attrib | text for box, text in zip(boxes, texts, strict=True)]] * bool(boxes)
    return found


def labels(boxes):
    return [box["label"] for box in boxes]


@pytest.mark.parametrize(
    ("numbers", "folded"),
    [([3], "3"), ([0, 1, 2, 2], "{0-2}"), ([10, 0, 1, 9, 5], "{0-1,5,9-10}"), (range(1, 12, 2), "{1,3,...,11}")],
)
def test_paths_fold_by_their_numbers(numbers, folded):
    assert fold_paths(f"h.{number}.ln_1" for number in numbers) == f"h.{folded}.ln_1"


def test_the_table_has_one_row_for_repeated_layers(report):
    assert [(*row.cells, row.bad) for row in summary(report).rows] == [
        ("match_rms_norm", "3 matched", "blocks.{0-2}.norm", "6 ops → rms_norm", False),
        ("match_rms_norm", "2 missed", "blocks.{3-4}.norm", LATE_EPSILON, True),
    ]
    assert repr(report) == f"match_rms_norm: 3 matched, 2 missed\n  blocks.{{3-4}}.norm: {LATE_EPSILON}"
    assert report._repr_html_().count("<tr") == 3


def test_misses_share_a_row_when_only_the_nodes_that_they_name_differ():
    reasons = ["`mul` is used by `add_1`", "`mul_7` is used by `add_12`", "`mul_9` is used by `sub`"]
    misses = [Site(f"layers.{index}", "node", reason) for index, reason in enumerate(reasons)]
    assert [row.cells[2] for row in summary(Report("mine", misses=misses)).rows] == ["layers.{0-1}", "layers.2"]


def test_the_diff_shows_one_layer_and_counts_the_rest(report):
    lines = diff(report).lines
    removed, added = ([re.search(r"= (\w+)", x)[1] for x in lines if x[0] == sign] for sign in "-+")
    assert (removed, added) == (["pow", "mean", "add", "rsqrt", "mul", "mul"], ["rms_norm"])
    assert any(line.endswith("(inputs_0, blocks.0.norm.w, 1e-06)") for line in lines)
    assert [line for line in lines if line[0] == "@"] == [
        "@ blocks.0: one of 3 alike",
        "@ blocks.{1-2}: folded, 12 lines removed and 2 added",
    ]
    assert repr(diff(report, module="blocks.3")) == "@ no change"


def test_the_drawing_has_one_layer_of_each_kind_with_matches_and_misses_coloured(report):
    before, after = panels(drawing := draw(report))
    assert "blocks.0: one of 3 alike" in drawing.svg and "blocks.3: one of 2 alike" in drawing.svg
    assert labels(after).count("linear") == 2 and {"blocks.{1-2}", "blocks.4"} < set(labels(after))
    (new,) = (box for box in after if box["label"] == "rms_norm")
    assert new["caption"] == "norm 2\N{MULTIPLICATION SIGN}?\N{MULTIPLICATION SIGN}8"
    assert labels(box for box in before if box["fill"] == new["fill"]) == ["pow · mean · add · rsqrt", "mul · mul"]
    assert labels(box for box in after if "stroke-dasharray" in box) == ["pow · mean · sqrt · add", "div · mul"]


def test_a_drawing_narrows_to_a_module(report):
    before, after = panels(draw(report, module="blocks.1.norm"))
    assert labels(after) == ["tanh", "rms_norm"] and len(before) == 3
    with pytest.raises(OptionError, match=r"Unknown module 'block\.1'\. Did you mean 'blocks\.1'\?"):
        draw(report, module="block.1")


def test_a_graph_is_drawn_as_it_is_and_left_unchanged(tmp_path):
    gm = export(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), randn(4))
    code = gm.code
    (boxes,) = panels(drawing := draw(gm, labels={"relu": "mine"}))
    assert labels(boxes) == ["input_1", "linear", "relu", "linear", "output"] and gm.code == code
    assert boxes[1]["fill"] == boxes[3]["fill"] != boxes[2]["fill"]
    drawing.save(tmp_path / "graph.svg")
    assert ElementTree.parse(tmp_path / "graph.svg").getroot().tag == f"{SVG}svg"


def test_experts_fold_into_a_box_that_reads_their_shared_input():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for _ in range(6))
    gm = export(Function(lambda m, x: torch.stack([e(x) for e in m.experts]), experts=experts), randn(4))
    (boxes,) = panels(draw(gm))
    assert labels(boxes) == ["inputs_0", "linear", "relu", "linear", "inputs_0", "experts.{1-5}", "stack", "output"]


@pytest.mark.parametrize("model_type", ["qwen3_moe", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_boxes_never_overlap_and_a_drawing_is_repeatable(model_type):
    passes = [match_rms_norm, match_rope, match_attention, match_activation, match_moe]
    reports = run_passes(export_two_layers(model_type), passes)
    before, after = panels(drawing := draw(reports))
    assert labels(after).count("attention") == 1 and drawing.svg == draw(reports).svg
    for a, b in itertools.chain(itertools.combinations(before, 2), itertools.combinations(after, 2)):
        left, right = sorted((a, b), key=lambda box: float(box["x"]))
        assert a["y"] != b["y"] or float(left["x"]) + float(left["width"]) < float(right["x"])


def test_edits_that_a_pass_does_not_report_are_shown_and_later_passes_do_not_change_them():
    def to_sine(gm):
        calls(gm, aten.exp)[0].target = aten.sin.default

    def swap(gm):
        (node,) = calls(gm, aten.sub)
        node.args = node.args[::-1]

    first, second, _ = reports = run_passes(export(lambda x: x.exp() - x, randn(4)), [to_sine, swap, match_rope])
    assert diff(first, context=0).lines[2:4] == ["- exp = exp(inputs_0)", "+ exp = sin(inputs_0)"]
    assert diff(second, context=0).lines[2:4] == ["- sub = sub(exp, inputs_0)", "+ sub = sub(inputs_0, exp)"]
    assert summary(reports).rows[0].cells == ("to_sine", "edited", "", "exp → sin")
    assert "No match or miss: match_rope." in reports._repr_html_()


def test_a_report_is_plain_data(report):
    assert draw(pickle.loads(pickle.dumps(report))).svg == draw(report).svg


def test_the_users_text_stays_text():
    name, reason = "<b>&x", '<script>alert("[red]")</script>\x1b'

    @graph_pass
    def decline(gm):
        def rule(match):
            raise Miss(reason)

        return rewrite(gm, op(aten.relu, ...), rule)

    report = decline(export(nn.Sequential(nn.ReLU()), randn(4)))
    report.name = name
    for ops in (report.before, report.after):
        ops["relu"] = ops["relu"]._replace(module=name)
    for html in (report._repr_html_(), draw(report)._repr_html_()):
        parser, tags, texts = HTMLParser(), [], []
        parser.handle_starttag, parser.handle_data = lambda tag, _, tags=tags: tags.append(tag), texts.append
        parser.feed(html)
        assert not {"script", "b"} & set(tags) and name in "".join(texts) and reason[:-1] in "".join(texts)
    assert panels(draw(report))[0][1]["caption"].startswith(name)
    assert reason[:-1] in repr(summary(report)) and "\x1b" not in repr(summary(report))


def test_what_cannot_be_shown_is_an_error_with_the_remedy():
    with pytest.raises(TypeError, match="not Linear"):
        draw(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="Give the report of a `graph_pass`"):
        diff(Report())
    with pytest.raises(TypeError, match=r"returned .*Edit the graph in place"):
        run_passes(export(torch.exp, randn(4)), [lambda gm: gm])
