"""Small engines to test with, and what they should produce."""

import functools
import json
import threading
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from autodeploy import LLM, RequestHandle, SamplingParams
from autodeploy.custom_ops import REFERENCES, CacheLayout, LayerCache
from autodeploy.frontend.info import ModelInfo
from autodeploy.prompts import Intake
from autodeploy.runtime.config import Limits, Program
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.memory import longest_sequence
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.tables import PageTables, Paging
from support import vocabularies
from support.tiny_models import VOCAB, randomize, tiny_config

PATIENCE_S = 60
"""For what should happen at once. Only a hang reaches it."""
TOLERANCE = 1e-3


def small_model(model_type, seed=0, **changes):
    """`tiny_model` with two layers, of different kinds if it has them, and with `changes` to its config."""
    config = tiny_config(model_type)
    fields = config.to_dict() | {config.attribute_map.get("num_hidden_layers", "num_hidden_layers"): 2}
    if kinds := fields.get("layer_types"):
        fields |= {name: value[:2] for name, value in fields.items() if name.endswith("_layer_types") and value}
        fields["layer_types"] = [kinds[0], next((kind for kind in kinds if kind != kinds[0]), kinds[0])]
    torch.manual_seed(seed)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(type(config).from_dict(fields | changes), **options)
    return randomize(model.eval(), seed)


def save_small_llama(folder):
    """A folder as on the Hub: a model with a tokenizer."""
    small_model("llama", vocab_size=vocabularies.SIZE).save_pretrained(folder)
    vocabularies.byte_level().save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("autodeploy-engine", "autodeploy-watchdog")}


def start(model, **options):
    return LLM(model, **{"verbose": False, "dtype": "float32"} | options)


def random_prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(3, VOCAB, length).tolist() for length in lengths]


def exactly(count, **params):
    return SamplingParams(max_tokens=count, ignore_eos=True, **params)


def token_ids(results):
    return [result.outputs[0].token_ids for result in results]


@torch.no_grad()
def logits_of(model, tokens):
    ids = torch.tensor([tokens])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]


def assert_follows(model, llm, lengths=(1, 5, 16, 23, 40), new_tokens=12):
    """In one batch, the logprobs of prompts and of sampled outputs are those of transformers' `model`."""
    prompts = random_prompts(*lengths)
    params = [
        exactly(new_tokens + n, temperature=1, seed=n, logprobs=2, prompt_logprobs=2) for n in range(len(prompts))
    ]
    results = llm.generate(prompts, params)
    # Again without prompt logprobs, which would keep the cached pages from being used.
    results += llm.generate(prompts, exactly(2, logprobs=2))
    for result in results:
        output, tokens = result.outputs[0], result.prompt_token_ids + result.outputs[0].token_ids
        entries = [*(output.prompt_logprobs or [None] * len(result.prompt_token_ids)), *output.logprobs]
        reference = logits_of(model, tokens).log_softmax(-1)
        assert output.finish_reason == "length" and len(entries) == len(tokens)
        ours, theirs = [], []
        for position, entry in enumerate(entries):
            assert entry is None or next(iter(entry)) == tokens[position]
            ours += [value.logprob for value in (entry or {}).values()]
            theirs += reference[position - 1, list(entry or {})].tolist()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


def saying(tokens):
    """A logits processor that makes a request generate `tokens`."""
    prompt_lengths = {}

    def force(request_id, logits, ids, stream, client_id):
        count = len(ids[0]) - prompt_lengths.setdefault(request_id, len(ids[0]))
        logits.fill_(-torch.inf)[..., tokens[count]] = 0

    return force


class Gate:
    """Holds the engine's thread at each call, until it is let through."""

    def __init__(self):
        self._arrivals, self._passes, self._open = threading.Semaphore(0), threading.Semaphore(0), False

    def __call__(self, *arguments):
        if not self._open:
            self._arrivals.release()
            assert self._passes.acquire(timeout=PATIENCE_S)

    def wait(self):
        assert self._arrivals.acquire(timeout=PATIENCE_S)

    def release(self):
        self._passes.release()

    def step(self, count=1):
        """From one held call to the next."""
        for _ in range(count):
            self.release()
            self.wait()

    def open(self):
        self._open = True
        self.release()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


HASH_VOCAB, HASH_EOS = 23, 2
_PRIME = 2**31 - 1
_POISON = 12345


def _attend(values):
    """A hash of visible values, in order."""
    total = int((values * (np.arange(len(values)) * 7919 + 13) % _PRIME).sum()) % _PRIME
    return (total * total + 17) % _PRIME


def _logits(hashes):
    """Distinct on each line, and different for each hash."""
    tokens = np.arange(HASH_VOCAB)
    mixed = (np.asarray(hashes)[:, None] + tokens * 104729) % _PRIME
    return ((mixed * mixed % _PRIME % 1009 * HASH_VOCAB + tokens) / 4096).astype(np.float32)


def hash_logits(windows, tokens):
    """What the model of a `HashEngine` computes, with no cache."""
    values = np.array(tokens, np.int64) * 1000003 + np.arange(len(tokens))
    for window in windows:
        ends = range(1, len(values) + 1)
        values = np.array([_attend(values[max(0, end - (window or end)) : end]) for end in ends])
    return torch.from_numpy(_logits(values))


class HashEngine:
    """The real runtime, around a model whose logits are a hash of everything that it reads from the pages.

    It has a layer for each of `windows`. `on_step(step)` and `on_head(lines)` run on the engine's thread, in each step.
    `speculate(rig)` makes its `Speculator`.
    """

    def __init__(self, windows=(None,), num_pages=64, speculate=lambda rig: None, **limits):
        self.windows, self.on_step, self.on_head = windows, lambda step: None, lambda lines: None
        self._layout = CacheLayout(tuple(LayerCache(1, 1, 1, window) for window in windows), torch.int64)
        limits = {"max_batch_size": 4, "max_num_tokens": 16, "page_size": 4} | limits
        paging = Paging(limits["page_size"], self._layout.windows, limits["max_num_tokens"])
        self.limits = Limits(max_seq_len=longest_sequence(paging, num_pages, limits.pop("max_seq_len", 64)), **limits)

        device, num_rows, length = torch.device("cpu"), self.limits.max_batch_size + 1, self.limits.max_seq_len
        program = Program(self._body, [1], self._head, REFERENCES.get, self._layout, HASH_VOCAB, HASH_VOCAB, device)
        runner = Runner(program, self.limits)
        runner.allocate(num_pages + 1, length)
        with runner.on_device():
            for cache in runner.caches:
                cache.fill_(_POISON)
        self.tables = PageTables(paging, num_pages + 1, num_rows, length, self.limits.reuse_prefixes)
        self.scheduler = Scheduler(self.limits, self.tables, HASH_VOCAB)
        self.engine = Engine(runner, self.scheduler, self.limits, speculator=speculate(self))
        self._intake = Intake(ModelInfo(HASH_VOCAB, None, (HASH_EOS,), torch.float32), None, length, lowered=False)
        self.logits = functools.partial(hash_logits, windows)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.engine.shutdown()

    def submit(self, prompt, params, streaming=False):
        return self.submit_all([prompt], params, streaming)[0]

    def submit_all(self, prompts, params, streaming=False):
        requests = [self._intake.request(prompt, self._intake.check(params), streaming)[0] for prompt in prompts]
        self.engine.submit(requests)
        return [RequestHandle(request, None, self.engine.cancel, self) for request in requests]

    def generate(self, prompts, params):
        return [handle.result(PATIENCE_S) for handle in self.submit_all(prompts, params)]

    def assert_greedy(self, result):
        tokens, start = result.prompt_token_ids + result.outputs[0].token_ids, len(result.prompt_token_ids)
        assert tokens[start:] == self.logits(tokens)[start - 1 : -1].argmax(-1).tolist()

    def gate(self):
        self.on_step = Gate()
        return self.on_step

    def _head(self, hashes):
        self.on_head(hashes.shape[1])
        return torch.from_numpy(_logits(hashes[0].numpy()))[None]

    def _body(self, input_ids, position_ids, step, caches):
        self.on_step(step)
        positions, rows, size = step.positions.numpy(), step.rows.numpy(), self.limits.page_size
        values = input_ids[0].numpy() * 1000003 + positions
        for window, (group, _), cache in zip(self.windows, self._layout.places, caches[::2], strict=True):
            table, slots = step.page_table[group].numpy(), cache.numpy()[:, 0, :, 0]
            slots[table[rows, positions // size], positions % size] = values
            spans = (np.arange(max(0, end - (window or end)), end) for end in positions + 1)
            visible = (slots[table[row, at // size], at % size] for row, at in zip(rows, spans, strict=True))
            values = np.array([_attend(seen) for seen in visible])
        return [torch.from_numpy(values)[None]]
