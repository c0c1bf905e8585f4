"""Becoming one of the ranks, from the variables that torchrun or our own launcher sets."""

import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from tutelage import progress
from tutelage.errors import RunError, TutelageError
from tutelage.ranks.team import Team

STORE_FILE = "TUTELAGE_RANKS_FILE"  # on one machine, in place of a port
_SECONDS_OF_SILENCE, _SECONDS_BETWEEN_BEATS = 40, 1
_TO_GATHER, _FOR_A_STEP = timedelta(minutes=30), timedelta(days=7)  # a slow step is no fault
_FAILURE, _REFUSAL, _PATIENCE = "failure", "refusal", "TUTELAGE_SECONDS_OF_SILENCE"


def _leave(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr, flush=True)


@contextmanager
def joined(report: Callable[[str], None] = _leave) -> Iterator[Team]:
    """If another rank fails or falls silent, `report` is told why and this process ends, wherever it is waiting."""
    if not dist.is_initialized():
        _start_group()
    team = Team(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), has_group=True)
    run = team.leading(lambda: uuid.uuid4().hex)  # a script may train several times
    shared: Any = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(run, shared.clone())
    with ExitStack() as stack:
        stack.enter_context(progress.silenced(not team.leads))
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGINT, lambda *_: setattr(team, "is_interrupted", True))
            stack.callback(signal.signal, signal.SIGINT, earlier)
        stack.callback(_Heart(store, team, report).stop)
        try:
            yield team
        except TutelageError as error:
            with suppress(dist.DistError):  # usually all raise it; if not, the others find it as they lose this rank
                store.set(_REFUSAL, f"Rank {team.rank}: {error}")
            raise
        except Exception as error:
            # The first to fail is the cause, and the others only lose their connections to it.
            message = f"Rank {team.rank} failed. {''.join(traceback.format_exception(error)).rstrip()}"
            with suppress(dist.DistError):
                message = store.get(_REFUSAL).decode() if store.check([_REFUSAL]) else message
                message = store.compare_set(_FAILURE, "", message).decode()
            raise RunError(message) from None
        team.gathered(None)


def _start_group() -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if file := os.environ.get(STORE_FILE):
        store: Any = dist.FileStore(file, size)
    else:
        try:
            store = next(dist.rendezvous("env://", rank, size, timeout=_TO_GATHER))[0]
        except dist.DistError as error:
            raise RunError(f"The {size} ranks could not meet: {str(error).splitlines()[0]}") from None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_FOR_A_STEP)


class _Heart:
    """Beats in one thread and listens in another, since a store whose machine is gone may never answer."""

    def __init__(self, store: Any, team: Team, report: Callable[[str], None]) -> None:
        self._store, self._team, self._report = store, team, report
        self._stopped, self._watched = threading.Event(), (team.rank + 1) % team.size
        self._heard, self._failure = time.monotonic(), ""
        process, self._neighbour = team.gathered(os.getpid())[self._watched], None
        if self._watched // team.on_this_machine == team.rank // team.on_this_machine:
            with suppress(psutil.Error):
                self._neighbour = psutil.Process(process)
        for work in (self._beat, self._listen):
            threading.Thread(target=work, name="tutelage-heart", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        last = 0
        with suppress(dist.DistError):
            while not self._stopped.wait(_SECONDS_BETWEEN_BEATS):
                self._store.add(f"beats {self._team.rank}", 1)
                if (beats := self._store.add(f"beats {self._watched}", 0)) != last:
                    last, self._heard = beats, time.monotonic()
                if self._store.check([_FAILURE]):
                    self._failure = self._store.get(_FAILURE).decode()

    def _listen(self) -> None:
        silence, heard, most = 0, self._heard, float(os.environ.get(_PATIENCE, _SECONDS_OF_SILENCE))
        # Counted in waits and not by the clock, so that a job which was suspended as a whole goes on.
        while not self._stopped.wait(_SECONDS_BETWEEN_BEATS):
            silence, heard = (silence + _SECONDS_BETWEEN_BEATS) * (heard == self._heard), self._heard
            if silence >= most and not self._is_busy():
                self._failure = f"Rank {self._watched} has not been heard from for {most:g} seconds ({_PATIENCE})."
                telling = threading.Thread(target=self._tell_all, daemon=True)
                telling.start()
                telling.join(2)
            if self._failure:
                self._report(self._failure)
                os._exit(1)

    def _is_busy(self) -> bool:
        """A long call that holds the interpreter's lock, such as a regular expression, keeps a rank from beating."""
        with suppress(psutil.Error):
            return self._neighbour is not None and self._neighbour.status() == psutil.STATUS_RUNNING
        return False

    def _tell_all(self) -> None:
        with suppress(dist.DistError):
            self._store.compare_set(_FAILURE, "", self._failure)
