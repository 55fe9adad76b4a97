"""What the front end stands in for, and multimodal checkpoints."""

import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText

import autodeploy
from autodeploy import OptionError, UnsupportedModelError
from autodeploy import custom_ops as ops
from autodeploy.frontend.tokenizer import load_tokenizer, render_chat
from autodeploy.transforms import absorb_latents, insert_cache, match_attention, match_rope, run_passes
from support import vocabularies
from support.engines import assert_follows, exactly, logits_of, random_prompts, small_model, start, token_ids
from support.graphs import outcome, token_inputs
from support.kinds import compiling, count
from support.tiny_models import randomize, tiny_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model_type", ["gemma3", "llama4", "mistral3", "qwen3_5"])
def test_the_text_model_of_a_multimodal_checkpoint(model_type, tmp_path):
    model = AutoModelForImageTextToText.from_config(tiny_config(model_type), attn_implementation="eager")
    randomize(model.eval()).save_pretrained(tmp_path)
    with compiling() as compiled, start(tmp_path) as llm:
        assert_follows(model, llm, lengths=(2, 20), new_tokens=2)
        with pytest.raises(OptionError, match="multi_modal_data"):
            llm.generate({"prompt_token_ids": [3], "multi_modal_data": {"image": []}})
    assert "vis" not in repr(compiled[0].recipes)


def test_layers_that_share_keys_share_a_cache():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "global_head_dim": 32, "sliding_window": 8}
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    config = transformers.Gemma4TextConfig(vocab_size=256, vocab_size_per_layer_input=256, **sizes, **layers)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval())
    with compiling() as compiled, start(model, max_num_tokens=7) as llm:
        assert_follows(model, llm, lengths=(2, 20), new_tokens=2)
    assert (count(compiled[0], ops.paged_attention), len(compiled[0].cache_layout.layers)) == (4, 2)


def test_a_scan_that_computes_something_else_is_refused(monkeypatch):
    model, source = small_model("qwen3_next"), transformers.models.qwen3_next.modeling_qwen3_next
    scan = source.torch_chunk_gated_delta_rule
    monkeypatch.setattr(source, "l2norm", lambda x, dim, eps: x)
    with pytest.raises(UnsupportedModelError, match="`torch_chunk_gated_delta_rule` does not compute"):
        autodeploy.export(model)
    assert source.torch_chunk_gated_delta_rule is scan


@pytest.mark.parametrize("model_type", ["kimi_linear", "deepseek_v32"])
def test_the_graph_equals_the_model_after_every_pass(model_type):
    model, inputs = small_model(model_type), token_inputs()
    gm = autodeploy.export(model)
    torch.testing.assert_close(gm(*inputs)[0], logits_of(model, inputs[0][0].tolist()), atol=1e-4, rtol=0)
    reports = run_passes(gm, [match_rope, match_attention, absorb_latents, insert_cache], verify=inputs)
    assert outcome(reports[2]) == (1 if model_type == "kimi_linear" else 2, [])


@pytest.mark.parametrize("change", ["choice", "padding"])
def test_sparse_attention_that_chooses_otherwise_is_refused(monkeypatch, change):
    model, source = small_model("deepseek_v32"), transformers.models.deepseek_v32.modeling_deepseek_v32
    if not hasattr(source, "select_indexer_tokens"):
        pytest.skip("this transformers chooses keys without helpers")
    if change == "choice":
        select = source.select_topk_indices
        monkeypatch.setattr(source, "select_topk_indices", lambda scores, budget: select(scores, budget).clamp(max=3))
    else:
        count = source.create_compression_mask
        monkeypatch.setattr(source, "create_compression_mask", lambda **given: (count(**given) - 1).clamp(min=0))
    with pytest.raises(UnsupportedModelError, match="does not compute" if change == "choice" else "neither causal"):
        autodeploy.export(model)


def test_a_position_table_with_an_offset_bounds_the_context():
    with compiling() as compiled, start(small_model("roberta", max_position_embeddings=34, pad_token_id=1)):
        assert compiled[0].max_seq_len == 32


def test_model_kwargs_on_a_config_that_holds_infinity(tmp_path):
    model = small_model("mamba2")
    model.save_pretrained(tmp_path)
    with start(tmp_path, model_kwargs={"use_cache": True}) as llm:
        assert_follows(model, llm, lengths=(9,), new_tokens=2)


@torch.no_grad()
def test_a_scan_may_exceed_the_range_of_float16():
    model, (prompt,) = small_model("mamba2"), random_prompts(60)
    for layer in model.backbone.layers:
        layer.mixer.in_proj.weight *= 12
        layer.mixer.A_log.fill_(-5)
    with start(model, dtype="float16") as llm:
        assert token_ids(llm.generate([prompt], exactly(1))) == [[logits_of(model, prompt)[-1].argmax()]]


def test_a_chat_template_that_only_the_processor_has(tmp_path):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "<{{ messages[0].content }}>"}')
    assert render_chat(load_tokenizer(tmp_path, False), [{"role": "user", "content": "Hi"}]) == "<Hi>"
