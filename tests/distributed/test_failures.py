"""Nothing hangs, and no process is left behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest

from autodeploy import EngineError, ModelLoadError, UnsupportedModelError, startup
from autodeploy import llm as llm_module
from autodeploy.distributed.groups import TorchGroup
from autodeploy.distributed.leader import Leader
from autodeploy.runtime.scheduler import Scheduler
from support.engines import PATIENCE_S, Gate, eventually, exactly, small_model, start
from support.ranks import ENVIRONMENT, is_gone, python

OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, "world_size": 3}


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(), original(*arguments))[1])


def assert_fails_everything(llm, handles, message):
    for call in (*(lambda x=x: x.result(PATIENCE_S) for x in handles), llm.check_health, lambda: llm.generate([5])):
        with pytest.raises(EngineError, match=message):
            call()


def test_a_worker_killed_in_mid_stream_fails_every_request_and_is_named(llama_folder, workers):
    with start(llama_folder, **OPTIONS) as llm:
        gate = Gate()
        handles = [llm.generate_async([5, 6], exactly(200, logits_processor=gate), streaming=True) for _ in range(2)]
        gate.wait()
        workers[1].kill()
        gate.open()
        assert_fails_everything(llm, handles, "The worker of rank 2 was killed by SIGKILL")
        eventually(lambda: is_gone(workers[0].pid))


def test_a_worker_killed_while_idle_fails_the_health_check(llama_folder, workers):
    with start(llama_folder, **OPTIONS) as llm:
        workers[0].kill()
        eventually(lambda: is_gone(workers[1].pid))
        assert_fails_everything(llm, [], "rank 1 was killed")


@pytest.mark.parametrize(("owner", "name"), [(llm_module, "compile_models"), (startup, "loading_weights")])
def test_a_worker_killed_during_start_up_is_named(owner, name, llama_folder, workers, monkeypatch):
    before(monkeypatch, owner, name, lambda: workers[1].kill())
    with pytest.raises(EngineError, match="The worker of rank 2 was killed"):
        start(llama_folder, **OPTIONS)


def test_a_worker_killed_while_the_group_forms_is_named(llama_folder, workers, monkeypatch):
    """Rank 0's library never returns, as NCCL's does not."""
    gate = Gate()
    monkeypatch.setattr(Leader, "_join", lambda *arguments: (workers[1].kill(), gate()))
    with pytest.raises(EngineError, match="The worker of rank 2 was killed"):
        start(llama_folder, **OPTIONS)
    gate.open()


def test_a_collective_that_failed_in_silence_delivers_no_token(llama_folder, workers, monkeypatch):
    def fail(group):
        raise EngineError("an NCCL collective failed")

    with start(llama_folder, **OPTIONS) as llm:
        monkeypatch.setattr(TorchGroup, "check", fail)
        assert_fails_everything(llm, [llm.generate_async([5], exactly(1))], "an NCCL collective failed")


def test_ranks_with_other_software_are_refused(llama_folder, workers, monkeypatch):
    monkeypatch.setattr("autodeploy.distributed.leader.software", lambda: "torch 3")
    with pytest.raises(EngineError, match=r"Rank 1 has torch 2.*, and rank 0 has torch 3"):
        start(llama_folder, **OPTIONS)


@pytest.mark.slow
def test_a_worker_that_freezes_while_it_gets_its_weights_is_named(workers, monkeypatch):
    before(monkeypatch, Leader, "_brief", lambda: os.kill(workers[0].pid, signal.SIGSTOP))
    with pytest.raises(EngineError, match="Rank 1 did not take its model in 1 s"):
        start(small_model("llama", vocab_size=2**15), rendezvous_timeout_s=1, **OPTIONS)


def test_a_workers_own_error_reaches_the_user(own_llama_folder, workers, monkeypatch):
    def replace_weights():
        (own_llama_folder / "model.safetensors").unlink()
        small_model("llama", seed=1).save_pretrained(own_llama_folder)

    before(monkeypatch, Leader, "start", replace_weights)
    with pytest.raises(ModelLoadError, match=r"Rank \d failed: The weights in .* are not those of rank 0"):
        start(own_llama_folder, **OPTIONS)


def test_a_worker_that_never_answers_meets_the_deadline(llama_folder, workers, monkeypatch):
    before(monkeypatch, startup, "kernels_for", lambda: os.kill(workers[0].pid, signal.SIGSTOP))
    monkeypatch.setattr(Leader, "_brief", lambda *arguments: None)
    with pytest.raises(EngineError, match=r"Ranks? 1.* did not start in 1 s.*rendezvous_timeout_s"):
        start(llama_folder, rendezvous_timeout_s=1, **OPTIONS)


@pytest.mark.slow
def test_a_frozen_worker_meets_the_steps_deadline(llama_folder, workers):
    with start(llama_folder, step_timeout_s=2, **OPTIONS) as llm:
        os.kill(workers[0].pid, signal.SIGSTOP)
        assert_fails_everything(llm, [llm.generate_async([5])], "A step did not finish in 2 s")
        eventually(lambda: all(is_gone(worker.pid) for worker in workers))


def test_a_failure_of_the_leader_ends_the_workers(llama_folder, workers, monkeypatch, tmp_path):
    with pytest.raises(ModelLoadError):
        start(tmp_path, **OPTIONS)
    with start(llama_folder, **OPTIONS) as llm:
        monkeypatch.setattr(Scheduler, "schedule", lambda self: 1 / 0)
        assert_fails_everything(llm, [llm.generate_async([5])], "ZeroDivisionError")
        eventually(lambda: all(is_gone(worker.pid) for worker in workers))


@pytest.mark.slow
def test_a_pass_that_emits_python_is_refused(llama_folder, workers):
    def wrap_logits(gm):
        output = gm.graph.output_node()
        with gm.graph.inserting_before(output):
            wrapped = gm.graph.call_function(shutil.copy, output.args)
        wrapped.meta, output.args = dict(output.args[0].meta), (wrapped,)

    with pytest.raises(UnsupportedModelError, match="Workers get the compiled model as plain data"):
        start(llama_folder, transforms={"wrap": {"function": wrap_logits, "after": "fuse_qk_norm"}}, **OPTIONS)


def test_engines_leave_no_thread_file_or_folder(llama_folder, workers, tmp_path, monkeypatch):
    start(llama_folder, **OPTIONS).shutdown()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    threads, sockets = threading.active_count(), len(psutil.Process().net_connections("all"))
    with start(llama_folder, **OPTIONS) as llm:
        llm.generate([5], exactly(2))
        for pid in (os.getpid(), *(worker.pid for worker in workers[2:])):
            listening = [x.laddr.ip for x in psutil.Process(pid).net_connections("inet") if x.status == "LISTEN"]
            assert set(listening) == {"127.0.0.1"}
    assert threading.active_count() <= threads and len(psutil.Process().net_connections("all")) <= sockets
    assert not list(tmp_path.iterdir())


SCRIPT = """
import os, signal, sys, time, psutil
from autodeploy import LLM, SamplingParams
print("TOP", flush=True)
llm = LLM({folder!r}, world_size=2, device="cpu", skip_tokenizer_init=True)
(worker,) = psutil.Process().children()
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    pass
result = llm.generate([5], SamplingParams(max_tokens=3, ignore_eos=True))
print(worker.pid, len(result.outputs[0].token_ids), flush=True)
"""


@pytest.mark.slow
def test_a_script_with_no_guard_runs_once_survives_ctrl_c_and_exits(llama_folder, tmp_path):
    """The next two tests have a main module with no file."""
    (tmp_path / "script.py").write_text(SCRIPT.format(folder=str(llama_folder)))
    result = python(tmp_path / "script.py", start_new_session=True)
    assert result.returncode == 0, result.stderr
    top, pid, count = result.stdout.split()
    assert (top, count) == ("TOP", "3") and is_gone(int(pid))


@pytest.mark.slow
def test_a_killed_parent_leaves_no_orphan(llama_folder, tmp_path):
    code = SCRIPT.format(folder=str(llama_folder)) + "while True: llm.generate([5])"
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as parent:
        try:
            parent.stdout.readline()
            pid = int(parent.stdout.readline().split()[0])
        finally:
            parent.kill()
    eventually(lambda: is_gone(pid))
    assert not list(Path(tmp_path).glob("autodeploy-*"))


@pytest.mark.slow
def test_a_notebook_runs_its_cell_once(llama_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    cell = nbformat.v4.new_code_cell(
        "from autodeploy import LLM\nprint('TOP')\n"
        f"llm = LLM({str(llama_folder)!r}, world_size=2, device='cpu', skip_tokenizer_init=True, verbose=False)\n"
        "print(llm.generate([5]).finished)"
    )
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=2 * PATIENCE_S).execute()
    assert "".join(output.text for output in cell.outputs if output.name == "stdout") == "TOP\nTrue\n"
