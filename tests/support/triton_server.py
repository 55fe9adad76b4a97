"""The real Triton Inference Server, from an environment that has nvidia-pytriton. Its models get that one's NumPy."""

import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import autodeploy

_START_S = 300


@contextlib.contextmanager
def triton_server(environment, repository, scratch):
    """The address for gRPC. The server's output is in `scratch / "log"`."""
    [site] = environment.glob("lib/python*/site-packages")
    home, backend = site / "pytriton/tritonserver", scratch / "backends/python"
    venv.create(own := scratch / "venv", symlinks=True)  # the server takes the first Python on PATH
    [overlay] = own.glob("lib/python*/site-packages")
    stub = home / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    for folder, files in ((backend, [stub, *(home / "backends/python").iterdir()]), (overlay, site.glob("numpy*"))):
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            (folder / file.name).symlink_to(file)
    (overlay / "rest.pth").write_text("\n".join([str(Path(autodeploy.__file__).parent.parent), *sys.path]))
    variables = {
        "PATH": f"{own / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{site / 'nvidia_pytriton.libs'}",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        home / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        "--backend-config=python,shm-default-byte-size=4194304",
        *("--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1", f"--grpc-port={port}"),
    ]
    with (log := scratch / "log").open("w") as output:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _START_S
        while "Started GRPCInferenceService" not in log.read_text(errors="replace"):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-9999:]
            time.sleep(0.1)
        yield f"127.0.0.1:{port}"
        server.terminate()
        server.wait(60)
    finally:
        server.kill()
