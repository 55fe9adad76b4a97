"""For tests that look at what a model compiled to."""

from contextlib import contextmanager
from unittest import mock

from autodeploy import llm

CHUNKED = {
    "max_num_tokens": 7,
    "max_batch_size": 4,
    "cuda_graph_config": {},
    "kv_cache_config": {"tokens_per_block": 2},
}


@contextmanager
def compiling():
    """Collects the compiled model of each engine that starts."""
    models, start = [], llm.start_engine
    with mock.patch.object(llm, "start_engine", lambda model, *rest: models.append(model) or start(model, *rest)):
        yield models


def count(model, op):
    return sum(node.target is op for graph in (model.body, model.head) for node in graph.nodes)
