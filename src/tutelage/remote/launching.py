"""Starting the installed vLLM or SGLang on loopback."""

import math
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2

from tutelage.addresses import ON_LOOPBACK
from tutelage.errors import InputError, RunError
from tutelage.files import output_root, writing
from tutelage.progress import say
from tutelage.remote import guard
from tutelage.remote.connection import Connection
from tutelage.remote.dialects import BY_OWNER, Dialect

TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
SERVED_NAME = "tutelage"
_HOST, _SECONDS_TO_START, _LOG_LINES = "127.0.0.1", 3600, 30
_CACHE_ON_A_CPU = 32768  # tokens; SGLang would take most of the memory


@dataclass(frozen=True)
class Plan:
    """What a server is to run."""

    model: str
    revision: str | None
    dtype: str
    gpus: int
    heads: int
    key_heads: int
    context: int
    trust_remote_code: bool
    flags: str | None  # the user's own

    @property
    def split(self) -> int:
        """Over how many GPUs a layer divides evenly. Only a power of two is sure to divide its other sizes too."""
        split = math.gcd(max(1, self.gpus), self.heads, 2**10)
        while self.key_heads % split and split % self.key_heads:
            split //= 2
        return split


def installed(backend: str) -> str | None:
    """Each pins its own torch, so it may be in another environment that is on the PATH."""
    return shutil.which(backend, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def dialect_of(backend: str, on_gpu: bool) -> Dialect:
    """As it is started here. A seed ends an SGLang that lacks its compiled kernels."""
    dialect = BY_OWNER[backend]
    in_logprobs = tuple(name for name in dialect.in_logprobs if name != "temperature")
    return replace(dialect, in_logprobs=in_logprobs, honours_seeds=on_gpu or backend != "sglang")


def check_installed(backend: str) -> str:
    if not (program := installed(backend)):
        raise InputError(
            f"{TITLES[backend]} is not installed. Run `pip install {backend}`, here or in an environment whose bin "
            "folder is on the PATH, or give a running server as base_url."
        )
    return program


class StartedServer:
    """It ends with `stop`, with this object or with this process."""

    def __init__(self, backend: str, plan_in: Callable[[Path], Plan]) -> None:
        """`plan_in` gets a folder that lasts as long as the server."""
        self.backend, self._title, program = backend, TITLES[backend], check_installed(backend)
        with writing(root := output_root() / "servers"):
            root.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(prefix=f"{backend}-", dir=root))
        self._log = scratch.with_suffix(".log")
        try:
            plan, key = plan_in(scratch), secrets.token_hex()
            with socket.create_server((_HOST, 0)) as unused:
                port = unused.getsockname()[1]
            flags, variables = (_vllm if backend == "vllm" else _sglang)(plan, key, scratch)
            flags += ["--revision", plan.revision] if plan.revision else []
            flags += ["--trust-remote-code"] * plan.trust_remote_code + shlex.split(plan.flags or "")
            flags += ["--dtype", plan.dtype, "--served-model-name", SERVED_NAME, "--host", _HOST, "--port", str(port)]
            with self._log.open("wb") as log:
                self._guard = subprocess.Popen(
                    [sys.executable, "-I", guard.__file__, str(scratch), program, "serve", *flags],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=os.environ | ON_LOOPBACK | variables,
                    start_new_session=True,  # Ctrl-C in a notebook interrupts a call, and keeps the server
                )
        except BaseException:
            shutil.rmtree(scratch)
            raise
        self.stop = weakref.finalize(self, _stop, self._guard, self._log, os.getpid())
        self.connection = Connection(f"http://{_HOST}:{port}/v1", key)
        self.connection.dialect = dialect_of(backend, bool(plan.gpus))
        say(f"Starting {self._title}. Its log is {self._log}.")
        try:
            self._wait(f"http://{_HOST}:{port}/health")
        except BaseException:
            self.stop()
            raise

    @property
    def is_alive(self) -> bool:
        return self._guard.poll() is None

    def check_alive(self) -> None:
        if not self.is_alive:
            lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:] if self._log.exists() else []
            raise RunError("\n".join([f"{self._title} has ended. The end of its log, {self._log}:", *lines]))

    def _wait(self, url: str) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        with httpx2.Client(trust_env=False) as client:
            while time.monotonic() < deadline:
                self.check_alive()
                with suppress(httpx2.TransportError):
                    if client.get(url).is_success:
                        return
                time.sleep(0.25)
        raise RunError(f"{self._title} did not answer within an hour. Start it yourself, and give it as base_url.")


def _stop(process: "subprocess.Popen[bytes]", log: Path, owner: int) -> None:
    if os.getpid() == owner:
        had_died = process.poll() is not None
        process.terminate()
        process.communicate()
        if not had_died:
            log.unlink(missing_ok=True)


def _vllm(plan: Plan, key: str, _: Path) -> tuple[list[str], dict[str, str]]:
    flags = [plan.model, "--generation-config", "vllm", "--max-model-len", "auto"]
    flags += ["--tensor-parallel-size", str(plan.split), "--data-parallel-size", str(max(1, plan.gpus // plan.split))]
    flags += ["--structured-outputs-config", '{"backend": "guidance", "disable_any_whitespace": true}']
    variables = {"VLLM_API_KEY": key, "VLLM_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1"}
    on_cpu = {"VLLM_CPU_KVCACHE_SPACE": "3", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return flags, variables | {name: os.environ.get(name, value) for name, value in on_cpu.items() if not plan.gpus}


def _sglang(plan: Plan, key: str, scratch: Path) -> tuple[list[str], dict[str, str]]:
    if plan.gpus > plan.split:
        raise InputError(f"SGLang cannot share {plan.heads} heads among {plan.gpus} GPUs. Set num_gpus={plan.split}.")
    # Other users can read a command line.
    (settings := scratch / "settings.yaml").write_text(f'api-key: "{key}"\n')
    flags = ["--model-path", plan.model, "--config", str(settings), "--tensor-parallel-size", str(plan.split)]
    flags += ["--constrained-json-disable-any-whitespace", "--sleep-on-idle"]
    if not plan.gpus:
        flags += ["--device", "cpu", "--disable-overlap-schedule", "--max-total-tokens", str(_CACHE_ON_A_CPU)]
        flags += ["--context-length", str(_CACHE_ON_A_CPU)] * (plan.context > _CACHE_ON_A_CPU)
        flags += ["--attention-backend", "torch_native", "--sampling-backend", "pytorch"]
    return flags, {
        "SGLANG_HOST_IP": _HOST,
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (scratch / "ranks").as_uri(),  # or it listens on every address
    }
