import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, folder):
    """All that the notebook's cells print and show."""
    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": str(folder)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "\n".join(
        text
        for output in outputs
        for text in (output.get("text", ""), *output.get("data", {}).values())
        if isinstance(text, str)
    )


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_valid_and_stores_no_output(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.hub
def test_passes_step_by_step(tmp_path):
    shown = run("passes_step_by_step.ipynb", tmp_path)
    assert shown.count("' Paris'") == 2
    assert "model.layers.{0-29}.input_layernorm" in shown and "model.layers.0: one of 30 alike" in shown
    assert "Tokens that fit" in shown


@pytest.mark.slow
def test_write_a_pass(tmp_path):
    shown = run("write_a_pass.ipynb", tmp_path)
    assert "blocks.{0-2}.norm" in shown and "its mean is not over the last axis" in shown
    assert "The pass forget_the_mean changed the graph's output" in shown


def test_the_quick_start(llama_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quickstart.py", str(llama_folder)])
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    assert "'The future of AI is' -> " in capsys.readouterr().out
