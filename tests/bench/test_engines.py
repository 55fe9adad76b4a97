import asyncio
import json

import pytest
import torch
import typer
from typer.testing import CliRunner

from autodeploy import OptionError
from autodeploy.bench.backends import closing, load_backend
from autodeploy.bench.child import Outcome
from autodeploy.bench.load import Driver, Load
from autodeploy.bench.model import open_model
from autodeploy.bench.options import options_for
from autodeploy.bench.protocol import Request, Setup
from autodeploy.bench.report import build_report
from autodeploy.bench.reproduce import __main__ as reproduce
from autodeploy.bench.runs import Plan, Run
from support import vocabularies
from support.tiny_models import tiny_model

REQUESTS = [Request(list(range(5 + i, 9 + 4 * i)), 12 - 2 * i) for i in range(5)]
ENGINES = [
    ("autodeploy", {"verbose": False}),
    ("transformers", {}),
    pytest.param("transformers", {"batching": "continuous"}, marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model's folder, and its greedy outputs. Its generation config would change them, if it were obeyed."""
    model, folder, outputs = tiny_model("llama"), tmp_path_factory.mktemp("tiny"), []
    for request in REQUESTS:
        ids = list(request.input_ids)
        for _ in range(request.output_tokens):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        outputs.append(ids[len(request.input_ids) :])
    model.generation_config.update(eos_token_id=outputs[0][1], repetition_penalty=5.0, do_sample=True)
    model.save_pretrained(folder)
    return folder, outputs


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("name", "options"), ENGINES)
def test_every_engine_gives_the_greedy_tokens(tiny, name, options, streaming):
    folder, expected = tiny
    eos_id = expected[1][3] if streaming else -1
    options = options | {"device": "cpu", "max_batch_size": 3}
    with closing(
        load_backend(name)(Setup("tiny", str(folder), options, 64, False, streaming, eos_id=eos_id))
    ) as backend:
        records = asyncio.run(Driver(backend, 120, keep_outputs=True).run(REQUESTS * 2, Load(4))).records
    expected = [ids[: ids.index(eos_id) + 1] if eos_id in ids else ids for ids in expected]
    assert [(record.status, record.token_ids) for record in records] == [("ok", ids) for ids in expected] * 2
    assert not any(record.cached_tokens for record in records)
    assert (backend.facts.max_batch_size, backend.facts.dtype, backend.facts.random_weights) == (3, "float32", False)


def test_options_are_honoured_or_refused(tiny):
    assert options_for("autodeploy", {"backends": {"pytorch": {"max_batch_size": 3}}}) == {"max_batch_size": 3}
    with pytest.raises(OptionError, match="one device"):
        load_backend("transformers")(Setup("tiny", str(tiny[0]), {"tensor_parallel_size": 2, "device": "cpu"}))


@pytest.mark.slow
def test_the_report_counts_the_ranks(llama_folder, tmp_path):
    vocabularies.byte_level().save_pretrained(tmp_path)
    options = {"tensor_parallel_size": 2, "device": "cpu", "tokenizer": str(tmp_path), "verbose": False}
    with closing(load_backend("autodeploy")(Setup("tiny", str(llama_folder), options))) as backend:
        assert (backend.facts.tp_size, backend.facts.ep_size) == (2, 1)


@pytest.mark.slow
def test_the_engines_side_by_side_on_a_shrunken_reference_model(bench, workspace):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 200_000}
    (workspace / "config.yaml").write_text(json.dumps({"model_kwargs": sizes}))
    command = "throughput --workload batch-1 --backend pytorch,transformers --config config.yaml --warmup 0"
    result = bench(f"{command} --report_json report.json", "llama-3.2-1b")
    assert result.code == 0 and "autodeploy vs transformers" in result.out
    assert [run["engine"]["random_weights"] for run in result.report["runs"]] == [True, True]


@pytest.mark.slow
def test_only_the_cold_start_compiles(bench, tiny):
    result = bench("startup --report_json report.json", tiny[0])
    ours = result.report["startup"]
    assert result.code == 0
    assert "Export the graph" in ours["cold"]["phases_s"] and "Export the graph" not in ours["warm"]["phases_s"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ("rates -m qwen3-30b-a3b", 4),
        ("long", 1),
        ("designs -m deepseek-v2-lite-12", 2),
        ("host", 2),
        ("sampling -w short", 7),
        ("soak", 5),
        ("serving -m qwen3-0.6b", 3),
        ("cpu -m {}", 2),
    ],
)
def test_each_section_of_reproduce_runs(tiny, arguments, rows, monkeypatch):
    monkeypatch.setattr(reproduce, "run_in_child", lambda measure, job: measure(job) or Outcome())  # saves the imports
    (app := typer.Typer()).command()(reproduce.reproduce)
    result = CliRunner().invoke(app, ["--small", *arguments.format(tiny[0]).split()], catch_exceptions=False)
    table = [line for line in result.stdout.splitlines() if line.startswith("|")]
    assert result.exit_code == 0, result.output
    assert len(table) == rows + 2 and len({line.count("|") for line in table}) == 1


def test_the_report_gives_the_acceptance_length_of_the_measured_requests(tiny):
    looping = [Request([7] * 30, 40), Request([9, 8] * 15, 40)]
    options = {"device": "cpu", "verbose": False, "speculative_config": {"decoding_type": "NGram"}}
    setup, loop = Setup("tiny", str(tiny[0]), options), asyncio.new_event_loop()
    with closing(load_backend("autodeploy")(setup)) as backend:
        for _ in range(2):
            trace = loop.run_until_complete(Driver(backend, 60).run(looping, Load(concurrency=1)))
        stats, run = backend.stats(), Run("autodeploy", setup, Load(), looping, backend.facts, trace)
    loop.close()
    figures = build_report(Plan(open_model(str(tiny[0])), [], "loops"), run)["decoding_stats"]
    assert figures["mode"] == "NGram" and 0 < 2 * figures["drafts"] == stats["drafts"]
    assert figures["acceptance_length"] == stats["acceptance_length"]
