"""The user's own code in a model is compiled with it, or refused."""

import threading

import pytest
import torch
from torch.nn.utils import prune
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface, batched_mm_experts_forward
from transformers.masking_utils import eager_mask
from transformers.models.llama import modeling_llama

from autodeploy import ModelLoadError, UnsupportedModelError
from support.engines import assert_follows, small_model, start

EAGER = modeling_llama.eager_attention_forward


def one_layer(model_type="llama"):
    return small_model(model_type, num_hidden_layers=1)


def assert_compiles(model):
    with start(model) as llm:
        assert_follows(model, llm, lengths=(9,), new_tokens=2)


def sharper(module, query, *args, **kwargs):
    return EAGER(module, 3 * query, *args, **kwargs)


def test_registered_attention_and_experts_functions(monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "own", sharper)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "own", eager_mask)
    monkeypatch.setitem(ExpertsInterface._global_mapping, "own", lambda *args: 2 * batched_mm_experts_forward(*args))
    model = one_layer("mixtral")
    model.config._attn_implementation = model.config._experts_implementation = "own"
    assert_compiles(model)


def test_a_replaced_eager_attention_a_hook_and_pruning(monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    model, direction = one_layer(), torch.linspace(-1, 1, 64)
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + direction)
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    assert_compiles(model)


def test_a_hook_that_tells_the_prompt_from_the_output_is_refused():
    model = one_layer()
    model.model.norm.register_forward_hook(lambda module, args, output: output + 1 if output.shape[1] > 1 else None)
    with pytest.raises(UnsupportedModelError, match="another path for a single token"):
        start(model)


def test_a_branch_at_one_length_is_refused_with_its_line():
    def at_a_hundred(module, args, output):
        if output.shape[1] == 100:
            return 2 * output

    model = one_layer()
    model.model.norm.register_forward_hook(at_a_hundred)
    with pytest.raises(UnsupportedModelError, match=r"model.norm, at `if output.shape\[1\] == 100:`, .* length of 100"):
        start(model)


def test_a_hook_that_writes_to_the_mask_is_refused():
    def knock_out(module, args, kwargs):
        kwargs["attention_mask"][..., 0] -= 100

    model = one_layer()
    model.model.layers[0].self_attn.register_forward_pre_hook(knock_out, with_kwargs=True)
    with pytest.raises(UnsupportedModelError, match="edits its own attention mask"):
        start(model)


def test_a_hook_that_reads_attention_weights_is_refused():
    def scale_by_peak(module, args, output):
        return output if output[1] is None else (output[0] * output[1].amax((1, 3))[..., None], output[1])

    model = one_layer()
    model.model.layers[0].self_attn.register_forward_hook(scale_by_peak)
    with pytest.raises(UnsupportedModelError, match=r"attention weights of model\.layers\.0\.self_attn"):
        start(model)


def test_a_table_of_positions_bounds_the_context():
    model = one_layer("gpt2")
    model.transformer.wpe = torch.nn.Embedding(20, 64)
    with start(model) as llm:
        assert len(llm.generate([3] * 15).outputs[0].token_ids) == 5


def test_a_model_that_cannot_be_copied_is_refused():
    model = one_layer()
    model.lock = threading.Lock()
    with pytest.raises(ModelLoadError, match=r"cannot be copied.*lock"):
        start(model)
