"""Runs a worker in a process of its own, and makes the peers' environment.

This process never imports torch: on Linux a child's peak memory starts from its parent's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError

ROOT = Path(__file__).resolve().parent.parent
OUR_PYTHON = Path(sys.executable)
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run_worker(
    python: Path, worker: str, request: dict[str, Any], variables: dict[str, str] | None = None
) -> tuple[dict[str, Any], float, int]:
    """The worker's reply, the seconds that its whole process took, and the peak resident bytes of it or a child."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, "PYTHONPATH": paths, "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= variables or {}
    # An empty working folder keeps one run from finding, and reusing, what another saved.
    with tempfile.TemporaryDirectory(prefix="tutelage-benchmark-") as name:
        folder = Path(name)
        environment["TUTELAGE_OUTPUT"] = str(folder / "output")
        (folder / "request.json").write_text(json.dumps(request))
        command = [str(python), "-m", f"benchmarks.workers.{worker}"]
        start = time.perf_counter()
        with (
            (folder / "log").open("wb") as log,
            subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
        ):
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if code := os.waitstatus_to_exitcode(status):
            last_lines = (folder / "log").read_text(errors="replace").splitlines()[-20:]
            raise BenchmarkError("\n".join([f"{worker} ended with status {code}:", *last_lines]))
        return json.loads((folder / "reply.json").read_text()), seconds, usage.ru_maxrss * _MAXRSS_UNIT


def peer_python(name: str = "peers", root: Path = ROOT) -> Path:
    """The peers' interpreter. Their environment is built at first use, and again when the pins change."""
    pins, folder = ROOT / "benchmarks" / f"{name}.txt", root / f".venv-{name}"
    python, installed = folder / "bin" / "python", folder / pins.name
    if not installed.is_file() or installed.read_text() != pins.read_text():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        try:
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True, stdout=sys.stderr)
            subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", pins], check=True, stdout=sys.stderr)
        except subprocess.CalledProcessError as error:
            raise BenchmarkError(f"The peers could not be installed in {folder}; see the output above.") from error
        installed.write_text(pins.read_text())  # last, so that an interrupted install is done again
    return python
