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
    assert compile_for(capability) >= 15


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("capability", [86, 90], ids=["least shared memory", "most features"])
def test_the_rarer_shapes_compile_and_fit(capability):
    assert compile_for(capability, "thorough") >= 100
