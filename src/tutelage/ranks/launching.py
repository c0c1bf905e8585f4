"""Starting this machine's ranks, so that the user needs no launcher, and ending them all as one."""

import gc
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import cloudpickle
import psutil
import torch

from tutelage.addresses import LOOPBACK_INTERFACE, ON_LOOPBACK
from tutelage.cores import usable_cores
from tutelage.errors import InputError, RunError
from tutelage.places import CONFIG, places
from tutelage.ranks.joining import STORE_FILE

_USUAL_PORT, _SECONDS_FOR_A_CAUSE = "29500", 1


@dataclass(frozen=True)
class Layout:
    processes: int  # on each machine
    nodes: int = 1
    on_cpu: bool = True


def is_launched() -> bool:
    """By the user's own torchrun, or by anything else that sets its variables."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and os.environ["WORLD_SIZE"] != "1"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A model keeps its key, as this pickle reaches no file."""
        if not isinstance(value, type) and hasattr(type(value), "_state_with_key"):
            return object.__new__, (type(value),), value._state_with_key()
        return super().reducer_override(value)


class Worker:
    def __init__(self, rank: int, job: bytes, variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tutelage.ranks.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # libraries print there, and it is for results
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | variables,
                start_new_session=True,
            )
        self.rank, self.connection, self._job = rank, Connection(ours.detach()), job

    def fileno(self) -> int:
        return self.connection.fileno()

    def begin(self) -> None:
        self.send((sys.path, sys.stderr.isatty(), self._job))

    def send(self, content: Any) -> None:
        with suppress(ConnectionError):  # its end shows in `receive`
            self.connection.send(content)

    def receive(self) -> tuple[str, Any]:
        try:
            kind, content = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            return "death", RunError(f"Rank {self.rank} {how}{', perhaps for lack of memory' * (status == -9)}.")
        if kind == "text":
            print(content, end="", file=sys.stderr, flush=True)
        return kind, content

    def end(self) -> None:
        """With whatever it has started, such as a reward's own workers."""
        self.connection.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def workers(job: Callable[[Any], Any], layout: Layout) -> Iterator[list[Worker]]:
    """Each calls `job` with its line to this process."""
    if os.name != "posix":
        raise InputError("Several processes need Linux or macOS. Set num_gpus=1.")
    try:
        _Pickler(pickled := io.BytesIO()).dump(job)
    except Exception as error:
        raise InputError(
            f"This call cannot be sent to other processes ({error}). Have its functions open files and connections "
            "themselves."
        ) from None
    if torch.cuda.is_initialized():  # what this process has cached would not be free for them
        gc.collect()
        torch.cuda.empty_cache()
    with ExitStack() as stack:
        node, shared = _meeting(layout, stack.enter_context(tempfile.TemporaryDirectory()))
        cores = usable_cores()
        shared |= {"WORLD_SIZE": str(layout.nodes * layout.processes), "LOCAL_WORLD_SIZE": str(layout.processes)}
        shared |= {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // layout.processes)))}
        shared |= {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
        shared |= {"CUDA_VISIBLE_DEVICES": ""} if layout.on_cpu else {}
        started = []
        for local in range(layout.processes):
            rank = node * layout.processes + local
            started.append(Worker(rank, pickled.getvalue(), shared | {"RANK": str(rank), "LOCAL_RANK": str(local)}))
            stack.callback(started[-1].end)
        for worker in started:
            worker.begin()
        yield started


def run_ranks(job: Callable[[Any], Any], layout: Layout, on_news: Callable[[Any], None]) -> Any:
    """The job's result. The first Ctrl-C lets the ranks save their step, and a second ends them."""
    with workers(job, layout) as started:
        results, is_interrupted = dict[Worker, Any](), False
        while len(results) < len(started):
            kind = ""
            try:
                worker = ready([each for each in started if each not in results])[0]
                kind, content = worker.receive()
                if kind == "result":
                    results[worker] = content
                elif kind == "news":
                    on_news(content)
            except KeyboardInterrupt:
                is_interrupted = _interrupt(started, is_interrupted)
            if kind == "news":
                worker.send(None)
            elif kind in ("error", "death"):
                raise _cause(kind, content, [each for each in started if each is not worker])
        return results[started[0]]


def ready(among: Any, seconds: float | None = None) -> list[Worker]:
    """Those that have something to say."""
    return cast("list[Worker]", wait(among, seconds))


def _interrupt(started: list[Worker], is_second: bool) -> bool:
    if is_second:
        raise KeyboardInterrupt
    for worker in started:
        worker.process.send_signal(signal.SIGINT)
    return True


def _cause(kind: str, error: BaseException, others: list[Worker]) -> BaseException:
    """A rank that dies says nothing, and the others' errors only follow from that."""
    while kind != "death" and others and (speaking := ready(others, _SECONDS_FOR_A_CAUSE)):
        worker = speaking[0]
        later, content = worker.receive()
        if later == "death":
            kind, error = later, content
        elif later in ("error", "result"):
            others.remove(worker)
    return error


def _meeting(layout: Layout, folder: str) -> tuple[int, dict[str, str]]:
    """This machine's number, and the variables by which the ranks find each other."""
    if layout.nodes == 1:
        return 0, ON_LOOPBACK | {STORE_FILE: os.path.join(folder, "ranks")}
    address, _, port = (os.environ.get("MASTER_ADDR") or places().multinode_master_addr).partition(":")
    node = os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID") or ""
    if not address:
        raise InputError(
            f"num_nodes needs the first machine's address: MASTER_ADDR, or multinode_master_addr in {CONFIG}."
        )
    if not node.isdecimal() or int(node) >= layout.nodes:
        raise InputError(
            f"Make this call on each machine, with NODE_RANK set to its number from 0 to {layout.nodes - 1}."
        )
    if os.environ.get("SLURM_LOCALID", "0") != "0":
        raise InputError("Tutelage starts each machine's ranks itself. Run it with srun --ntasks-per-node=1.")
    port = os.environ.get("MASTER_PORT") or port or _USUAL_PORT
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_toward(address, int(port))
    return int(node), {"MASTER_ADDR": address, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": interface}


def _interface_toward(address: str, port: int) -> str:
    """gloo would take the address of this machine's name, which is often a loopback one."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))  # which sends nothing
            own = probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"The first machine's address {address!r} cannot be reached: {error.strerror}.") from None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == own for each in found)), LOOPBACK_INTERFACE)
