import json
import statistics

import pytest

from autodeploy.bench.checkpoint import made_up_tokenizer
from autodeploy.bench.dataset import read_lines, to_requests
from autodeploy.bench.protocol import Request
from autodeploy.errors import OptionError

GOOD = '{"task_id": 7, "input_ids": [1, 2], "output_tokens": 3}'
CLEAN = f'{GOOD}\n{{"prompt": "a\u2028b", "output_tokens": 4}}\n'


def read(tmp_path, content, limit=None):
    (path := tmp_path / "data.jsonl").write_bytes(content)
    return to_requests(read_lines(path, limit), 100, lambda text: [len(text)])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\n\ufeff").encode("utf-8-sig"),
        ("\n \n" + CLEAN.replace("\n", "\n\n\t\n")).encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("{", '{"note": [null], ').encode(),
        CLEAN.replace('"input_ids"', '"input_ids": null, "logits"').encode(),
        CLEAN.replace('"input_ids"', '"prompt": "ids win", "input_ids"').encode(),
    ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, content):
    assert read(tmp_path, content) == [Request([1, 2], 3, 7), Request([3], 4, 1)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"input_ids": [1, 2', "Not JSON at column 20"),
        (b"[1, 2]", "Expected an object"),
        (b"[" * 100_000, "Not usable JSON"),
        (b'{"input_ids": [1]}', "output_tokens is missing"),
        (b'{"input_ids": [1], "output_tokens": 0}', "output_tokens must be an integer of at least 1"),
        (b'{"input_ids": [], "output_tokens": 1}', "input_ids must be a list"),
        (b'{"input_ids": [1.5], "output_tokens": 1}', "input_ids must be a list"),
        (b'{"logits": [-1], "output_tokens": 1}', "logits must be a list"),
        (b'{"input_ids": [100], "output_tokens": 1}', "The token id 100 is outside"),
        (b'{"prompt": "", "output_tokens": 1}', "Give input_ids, or a prompt"),
        (b'{"prompt": "\\ud800", "output_tokens": 1}', "The prompt is not valid Unicode"),
        (b'{"prompt": "caf\xe9", "output_tokens": 1}', "This is not utf-8 text"),
    ],
    ids=range(12),
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    with pytest.raises(OptionError, match=rf"data\.jsonl, line 3: {cause}"):
        read(tmp_path, GOOD.encode() + b"\r\n\r\n" + line)


def test_lines_beyond_the_limit_are_not_parsed(tmp_path):
    assert read(tmp_path, f"\n{GOOD}\nbroken".encode(), limit=1) == [Request([1, 2], 3, 7)]


def test_an_empty_file_is_an_error(tmp_path):
    with pytest.raises(OptionError, match="holds no requests"):
        read(tmp_path, b"\n")


def test_text_prompts_use_the_models_tokenizer(bench, workspace, server):
    (tokenizer := made_up_tokenizer(400)).save_pretrained(workspace / "model")
    (workspace / "model" / "config.json").write_text('{"vocab_size": 400}')
    (workspace / "data.jsonl").write_text('{"prompt": "hello there", "output_tokens": 2}')
    assert bench(f"throughput --dataset data.jsonl --backend openai --url {server.url} --warmup 0").code == 0
    assert [request["prompt"] for request in server.requests] == [tokenizer.encode("hello there")]


def prepare(bench, workspace, arguments):
    assert bench(f"prepare-dataset --output new/data.jsonl {arguments}").code == 0
    return [json.loads(line) for line in (workspace / "new" / "data.jsonl").read_text().splitlines()]


def test_a_normal_dataset(bench, workspace):
    shape = "token-norm-dist --num-requests 1000 --input-mean 60 --input-stdev 10 --output-mean 2 --output-stdev 5"
    lines = prepare(bench, workspace, shape)
    lengths = [len(line["input_ids"]) for line in lines]
    assert [line["task_id"] for line in lines] == list(range(1000))
    assert (statistics.mean(lengths), statistics.stdev(lengths)) == pytest.approx((60, 10), abs=1)
    assert min(line["output_tokens"] for line in lines) == 1
    assert {token for line in lines for token in line["input_ids"]} == set(range(100)) - {1, 2, 3}
    assert prepare(bench, workspace, f"--random-seed 420 {shape}") == lines
    assert prepare(bench, workspace, f"--random-seed 1 {shape}") != lines


def test_a_uniform_dataset(bench, workspace):
    shape = "token-unif-dist --num-requests 99 --input-min 2 --input-max 4 --output-min 7 --output-max"
    lines = prepare(bench, workspace, f"{shape} 7")
    assert {(len(line["input_ids"]), line["output_tokens"]) for line in lines} == {(2, 7), (3, 7), (4, 7)}
    assert "--output-max must be an integer from 7" in bench(f"prepare-dataset --output x {shape} 6").code
