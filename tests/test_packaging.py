"""What a user installs: the distributions, and the extras."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from autodeploy import GuidedDecodingParams, OptionError, extras
from autodeploy.audio.sources import blocks_of
from autodeploy.cli import main
from support.engines import start

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPTIONAL_MODULES = ["av", "fastapi", "llguidance", "matplotlib", "prometheus_client", "scipy", "uvicorn"]


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_wheel_from_the_sdist_holds_the_package_and_runs_with_no_extra(tmp_path, llama_folder, capsys):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=unwanted)
    files = [
        Path(folder, name) for folder, _, names in os.walk(source / "autodeploy", followlinks=True) for name in names
    ]
    output_of(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site := tmp_path / "site")
    assert held == {str(file.relative_to(source)) for file in files}

    script = f"""
import sys
from importlib.metadata import distribution
sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))
[command] = distribution("autodeploy-compiler").entry_points
try:
    command.load()()
finally:
    assert sys.modules["autodeploy.custom_ops"].__file__.startswith({str(site)!r})
"""
    arguments = [str(llama_folder), "--device", "cpu", "--max-tokens", "5"]
    said = output_of(sys.executable, "-c", script, *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    with pytest.raises(SystemExit):
        main(arguments)
    assert said == capsys.readouterr().out


@pytest.fixture
def missing(monkeypatch):
    """The set of the modules that are not found. The package is installed as pyproject.toml describes it."""
    names, optional = set(), PROJECT["optional-dependencies"]
    requirements = [Requirement(text) for text in PROJECT["dependencies"]]
    for extra, texts in optional.items():
        requirements += [f"{text}{' and' if ';' in text else ';'} extra == '{extra}'" for text in texts]
    monkeypatch.setattr(metadata, "requires", lambda name: list(map(str, requirements)))
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name in names else name)
    return names


def remedy():
    with pytest.raises(OptionError, match=r"It needs the 'serve' extra .*uvicorn not found") as raised:
        extras.require_extra("serve", "It", "fastapi", "uvicorn")
    return shlex.split(str(raised.value).lower().partition("run: ")[2])


def test_the_remedy_names_the_extras_own_packages_and_this_environment(missing):
    missing.add("uvicorn")
    command = remedy()
    assert command[:4] == [sys.executable.lower(), "-m", "pip", "install"]
    names = {Requirement(text).name for text in command[4:]}
    assert {"llguidance", "uvicorn", "websockets"} <= names and not names & {PROJECT["name"], "triton", "av"}
    missing.add("pip")
    assert remedy() == ["uv", "pip", "install", "--python", command[0], *command[4:]]


def test_the_remedy_for_a_checkout_that_is_not_installed(missing, monkeypatch):
    missing.add("uvicorn")
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no-such-distribution"))
    assert remedy()[-1] == ".[serve]"


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("uvicorn", "serve", "serve ./none"),
        ("av", "audio", "serve ./speech --port 0"),
        ("av", "audio", "transcribe ./none a.mp3"),
        ("matplotlib", "bench", "bench --model qwen3-0.6b throughput --workload short --plot a.png"),
    ],
)
def test_a_command_names_its_extra_before_it_loads_a_model(module, extra, arguments, missing, tmp_path, monkeypatch):
    missing.add(module)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "speech").mkdir()
    (tmp_path / "speech/config.json").write_text('{"model_type": "whisper", "num_mel_bins": 80}')
    with pytest.raises(SystemExit, match=f"needs the '{extra}' extra .*{module} not found.*pip install"):
        main(arguments.split())


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("llguidance", "guided", lambda: start("./none", guided_decoding_backend="llguidance")),
        ("llguidance", "guided", lambda: GuidedDecodingParams(regex="a").as_lark()),
        ("av", "audio", lambda: blocks_of("a.mp3", None, 16000, None)),
    ],
)
def test_the_api_names_its_extra(module, extra, call, missing):
    missing.add(module)
    with pytest.raises(OptionError, match=f"needs the '{extra}' extra .*{module} not found.*pip install"):
        call()
