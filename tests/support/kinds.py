"""For tests that look at what a model compiled to."""

from contextlib import contextmanager
from unittest import mock

from autodeploy import llm
from support.engines import small_model

CHUNKED = {
    "max_num_tokens": 7,
    "max_batch_size": 4,
    "cuda_graph_config": {},
    "kv_cache_config": {"tokens_per_block": 2},
}
SWITCH = 16
LONG = {"rope_type": "longrope", "rope_theta": 1e2, "original_max_position_embeddings": SWITCH, "factor": 16.0}
LONG |= {"short_factor": [1.0 + 0.1 * i for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e2, "factor": 4.0}


def long_model(model_type="phi3", **rope):
    return small_model(model_type, rope_parameters=LONG | rope, original_max_position_embeddings=SWITCH)


@contextmanager
def compiling():
    """Collects the compiled model of each engine that starts."""
    models, start = [], llm.start_engine
    with mock.patch.object(llm, "start_engine", lambda model, *rest: models.append(model) or start(model, *rest)):
        yield models


def count(model, op):
    return sum(node.target is op for graph in (model.body, model.head) for node in graph.nodes)
