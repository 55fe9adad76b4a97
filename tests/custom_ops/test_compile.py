import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import cross_compile


def compile_for(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_DISABLE_LINE_INFO": "1", "DISABLE_PTXAS_OPT": "1"}  # neither changes the shared memory
    command = [sys.executable, "-m", cross_compile.__name__, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return int(result.stdout.split()[0])


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("capability", cross_compile.TARGETS)
def test_kernels_compile_and_fit(capability):
    thorough = ["thorough"] if capability == 86 else []  # it has the least shared memory
    assert compile_for(capability, *thorough) >= 15


@pytest.mark.slow
@pytest.mark.thorough
def test_the_rarer_shapes_compile_and_fit_on_hopper():
    assert compile_for(90, "thorough") >= 100
