import pytest

from autodeploy import OptionError
from autodeploy.check import check
from autodeploy.cli import main
from autodeploy.custom_ops import REFERENCES, paged_attention
from autodeploy.runtime.runner import Runner
from support.engines import small_model

SMALL = {"sequences": 4, "prompt_length": 40, "verbose": False}


def plant_position_off_by_one(monkeypatch):
    """Each generated token is rotated as if it stood one place later."""
    attend = REFERENCES[paged_attention]

    def shifted(*arguments, **options):
        names = [argument.name for argument in paged_attention._schema.arguments]
        given = dict(zip(names, arguments, strict=False)) | options
        if not len(given["step"].tiles):
            given |= {table: given[table].roll(-1, 0) for table in ("cos_table", "sin_table")}
        return attend(**given)

    monkeypatch.setitem(REFERENCES, paged_attention, shifted)


def plant_wrong_page(monkeypatch):
    """One sequence, once it decodes, reads its second page in place of its first."""
    launch = Runner.launch

    def misdirected(runner, batch, edit):
        if batch.chunks is None and batch.positions.max() >= 40:
            pages = runner._page_table[0, batch.rows[batch.positions.argmax()]]
            pages[0] = pages[1]
        return launch(runner, batch, edit)

    monkeypatch.setattr(Runner, "launch", misdirected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("plant", [None, plant_position_off_by_one, plant_wrong_page])
def test_it_passes_unless_a_bug_is_planted(llama_folder, monkeypatch, dtype, plant):
    if plant:
        plant(monkeypatch)
    result = check(llama_folder, dtype=dtype, device="cpu", **SMALL)
    verdicts = {comparison.name: comparison.passed for comparison in result.comparisons}
    assert verdicts == {
        "prefill": True,
        "decode": not plant,
        "worst sequence": not plant,
        "worst batch size": not plant,
    }
    assert result.passed == (not plant)


@pytest.mark.parametrize(("plant", "code", "verdict"), [(None, 0, "PASSED"), (plant_wrong_page, 1, "FAILED")])
def test_the_command_exits_with_its_verdict(llama_folder, monkeypatch, capsys, plant, code, verdict):
    if plant:
        plant(monkeypatch)
    with pytest.raises(SystemExit) as exit:
        main(["check", str(llama_folder), "--device=cpu", "--sequences=4", "--prompt-length=40"])
    assert exit.value.code == code and verdict in capsys.readouterr().out


def test_a_fault_at_one_batch_size_is_not_averaged_away(llama_folder, monkeypatch):
    attend = REFERENCES[paged_attention]
    monkeypatch.setitem(
        REFERENCES, paged_attention, lambda q, *rest, **more: attend(q, *rest, **more) * (1 + 0.005 * (q.shape[1] == 2))
    )
    result = check(llama_folder, dtype="float32", device="cpu", **SMALL | {"sequences": 24})
    verdicts = {comparison.name: comparison.passed for comparison in result.comparisons}
    assert verdicts["decode"] and not verdicts["worst batch size"]


def test_it_meets_the_largest_step_and_every_batch_size(llama_folder, monkeypatch):
    launch, steps = Runner.launch, []

    def watched(runner, batch, edit):
        steps.append((len(batch.sources), batch.chunks is None))
        return launch(runner, batch, edit)

    monkeypatch.setattr(Runner, "launch", watched)
    assert check(llama_folder, device="cpu", max_num_tokens=300, **SMALL | {"sequences": 32}).passed
    assert (300, False) in steps
    assert {(size - 1).bit_length() for size, decodes in steps if decodes} == set(range(6))


def test_it_needs_a_checkpoint(llama_folder):
    for model, options in ((small_model("llama"), {}), (llama_folder, {"skip_loading_weights": True})):
        with pytest.raises(OptionError, match="needs a checkpoint"):
            check(model, **options)
