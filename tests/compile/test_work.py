"""Counts of the work that would make a deep model slow to compile."""

import torch
from torch.fx import Graph, GraphModule

from autodeploy import export
from autodeploy.compile.pipeline import compile_exported
from autodeploy.frontend.export import export_source
from autodeploy.frontend.info import ModelSource
from support.engines import small_model


def test_export_records_no_stacks_and_no_pass_writes_the_graphs_code(monkeypatch):
    written, python_code = [], Graph.python_code
    monkeypatch.setattr(Graph, "python_code", lambda *args, **kw: written.append(0) or python_code(*args, **kw))
    model = small_model("llama")
    exported = export_source(ModelSource(model, None, False, {}, True), {})
    assert not any(
        node.stack_trace
        for node in exported.gm.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    )
    written.clear()
    compile_exported(exported)
    assert not written


def test_the_graph_that_users_get_is_an_ordinary_one():
    gm = export(small_model("llama"), weights=False)
    assert type(gm).__bases__ == (GraphModule,) and gm.graph.owning_module is gm and gm.meta["loaded"]
