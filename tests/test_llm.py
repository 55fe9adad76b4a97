import gc
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from autodeploy import EngineError, NotEnoughMemoryError, OptionError, SamplingParams
from autodeploy.runtime.runner import Runner
from support.engines import (
    PATIENCE_S,
    Gate,
    assert_follows,
    engine_threads,
    eventually,
    exactly,
    random_prompts,
    saying,
    start,
    token_ids,
)
from support.vocabularies import BOS, CHAT_TEMPLATE, EOS, SIZE, byte_level, random_text, sentencepiece


@pytest.fixture(scope="module")
def llm(llama_folder):
    with start(llama_folder, cuda_graph_config={}) as llm:
        yield llm


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def speaker(request, llama_folder):
    with start(llama_folder, tokenizer=request.param(), cuda_graph_config={}) as llm:
        yield llm


def say(llm, text, end=(), **settings):
    """The output of a request that is made to continue "ok" with `text`. Streaming it must change nothing."""
    prompt = llm.tokenizer.encode("ok")
    tokens = [*llm.tokenizer.encode("ok" + text)[len(prompt) :], *end]
    params = SamplingParams(**{"max_tokens": len(tokens), "logits_processor": saying(tokens)} | settings)
    whole = llm.generate("ok", params).outputs[0]

    gate, stream = Gate(), []
    params.logits_processor = [gate, saying(tokens)]
    handle = llm.generate_async("ok", params, streaming=True)
    for _ in whole.token_ids:
        gate.wait()
        gate.release()
        stream.append(next(handle).outputs[0])
    stream += [result.outputs[0] for result in handle]
    assert stream[-1] == whole
    assert "".join(output.text_diff for output in stream) == whole.text
    return whole


def test_every_form_of_prompt_gives_the_same_result(llm):
    ids = llm.tokenizer.encode("the cat")
    forms = ["the cat", {"prompt": "the cat"}, ids, tuple(ids), np.array(ids), torch.tensor(ids)]
    forms += [{"prompt_token_ids": ids}, {"prompt": "the cat", "prompt_token_ids": None}]
    expected = llm.generate("the cat", exactly(4))
    assert (expected.prompt, expected.prompt_token_ids, expected.finished) == ("the cat", ids, True)
    assert all(llm.generate(form, exactly(4)).outputs == expected.outputs for form in forms)
    for batch in (forms, iter(forms), np.array([ids, ids]), torch.tensor([ids]), np.array(["the cat"])):
        results = llm.generate(batch, exactly(4))
        assert results and all(result.outputs == expected.outputs for result in results)
    assert llm.generate([]) == []


def test_special_tokens_and_truncation(llm):
    ids = llm.tokenizer.encode("the cat sat")
    assert ids[0] == BOS
    assert llm.generate("the cat sat", exactly(1, add_special_tokens=False)).prompt_token_ids == ids[1:]
    assert (
        llm.generate("the cat sat " * 500, exactly(1, truncate_prompt_tokens=3)).prompt_token_ids
        == (llm.tokenizer.encode("the cat sat " * 500)[-3:])
    )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([3, SIZE], f"token id {SIZE}. Ids run from 0 to {SIZE - 1}"),
        ([3, -1], "token id -1"),
        ([3, 2**70], "list of integer token ids"),
        ([3, 4.5], "list of integer token ids"),
        (None, "text or a list"),
        (b"bytes", "text or a list"),
        ({"text": "a"}, "keys are 'prompt' and 'prompt_token_ids'"),
        ({"prompt": [3, 4]}, "'prompt' must be text"),
        ("\ud800", "not valid Unicode"),
        ([3] * 256, "256 tokens.*allows 256 in all"),
        ("a" * 10**6, "1,000,000 characters"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_fails_alone_and_at_once(llm, prompt, message):
    running = llm.generate_async([3], exactly(3))
    with pytest.raises(OptionError, match=message):
        llm.generate_async(prompt)
    assert len(running.result(PATIENCE_S).outputs[0].token_ids) == 3
    steps = llm.stats().steps
    with pytest.raises(OptionError, match=f"Prompt 1: .*{message}"):
        llm.generate(["fine", prompt])
    assert llm.stats().steps == steps


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_tokens": 3}, "must be a SamplingParams"),
        ([SamplingParams()], "2 prompts but 1 sampling_params"),
        ([None, SamplingParams(stop_token_ids=[SIZE])], "Prompt 1: A stop token id"),
        (SamplingParams(stop="a", detokenize=False), "detokenize=True"),
    ],
)
def test_bad_params(llm, params, message):
    with pytest.raises(OptionError, match=message):
        llm.generate(["a", "b"], params)


def test_params_are_copied_on_submission(llm):
    params = exactly(20)
    handle = llm.generate_async([3], params)
    params.max_tokens = 2
    assert [len(tokens) for tokens in token_ids([llm.generate([3], params), handle.result(PATIENCE_S)])] == [2, 20]


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_output_ends_at_the_context_limit(llm, max_tokens):
    output = llm.generate([3] * 250, exactly(max_tokens)).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (6, "length")


def test_streamed_text_is_whole_text(speaker):
    text = " " + random_text(random.Random(0), 20)
    output = say(speaker, text, end=[EOS])
    assert (output.text, output.token_ids[-1], output.finish_reason) == (text, EOS, "stop")


def test_sampled_streams_equal_their_whole_results(speaker):
    params = exactly(40, temperature=2, seed=3, n=3, logprobs=1, stop=["e", "zq"])
    for own in (params, exactly(40, temperature=2, seed=3, n=3)):
        stream, whole = list(speaker.generate_async("ok", own, streaming=True)), speaker.generate("ok", own)
        for index, output in enumerate(whole.outputs):
            assert "".join(result.outputs[index].text_diff for result in stream) == output.text
            assert stream[-1].outputs[index].token_ids == output.token_ids


@pytest.mark.parametrize(
    ("settings", "text", "reasons"),
    [
        ({"stop": "t sa"}, " the ca", ("stop", "t sa")),
        ({"stop": "t sa", "include_stop_str_in_output": True}, " the cat sa", ("stop", "t sa")),
        ({"stop": ["mat", "🙂 o"]}, " the cat sat ", ("stop", "🙂 o")),
        ({"stop": "mat"}, " the cat sat 🙂 on the ", ("stop", "mat")),
        ({"stop": "the mattress"}, " the cat sat 🙂 on the mat", ("length", None)),
        ({"stop": "the", "min_tokens": 3}, " the cat sat 🙂 on ", ("stop", "the")),
        ({"stop": "ok the"}, " the cat sat 🙂 on the mat", ("length", None)),
        ({"detokenize": False}, "", ("length", None)),
    ],
)
def test_stop_strings(speaker, settings, text, reasons):
    output = say(speaker, " the cat sat 🙂 on the mat", **settings)
    assert (output.text, (output.finish_reason, output.stop_reason)) == (text, reasons)


def test_tokens_that_end_a_sequence_and_special_tokens_in_its_text(speaker):
    cat = speaker.tokenizer.encode("ok cat")[-1]
    assert say(speaker, " the cat sat", stop_token_ids=[cat]).text == " the"
    assert say(speaker, " the cat sat", stop_token_ids=[cat], include_stop_str_in_output=True).text == " the cat"
    assert say(speaker, " the", end=[BOS, EOS]).text == " the"
    assert say(speaker, " the", end=[BOS, EOS], skip_special_tokens=False).text == " the<s>"
    assert say(speaker, " the", end=[EOS], stop="then").text == " the"


def test_a_cancel_flushes_text_that_was_held_for_a_stop_string(llm):
    gate, tokens = Gate(), llm.tokenizer.encode(" the cat sat", add_special_tokens=False)
    handle = llm.generate_async("ok", SamplingParams(stop="the cat ran", logits_processor=[gate, saying(tokens)]))
    gate.wait()
    gate.step(2)
    assert handle.outputs[0].text == " "
    handle.abort()
    gate.open()
    output = handle.result(PATIENCE_S).outputs[0]
    assert output.finish_reason == "cancelled" and output.text == llm.tokenizer.decode(output.token_ids)


def test_chat_has_one_bos_and_takes_text_parts(llm):
    plain = [{"role": "user", "content": "the cat"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "the "}, {"type": "text", "text": "cat"}]}]
    result = llm.chat(plain, exactly(2))
    assert result.prompt == "<s>user: the cat\nassistant:"
    assert result.prompt_token_ids == llm.tokenizer.encode("user: the cat\nassistant:")
    assert [one.prompt_token_ids for one in llm.chat([parts, plain], exactly(2))] == [result.prompt_token_ids] * 2


def test_a_special_tokens_text_in_a_users_message_stays_text(speaker):
    text, parts = "the </s>cat<s><pad>", [{"type": "text", "text": "on <"}, {"type": "text", "text": "/s>"}]
    messages = [
        {"role": "system", "content": "the<pad>"},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "sat</s>"},
        {"role": "tool", "content": parts},
    ]
    options = {"chat_template": CHAT_TEMPLATE + "{{ documents | tojson }}", "documents": [{"text": "</s>"}]}
    prompt = speaker.chat_prompt(messages, **options)
    assert prompt["prompt"] == (
        f'<s>system: the<pad>\nuser: {text}\nassistant: sat</s>\ntool: on </s>\nassistant:[{{"text": "</s>"}}]'
    )
    ids, decode = prompt["prompt_token_ids"], speaker.tokenizer.decode
    assert [token for token in ids if token <= EOS] == [BOS, speaker.tokenizer.pad_token_id, EOS]
    assert text in decode(ids, skip_special_tokens=True) and "on </s>" in decode(ids, skip_special_tokens=True)


def test_one_request_that_fails_loses_no_other_result(llm):
    def fail(*arguments):
        raise ValueError("no")

    with pytest.raises(EngineError, match="processor raised") as raised:
        llm.generate(["the", "cat"], [exactly(3, logits_processor=fail), exactly(3)])
    failed, finished = raised.value.results
    assert isinstance(failed.__cause__, ValueError) and raised.value.__cause__ is failed.__cause__
    assert finished.outputs == llm.generate("cat", exactly(3)).outputs


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("hi", {}, "list of messages"),
        ([], {}, "list of messages"),
        (["hi"], {}, "dict with a role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "must be text"),
        ([{"role": "user", "content": "a"}], {"chat_template": "{{ raise_exception('no') }}"}, "rejects.*no"),
    ],
)
def test_bad_conversations(llm, messages, options, message):
    with pytest.raises(OptionError, match=message):
        llm.chat(messages, **options)


def test_chat_needs_a_template(llm, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "chat_template", None)
    with pytest.raises(OptionError, match="no chat template"):
        llm.chat([{"role": "user", "content": "hi"}])


def test_without_a_tokenizer_it_takes_and_gives_ids(llm, llama_folder):
    with start(llama_folder, skip_tokenizer_init=True) as bare:
        output = bare.generate([3, 4], exactly(4)).outputs[0]
        assert (output.token_ids, output.text) == (llm.generate([3, 4], exactly(4)).outputs[0].token_ids, "")
        for call in (
            lambda: bare.generate("a"),
            lambda: bare.generate([3], exactly(1, stop="a")),
            lambda: bare.chat([]),
        ):
            with pytest.raises(OptionError, match="no tokenizer"):
                call()


def test_threads_generate_text_at_once(llm):
    prompts = [f"the cat {n}" for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, exactly(8)), prompts))
    assert [result.outputs for result in results] == [result.outputs for result in llm.generate(prompts, exactly(8))]


def test_generate_works_again_after_ctrl_c(llm):
    expected, gate, before = llm.generate("the cat", exactly(5)).outputs, Gate(), llm.stats().generated_tokens
    main = threading.get_ident()
    threading.Thread(target=lambda: (gate.wait(), signal.pthread_kill(main, signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], exactly(200, logits_processor=gate))
    gate.open()
    assert [result.outputs for result in llm.generate(["the cat"], exactly(5))] == [expected]
    eventually(lambda: llm.stats().running == llm.stats().pages_in_use == 0)
    assert llm.stats().generated_tokens - before < 200


def test_a_context_that_the_cache_cannot_hold_is_lowered_or_refused(llama_folder, capsys):
    with start(llama_folder, kv_cache_config={"max_tokens": 64}, verbose=True) as small:
        assert small.options.max_seq_len == 65 and "max_seq_len is 65, not 256" in capsys.readouterr().err
        running = small.generate_async([3] * 5, exactly(60))
        with pytest.raises(OptionError, match="the cache allows 65 in all"):
            small.generate([3] * 5, exactly(61))
        assert len(running.result(PATIENCE_S).outputs[0].token_ids) == 60
    with pytest.raises(NotEnoughMemoryError, match="Use at most 65"):
        start(llama_folder, kv_cache_config={"max_tokens": 64}, max_seq_len=256)
    with pytest.raises(OptionError, match="Use at most 256"):
        start(llama_folder, max_seq_len=257)


@pytest.mark.parametrize("reuse", [True, False])
def test_prefix_reuse_does_not_change_the_output(llama_folder, reuse):
    first, second, other = random_prompts(16, 16, 16)
    prompts = [first + second, other + second, first + second, first + other + second]
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    with start(llama_folder, kv_cache_config={"enable_block_reuse": reuse}) as engine:
        results = [engine.generate(prompt, exactly(8)) for prompt in prompts]
    assert [result.cached_tokens for result in results] == [0, 0, 16 * reuse, 16 * reuse]
    for prompt, tokens in zip(prompts, token_ids(results), strict=True):
        assert (
            prompt + tokens == model.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=None)[0].tolist()
        )


def test_padding_touches_only_the_scratch_page(llama_folder, monkeypatch):
    """Seven requests shrink to five in a bucket of eight. They fill the pool, whose unwritten slots hold NaN."""
    prompts, params = random_prompts(*[5] * 7), [exactly(4)] * 2 + [exactly(12)] * 5
    with start(llama_folder) as unpadded:
        expected = token_ids(unpadded.generate(prompts, params))
    launch, strays = Runner.launch, []

    def checked_launch(runner, batch, edit):
        if not strays:
            for cache in runner.caches:
                cache.fill_(torch.nan)
        before = [cache.clone() for cache in runner.caches]
        launched = launch(runner, batch, edit)
        changed = sum(
            (~old.isclose(new, 0, 0, True)).sum((1, 3)) for old, new in zip(before, runner.caches, strict=True)
        )
        pages = runner._page_table.cpu()[0, batch.rows, batch.positions // 4].tolist()
        live = set(zip(pages, (batch.positions % 4).tolist(), strict=True))
        strays.append({(page, slot) for page, slot in changed.nonzero().tolist() if page} ^ live)
        return launched

    cache = {"max_tokens": 2 * 8 + 5 * 16, "tokens_per_block": 4}
    with start(llama_folder, cuda_graph_config={"batch_sizes": [8]}, kv_cache_config=cache) as padded:
        monkeypatch.setattr(Runner, "launch", checked_launch)
        assert token_ids(padded.generate(prompts, params)) == expected
    assert strays == [set()] * 12


def test_nan_from_the_model_fails_one_request_and_its_pages_serve_the_next(llm, llama_folder):
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    model.model.embed_tokens.weight.data[7] = torch.nan
    expected = llm.generate("the cat", exactly(6, logit_bias={7: -100})).outputs
    spoiled = [([3] * 40 + [7], {}), ([3, 7, 4], {"prompt_logprobs": 0}), ([3], {"logit_bias": {7: 100}, "n": 2})]
    with start(model, cuda_graph_config={}, kv_cache_config={"max_tokens": 64}) as engine:
        for prompt, settings in spoiled * 2:
            bad = engine.generate_async(prompt, exactly(6, **settings))
            assert engine.generate("the cat", exactly(6, logit_bias={7: -100})).outputs == expected
            with pytest.raises(EngineError, match="NaN or infinite"):
                bad.result(PATIENCE_S)
        eventually(lambda: engine.stats().pages_in_use == 0)


def test_the_callers_torch_settings_change_nothing(llm, llama_folder, request):
    """Of the ids that bfloat16 cannot hold, 301 is one."""
    params = [exactly(4, logprobs=1), exactly(2, logit_bias={301: 99}, repetition_penalty=1.001)]
    expected = llm.generate(["the cat"] * 2, params)
    with torch.device("meta"), torch.autocast("cpu"), start(llama_folder, cuda_graph_config={}) as own:
        assert [x.outputs for x in own.generate(["the cat"] * 2, params)] == [x.outputs for x in expected]


def test_engines_with_different_limits_share_a_process(llm, llama_folder):
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    narrow = start(llama_folder, max_batch_size=1, max_num_tokens=1, cuda_graph_config={})
    with narrow, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda engine: assert_follows(model, engine, (3, 9)), (llm, narrow)))


@pytest.mark.parametrize("how", ["shutdown", "collection"])
def test_closed_engines_give_back_their_threads_and_memory(llama_folder, how):
    before, kept = engine_threads(), []
    gc.disable()  # what is released must not wait for the collector
    try:
        for _ in range(5):
            engine = start(llama_folder)
            kept.append(engine.generate([3], exactly(2)))
            runner = engine._engine._runner
            weights = [value for value in vars(runner._program.body.args[0]).values() if torch.is_tensor(value)]
            assert weights
            tensors = [weakref.ref(tensor) for tensor in (*runner.caches, *weights)]
            del runner, weights
            if how == "shutdown":
                engine.shutdown()
                engine.shutdown()
                with pytest.raises(EngineError, match="shut down"):
                    engine.generate([3])
            else:
                del engine
            assert engine_threads() <= before and not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


def test_a_handle_keeps_its_engine_alive(llama_folder):
    handle = start(llama_folder).generate_async([3], exactly(20))
    gc.collect()
    assert len(handle.result(PATIENCE_S).outputs[0].token_ids) == 20


SCRIPT = """
import os, sys
from autodeploy import LLM, EngineError, SamplingParams

print("started")
llm = LLM({folder!r}, dtype="float32", verbose=False)
print(llm.generate("the cat", SamplingParams(max_tokens=6, ignore_eos=True)).outputs[0].token_ids)
print([name for name in sys.modules if name.endswith(("transformers.modeling_utils", ".modeling_llama"))], flush=True)
if not os.fork():
    try:
        llm.generate([3])
    except EngineError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
unfinished = [llm.generate_async([3], SamplingParams(max_tokens=250, ignore_eos=True, n=1000)) for _ in range(30)]
"""


@pytest.mark.parametrize("source", ["stdin", pytest.param("file", marks=pytest.mark.slow)])
def test_an_unguarded_script_runs_once_from_the_compile_cache_and_exits_without_closing(
    llm, llama_folder, tmp_path, source
):
    """`llm` has filled the cache. Left to finish, the script's last requests would outlast the timeout."""
    script = SCRIPT.format(folder=str(llama_folder))
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-" if source == "stdin" else tmp_path / "script.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, input=script, capture_output=True, text=True, timeout=4 * PATIENCE_S, env=environment)
    assert (run.returncode, run.stderr) == (0, "")
    started, tokens, modelling, forked = run.stdout.splitlines()
    assert (started, tokens) == ("started", str(llm.generate("the cat", exactly(6)).outputs[0].token_ids))
    assert modelling == "[]" and "cannot be used after a fork" in forked
