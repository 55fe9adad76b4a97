"""Counts of the work that would make a deep model slow to compile."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from autodeploy import export
from autodeploy.compile.model import Mesh
from autodeploy.compile.pipeline import compile_exported
from autodeploy.frontend.export import export_source
from autodeploy.frontend.info import ModelSource
from autodeploy.transforms.fakes import fake_call, sharing_results
from autodeploy.transforms.graph import aten
from support.engines import small_model


def test_export_records_no_stacks_and_no_pass_writes_the_graphs_code(monkeypatch):
    written, python_code = [], Graph.python_code
    monkeypatch.setattr(Graph, "python_code", lambda *args, **kw: written.append(0) or python_code(*args, **kw))
    model = small_model("llama", num_hidden_layers=1)
    exported = export_source(ModelSource(model, None, False, {}, True), {})
    assert not any(
        node.stack_trace
        for node in exported.gm.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    )
    written.clear()
    compile_exported(exported, mesh=Mesh(2))
    assert not written


def test_the_graph_that_users_get_is_an_ordinary_one():
    gm = export(small_model("llama", num_hidden_layers=1), weights=False)
    assert type(gm).__bases__ == (GraphModule,) and gm.graph.owning_module is gm and gm.meta["loaded"]


def test_like_calls_share_a_fake_result_but_for_sizes_that_depend_on_data():
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x, same = (mode.from_tensor(torch.ones(3, dtype=torch.long), static_shapes=True) for _ in range(2))
    with sharing_results():
        sums = [fake_call(mode, aten.add.Tensor, args, {}) for args in ((x, 1), (same, 1), (x, 1.0))]
        counts = {str(fake_call(mode, aten.nonzero.default, (y,), {}).shape) for y in (x, same)}
    assert sums[0] is sums[1] and sums[2].is_floating_point() and len(counts) == 2
