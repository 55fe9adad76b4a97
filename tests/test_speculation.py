"""`speculative_config` on compiled models. tests/runtime/test_speculation.py has the runtime's cases."""

import copy
import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch

from autodeploy import (
    GuidedDecodingParams,
    ModelLoadError,
    NotEnoughMemoryError,
    OptionError,
    SamplingParams,
    speculation,
)
from autodeploy.cli import main
from autodeploy.compile.step_costs import step_cost
from autodeploy.runtime.speculation.policy import Costs, StepCost
from support import vocabularies
from support.engines import assert_follows, exactly, logits_of, random_prompts, small_model, start, token_ids
from support.kinds import CHUNKED, DYNAMIC, SWITCH, compiling, long_model
from support.seq2seq import tiny_seq2seq

NGRAM = {"decoding_type": "NGram"}


def drafting_with(model, **more):
    return {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model": model, **more}}


def blurred(model, noise=0.02):
    """A draft that is often right."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in draft.parameters():
        weight.data += noise * weight.data.std().nan_to_num() * torch.randn(weight.shape, generator=generator)
    return draft


def assert_some_were_accepted_and_some_not(llm):
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.acceptance_length == 1 + stats.accepted_tokens / stats.drafts


@pytest.fixture(scope="module", autouse=True)
def _free_drafts():
    """Beside a tiny target, no draft model would be worth its time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "step_cost", lambda *given: StepCost(0.0, 0.0))
        patch.setattr(speculation, "Costs", lambda *given: Costs(StepCost(1.0, 0.0)))
        yield


@pytest.fixture(scope="module")
def model():
    return small_model("llama", vocab_size=vocabularies.SIZE)


@pytest.fixture(scope="module")
def plain(llama_folder):
    with start(llama_folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def llm(llama_folder, model):
    options = drafting_with(blurred(model, 0.1), max_concurrency=64, max_draft_len=3)
    with start(llama_folder, cuda_graph_config={}, **options) as llm:
        yield llm


def test_greedy_and_seeded_outputs_are_those_without_drafts(llm, plain):
    prompts = random_prompts(1, 7, 30, 12)
    params = [
        exactly(40),
        exactly(25),
        exactly(30, temperature=0.7, top_p=0.9, seed=1, n=2),
        exactly(9, min_p=0.2, seed=2),
    ]
    assert [x.outputs for x in llm.generate(prompts, params)] == [x.outputs for x in plain.generate(prompts, params)]
    assert_some_were_accepted_and_some_not(llm)


def test_logprobs_are_transformers(llm, model):
    assert_follows(model, llm)


def test_drafted_positions_are_drawn_from_transformers_distribution(llm, model):
    """Three tokens jointly, of which the last two come from steps with drafts."""
    (prompt,), top_k, count = random_prompts(4), 3, 1024
    chances = {(): 1.0}
    for _ in range(3):
        tops = {tokens: logits_of(model, [*prompt, *tokens])[-1].double().topk(top_k) for tokens in chances}
        chances = {
            (*tokens, token): chances[tokens] * share
            for tokens, top in tops.items()
            for token, share in zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True)
        }
    before = llm.stats()
    batches = (exactly(4, temperature=2.0, top_k=top_k, seed=seed, n=64) for seed in range(count // 64))
    outputs = [output for params in batches for output in llm.generate(prompt, params).outputs]
    drafted, accepted = (llm.stats()[name] - before[name] for name in ("drafted_tokens", "accepted_tokens"))
    assert accepted > count / 4 and drafted - accepted > count / 4
    seen = Counter(tuple(output.token_ids[:3]) for output in outputs)
    assert seen.keys() <= chances.keys() and count * min(chances.values()) > 3
    assert scipy.stats.chisquare([seen[key] for key in chances], count * np.array([*chances.values()])).pvalue > 1e-4


def test_stop_strings_cut_a_stream_within_a_run(llm, plain):
    text = plain.generate("the cat", exactly(30)).outputs[0].text
    for end in range(6, len(text), 5):
        params = exactly(30, stop=text[end - 3 : end])
        stream = list(llm.generate_async("the cat", params, streaming=True))
        assert stream[-1].outputs == plain.generate("the cat", params).outputs
        assert "".join(result.outputs[0].text_diff for result in stream) == stream[-1].outputs[0].text


def test_a_grammar_holds_beside_requests_with_drafts(llm, plain):
    params = [SamplingParams(guided_decoding=GuidedDecodingParams(regex="(cat|mat){6}")), exactly(30)]
    before = llm.stats().drafts
    assert token_ids(llm.generate(["a", "b"], params)) == token_ids(plain.generate(["a", "b"], params))
    assert llm.stats().drafts > before


def test_lookup_from_the_command_line(llama_folder, plain, tmp_path, monkeypatch, capsys):
    (tmp_path / "engine.yaml").write_text("speculative_config: {max_concurrency: 2, max_draft_len: 9}")
    flags = f"--prompt cat --max-tokens 40 --dtype float32 --config {tmp_path / 'engine.yaml'} --max_draft_len 2"
    started, original = [], speculation.Speculator
    monkeypatch.setattr(speculation, "Speculator", lambda *given: started.append(given[2]) or original(*given))
    with pytest.raises(SystemExit):
        main([str(llama_folder), *flags.split(), "--decoding-type", "NGram"])
    assert plain.generate("cat", SamplingParams(max_tokens=40)).outputs[0].text in capsys.readouterr().out
    assert (started[0].max_draft_len, started[0].max_drafting_batch_size) == (2, 2)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "llama4_text", "deepseek_v3", "bloom"])
def test_kinds_of_attention(model_type):
    model = small_model(model_type)
    with start(model, **CHUNKED, **drafting_with(blurred(model))) as llm:
        assert_follows(model, llm, new_tokens=20)
        assert_some_were_accepted_and_some_not(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_no_draft_crosses_a_change_of_angles(kind):
    dynamic = {"rope_parameters": DYNAMIC, "max_position_embeddings": SWITCH}
    model = long_model() if kind == "longrope" else small_model("llama", **dynamic)
    prompts = [random_prompts(30)[0][:length] for length in (*range(SWITCH - 6, SWITCH + 2), 30)]
    with start(model) as plain, start(model, **drafting_with(model)) as llm:
        for prompt in prompts:
            ours, theirs = (x.generate(prompt, exactly(14, logprobs=0)).outputs[0] for x in (llm, plain))
            assert ours.token_ids == theirs.token_ids
            assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
        assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 0


@pytest.mark.slow
def test_with_the_triton_kernels(model):
    with start(model, attn_backend="triton", **CHUNKED, **drafting_with(blurred(model, 0.1))) as llm:
        assert_follows(model, llm, lengths=(9,), new_tokens=9)
        assert_some_were_accepted_and_some_not(llm)


@pytest.mark.slow
def test_with_several_ranks(llama_folder, model):
    options = {"device": "cpu", "world_size": 2, "max_batch_size": 2, "cuda_graph_config": {}}
    with start(llama_folder, **options, **drafting_with(blurred(model, 0.1))) as llm:
        assert_follows(model, llm)
        assert_some_were_accepted_and_some_not(llm)


@pytest.mark.slow
@pytest.mark.parametrize("size", [vocabularies.SIZE - 40, vocabularies.SIZE + 40])
def test_one_tokenizer_may_have_embeddings_of_two_sizes(size, llama_folder, plain, model, tmp_path):
    draft = copy.deepcopy(model)
    draft.resize_token_embeddings(size, mean_resizing=False)
    draft.save_pretrained(tmp_path)
    vocabularies.byte_level().save_pretrained(tmp_path)
    prompt = [*random_prompts(9)[0], vocabularies.SIZE - 1]
    with start(llama_folder, **drafting_with(tmp_path)) as llm:
        assert llm.generate(prompt, exactly(60)).outputs == plain.generate(prompt, exactly(60)).outputs
        assert llm.stats().accepted_tokens
        last = exactly(9, logprobs=0, logit_bias={vocabularies.SIZE - 1: 100.0})
        assert token_ids([llm.generate(prompt, last)]) == [[vocabularies.SIZE - 1] * 9]


@pytest.mark.slow
def test_what_is_refused(llama_folder, own_llama_folder):
    recurrent = small_model("mamba2", vocab_size=vocabularies.SIZE)
    vocabularies.sentencepiece().save_pretrained(own_llama_folder)
    for target, options, message in [
        (recurrent, {"speculative_config": NGRAM}, "recurrent state"),
        (tiny_seq2seq("t5"), {"speculative_config": NGRAM}, "encoder-decoder"),
        (llama_folder, drafting_with(recurrent), "The draft model: .* recurrent state"),
        (llama_folder, drafting_with(own_llama_folder), "another vocabulary"),
        (llama_folder, drafting_with(small_model("llama")), "256 tokens and the target 320"),
    ]:
        with pytest.raises(OptionError, match=message):
            start(target, **options)
    with pytest.raises(ModelLoadError, match=r"The draft model: .*no-such-folder"):
        start(llama_folder, **drafting_with("./no-such-folder"))


def test_the_two_caches_share_the_memory(llama_folder, monkeypatch):
    """A device with a few megabytes, from which each model's weights and cache are taken as they are allocated."""
    pools, original = [], speculation.start_runner
    with compiling() as compiled, start(llama_folder):
        weights, page = compiled[0].weight_bytes, compiled[0].cache_layout.page_bytes(16)
    total = 2 * weights + 200 * page
    left = iter([total - weights])
    monkeypatch.setattr(speculation, "start_runner", lambda *given: pools.append(original(*given)) or pools[0])
    monkeypatch.setattr(speculation, "free_bytes", lambda device: total)
    monkeypatch.setattr(
        "autodeploy.runtime.memory.free_bytes", lambda device: next(left, 0) or (200 - pools[0].num_pages) * page
    )
    with start(llama_folder, kv_cache_config={"free_gpu_memory_fraction": 0.5}, **drafting_with(llama_folder)) as llm:
        assert pools[0].num_pages == pytest.approx(50, abs=1) and llm.stats().num_pages == pytest.approx(49, abs=1)
        runner = weakref.ref(pools.pop().runner)
    gc.collect()
    assert runner() is None
    monkeypatch.setattr(speculation, "free_bytes", lambda device: 2 * weights)
    with pytest.raises(NotEnoughMemoryError, match="smaller draft"):
        start(llama_folder, **drafting_with(llama_folder))


@pytest.mark.slow
def test_a_draft_as_slow_as_its_target_is_reported_and_not_loaded(llama_folder, monkeypatch, caplog):
    monkeypatch.setattr(speculation, "step_cost", lambda *given: StepCost(1.0, 0.0))
    monkeypatch.setattr(speculation, "start_runner", None)
    with start(llama_folder, **drafting_with(llama_folder)) as llm:
        llm.generate("the", exactly(20))
        assert llm.stats().drafts == 0 and "too slow" in caplog.text


@pytest.mark.slow
def test_a_draft_that_pays_only_in_a_batch_is_used_there(llama_folder, monkeypatch, caplog):
    """Each token of a small step reads experts of its own."""
    monkeypatch.setattr(speculation, "Costs", lambda *given: Costs(StepCost(2.0, 0.0, 20.0, 1 / 16)))
    monkeypatch.setattr(speculation, "step_cost", lambda *given: StepCost(2.0, 0.0))
    with start(llama_folder, **drafting_with(llama_folder)) as llm:
        llm.generate("the", exactly(20))
        assert llm.stats().drafts == 0
        llm.generate("the", exactly(20, temperature=1.0, n=8))
        assert llm.stats().accepted_tokens and "too slow" not in caplog.text


@pytest.mark.slow
def test_more_tokens_read_more_experts():
    model = small_model("mixtral")
    with compiling() as compiled, start(model):
        cost = step_cost(compiled[0], torch.device("cuda"))
    assert cost.expert_share == model.config.num_experts_per_tok / model.config.num_local_experts and cost.experts_s


@pytest.mark.hub
@pytest.mark.slow
def test_lookup_copies_a_text_in_few_steps(monkeypatch):
    from autodeploy.bench.reproduce.speculation import EDIT

    monkeypatch.setattr(speculation, "Costs", lambda *given: Costs(StepCost(1.0, 0.1)))
    messages = [{"role": "user", "content": EDIT}]
    with start("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config=NGRAM, max_seq_len=256) as llm:
        drafted = llm.chat(messages, SamplingParams(max_tokens=45))
        assert llm.stats().steps < 15
        undrafted = llm.chat(messages, SamplingParams(max_tokens=45, logits_processor=lambda *given: None))
    assert drafted.outputs == undrafted.outputs


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_on_a_gpu_no_step_runs_outside_a_graph(model_type, monkeypatch):
    model = small_model(model_type)
    with start(model, max_batch_size=8, max_num_tokens=64, **drafting_with(blurred(model))) as llm:
        monkeypatch.setattr("autodeploy.runtime.runner.Runner._body", None)
        assert_follows(model, llm, new_tokens=20)
        assert_some_were_accepted_and_some_not(llm)
