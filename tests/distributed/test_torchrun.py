"""The same program on every rank, under torchrun. Two network namespaces stand for two machines."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from autodeploy import EngineError, OptionError
from autodeploy.cli import main
from support.engines import PATIENCE_S, start
from support.ranks import ENVIRONMENT, assert_same_scores, python, scores

LEADER = "10.77.0.1"
SCRIPT = """
import json, subprocess, sys, time
from autodeploy import LLM, EngineError
print("TOP", flush=True)
with LLM(sys.argv[1], world_size=2, device="cpu", skip_tokenizer_init=True, rendezvous_timeout_s=120) as llm:
    from support.ranks import scores
    print(json.dumps(scores(llm)), flush=True)
    if sys.argv[2] == "cut":
        subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
        for _ in range(600):
            time.sleep(0.1)
            llm.check_health()
"""


@pytest.fixture
def hosts():
    """The names of two namespaces that are joined by one wire, and to nothing else."""
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    names = [f"autodeploy-{os.getpid()}-{index}" for index in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for index, name in enumerate(names, 1):
        commands += [f"-n {name} address add 10.77.0.{index}/30 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        for command in commands:
            if (result := subprocess.run(["ip", *command.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make network namespaces: {result.stderr.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def run_on(hosts, tmp_path, *arguments):
    """Each host's exit status, output and errors."""
    (tmp_path / "script.py").write_text(SCRIPT)
    with ExitStack() as stack:
        processes = []
        for index, host in enumerate(hosts):
            launcher = f"-m torch.distributed.run --nnodes 2 --node-rank {index} --master-addr {LEADER}".split()
            command = ["ip", "netns", "exec", host, sys.executable, *launcher, tmp_path / "script.py", *arguments]
            logs = {name: stack.enter_context(open(tmp_path / f"{name}{index}", "w")) for name in ("stdout", "stderr")}
            processes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | ENVIRONMENT, **logs)))
            stack.callback(processes[-1].terminate)
        statuses = [process.wait(3 * PATIENCE_S) for process in processes]
    return [
        (status, *((tmp_path / f"{name}{index}").read_text() for name in ("stdout", "stderr")))
        for index, status in enumerate(statuses)
    ]


@pytest.mark.slow
def test_two_hosts_equal_one_process(hosts, llama_folder, tmp_path):
    (status, output, errors), worker = run_on(hosts, tmp_path, llama_folder, "end")
    assert (status, *worker[:2]) == (0, 0, "TOP\n"), errors + worker[2]
    with start(llama_folder, device="cpu") as llm:
        assert_same_scores(json.loads(output.removeprefix("TOP")), scores(llm))


@pytest.mark.slow
def test_a_cut_wire_ends_both_hosts(hosts, llama_folder, tmp_path):
    (status, _, errors), worker = run_on(hosts, tmp_path, llama_folder, "cut")
    assert status and "The worker of rank 1 has died, or cannot be reached" in errors
    assert worker[0] and "Rank 1 stops: rank 0 has failed or gone" in worker[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_the_command_line_prints_once(llama_folder, capsys):
    arguments = [str(llama_folder), "--device", "cpu", "--max-tokens", "5"]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    result = python(*launcher.split(), "-m", "autodeploy", *arguments, "--tp", 2)
    with pytest.raises(SystemExit):
        main(arguments)
    assert (result.returncode, result.stdout) == (0, capsys.readouterr().out), result.stderr


@pytest.fixture
def rank_0_of_2(monkeypatch):
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
    for name, value in (variables | {"MASTER_PORT": free_port()}).items():
        monkeypatch.setenv(name, str(value))


def test_a_job_of_another_size_is_refused(rank_0_of_2, llama_folder):
    with pytest.raises(OptionError, match="torchrun started 2 processes, but world_size is 3"):
        start(llama_folder, world_size=3, device="cpu")


def test_a_rank_that_never_comes_meets_the_deadline(rank_0_of_2, llama_folder):
    with pytest.raises(EngineError, match="did not meet"):
        start(llama_folder, world_size=2, device="cpu", rendezvous_timeout_s=1)
