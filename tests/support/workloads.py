"""Random workloads on a `HashEngine`, with every step and every result checked."""

import random

import numpy as np
import pytest

from autodeploy import SamplingParams
from autodeploy.custom_ops.step import SCRATCH_PAGE, SCRATCH_ROW
from autodeploy.runtime.graphs import batch_sizes
from support.engines import HASH_EOS, HASH_VOCAB, HashEngine

MOST_STEPS = 20_000


def assert_pages_conserved(rig):
    tables, pool = rig.tables, rig.tables.pool
    holders = np.zeros_like(pool.holders)
    for row in rig.scheduler.sequences:
        for group, first in enumerate(tables.first[:, row]):
            np.add.at(holders, tables.table[group, row, first : tables.end[row]], 1)
    assert holders[SCRATCH_PAGE] == 0
    assert (holders == pool.holders).all()
    assert pool.available == pool.capacity - np.count_nonzero(holders)


def assert_step_is_sound(rig, step):
    """It keeps to the budget, and writes only to the scratch page and to pages that nobody shares."""
    rows, positions, limits = step.rows.numpy(), step.positions.numpy(), rig.limits
    live, pages = rows != SCRATCH_ROW, step.page_table.numpy()[:, rows, positions // limits.page_size]
    assert 0 < live.sum() <= len(rows) <= limits.max_num_tokens
    assert (pages[:, ~live] == SCRATCH_PAGE).all()
    assert (rig.tables.pool.holders[pages[:, live]] == 1).all()
    singles, num_tiles = step.counts.tolist()
    tiles = [range(first, first + count) for first, count in step.tiles[:num_tiles].tolist()]
    covered = sorted([*range(singles), *(token for tile in tiles for token in tile)])
    assert [token for token in covered if live[token]] == np.flatnonzero(live).tolist()
    assert all(len(set(rows[tile])) == 1 and (np.diff(positions[tile]) == 1).all() for tile in tiles)


def random_engine(chance, **options):
    windows = chance.choice([(None,), (None, None), (5,), (1, None), (7, None), (3, 9, None), (None, 6, 6)])
    page_size, rows, budget = chance.choice([1, 2, 4, 7]), chance.choice([1, 3, 8]), chance.choice([1, 3, 8, 32])
    overlap = chance.random() < 0.6
    return HashEngine(
        windows,
        num_pages=len(windows) * (chance.choice([16, 30, 60, 400]) // page_size + 1),
        max_seq_len=chance.choice([24, 48, 48, 200]),
        max_batch_size=rows,
        max_num_tokens=budget,
        page_size=page_size,
        reuse_prefixes=chance.random() < 0.7,
        overlap=overlap,
        padded_sizes=batch_sizes(min(rows, budget, chance.choice([2, 8]))) if overlap else (),
        **options,
    )


def random_request(chance, stems, limit):
    stem = chance.choice(stems)
    prompt = stem[: chance.randint(0, len(stem))] + chance.choices(range(HASH_VOCAB), k=chance.choice([0, 0, 1, 5]))
    extras = {
        "n": 3,
        "logprobs": 1,
        "prompt_logprobs": 1,
        "stop_token_ids": [5, 7],
        "temperature": 1.0,
        "frequency_penalty": 0.5,
        "logits_processor": lambda request_id, logits, ids, *_: logits.roll(sum(ids[0]), -1),
    }
    params = {name: value for name, value in extras.items() if chance.random() < 0.12}
    most = chance.choice([1, 2, 6, 20, 40, 160 if chance.random() < 0.2 else 12])
    params |= {"max_tokens": most, "ignore_eos": chance.random() < 0.6, "seed": chance.randrange(99)}
    return prompt[: limit - 1] or [3], SamplingParams(**params)


def assert_right(rig, alone, params, result, aborted):
    """Greedy tokens and logprobs follow from the model. Any other tokens are those that the request gets alone."""
    prompt, stops = result.prompt_token_ids, {*(params.stop_token_ids or ()), *([HASH_EOS] * (not params.ignore_eos))}
    is_plain = params.is_greedy and not params.has_penalties and not params.logits_processor
    solo = None if is_plain else alone.generate([prompt], params)[0]
    assert result.finished and len(result.outputs) == params.n
    for output in result.outputs:
        tokens, reason = output.token_ids, output.finish_reason
        logits = rig.logits(prompt + tokens)
        expected = logits[len(prompt) - 1 :].argmax(-1).tolist() if is_plain else solo.outputs[output.index].token_ids
        assert tokens == expected[: len(tokens)]
        assert stops.isdisjoint(tokens[:-1])
        if tokens and tokens[-1] in stops:
            assert reason == "stop"
        elif len(tokens) == min(params.max_tokens, rig.limits.max_seq_len - len(prompt)):
            assert reason == "length"
        else:
            assert reason == "cancelled" and aborted

        whole, logprobs = prompt + tokens, logits.log_softmax(-1)
        for start, entries in ((1, (output.prompt_logprobs or [])[1:]), (len(prompt), output.logprobs or [])):
            ours = [entry[whole[position]].logprob for position, entry in enumerate(entries, start)]
            theirs = [float(logprobs[at - 1, whole[at]]) for at in range(start, start + len(entries))]
            assert ours == pytest.approx(theirs, abs=1e-5)
        assert params.logprobs is None or len(output.logprobs) == len(tokens)
        assert params.prompt_logprobs is None or aborted or len(output.prompt_logprobs) == len(prompt)


def run_random_workload(seed, **options):
    """Requests arrive and are cancelled from within steps, so that a seed repeats exactly."""
    chance = random.Random(seed)
    with (
        random_engine(chance, **options) as rig,
        HashEngine(rig.windows, 512, max_seq_len=rig.limits.max_seq_len) as alone,
    ):
        stems = [chance.choices(range(HASH_VOCAB), k=length) for length in (8, 16, 30)]
        arrivals = [random_request(chance, stems, rig.limits.max_seq_len) for _ in range(14)]
        rate, submitted, aborted = chance.choice([0.1, 0.5, 0.9]), [], set()

        def arrive():
            prompt, params = arrivals.pop()
            submitted.append((rig.submit(prompt, params, streaming=chance.random() < 0.3), params))

        def on_step(step):
            gate()
            assert rig.engine.stats().steps < MOST_STEPS
            assert_pages_conserved(rig)
            assert_step_is_sound(rig, step)
            while arrivals and chance.random() < rate:
                arrive()
            if chance.random() < 0.04:
                aborted.add(handle := chance.choice(submitted)[0])
                handle.abort()

        results = []
        while arrivals:
            gate, rig.on_step = rig.gate(), on_step
            arrive()
            gate.open()
            while len(results) < len(submitted):
                results.append(list(submitted[len(results)][0]))

        for (handle, params), stream in zip(submitted, results, strict=True):
            assert [result.finished for result in stream] == [False] * (len(stream) - 1) + [True]
            assert handle.result(0).outputs == stream[-1].outputs
            assert_right(rig, alone, params, stream[-1], handle in aborted)
        stats = rig.engine.stats()
        assert (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)
        assert_pages_conserved(rig)
        return stats
