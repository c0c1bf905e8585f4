"""Which other processes, if any, run a model whose files are here: a server, or an engine for each device."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.engines.engine import Engine
from tutelage.errors import InputError, TutelageError
from tutelage.network.families import context_length
from tutelage.network.hardware import gpu_count
from tutelage.network.loading import Loader
from tutelage.network.quantization import BITS
from tutelage.options import BackendOptions
from tutelage.options.backends import FOR_API_MODELS, FOR_SERVERS
from tutelage.progress import say
from tutelage.store.locate import IN_MEMORY

if TYPE_CHECKING:
    from tutelage.engines.remote import RemoteEngine
    from tutelage.jobs.replicas import Replicas
    from tutelage.remote.connection import Connection
    from tutelage.remote.launching import Plan, StartedServer

_STARTABLE, _REMOTE = ("vllm", "sglang"), ("vllm", "sglang", "openai")
_ANSWERS_WORTH_A_START = 2000


@dataclass(frozen=True)
class Work:
    """What a call has for an engine to sample."""

    answers: int = 0
    suits_a_server: bool = False
    is_streamed: bool = False


class Servers:
    def __init__(self, loader: Loader, name: str, save_merged: Callable[[Path], None]) -> None:
        self._loader, self._options, self._name, self._save_merged = loader, loader.options, name, save_merged
        self._started: StartedServer | None = None
        self._replicas: Replicas | None = None
        self._is_on_gpu, self._has_failed = loader.device.type == "cuda", False

    def check(self, options: BackendOptions) -> None:
        """Before any work."""
        backend, has_url = options.backend, self._options.base_url is not None
        options.refuse_overruled({"a model that is not an API model (openai:NAME)": FOR_API_MODELS})
        if backend != "deepspeed" or self._is_on_gpu:
            options.refuse_overruled({"anything but the backend deepspeed on a CPU": ["num_processes"]})
        if (backend == "deepspeed" or (self._options.num_gpus or 1) > 1) and (reason := self._why_only_here()):
            raise InputError(f"Other processes cannot run this model: {reason}. Use one GPU.")
        if backend in ("native", "transformers", "serial") and (self._options.num_gpus or 1) > 1:
            raise InputError(f"The backend {backend} uses one GPU. Set backend to auto, or num_gpus=1.")
        if backend == "openai" and not has_url:
            raise InputError("The backend openai needs a model named openai:NAME, or a base_url.")
        if has_url and backend not in ("auto", *_REMOTE):
            raise InputError(f"base_url would have no effect with the backend {backend}. Leave one of them out.")
        if not has_url and backend not in _REMOTE:
            options.refuse_overruled({f"the backend {backend}": FOR_SERVERS})
            self._options.refuse_overruled({f"the backend {backend}": ["server_flags"]})
        elif reason := self._why_unservable():
            raise InputError(f"vLLM and SGLang cannot run this model: {reason}. Use the built-in engine.")

    def engine(self, options: BackendOptions, work: Work, make_room: Callable[[], None]) -> Engine | None:
        """None for the engines in this process."""
        backend = options.backend
        if self._options.base_url is not None:
            from tutelage.jobs.given_server import engine_on

            return engine_on(self._connection, self._name, self._loader.files.location, options)
        if backend in _STARTABLE:
            return self._own(backend, options, make_room)
        if backend == "auto" and (chosen := work.suits_a_server and self._worth_starting(options, work.answers)):
            was_running = self._started is not None
            try:
                # One that nobody asked for must not keep the GPUs from the caller's next model.
                return replace(self._own(chosen, options, make_room), after=None if was_running else self.stop)
            except TutelageError as error:
                self._has_failed = True
                say(f"{str(error).splitlines()[0]} Going on with the built-in engine.")
        is_asked_for = backend == "deepspeed" or (backend == "auto" and (self._options.num_gpus or 1) > 1)
        if not work.is_streamed and (is_asked_for or (backend == "auto" and self._is_worth_spreading(work.answers))):
            replicas = self._spread(options, make_room)
            replicas.is_for_one_run = not is_asked_for
            return replicas
        self.stop()
        return None

    def stop(self) -> None:
        if self._started is not None:
            self._started.stop()
            self._started = None
        if self._replicas is not None:
            self._replicas.stop()
            self._replicas = None

    def _is_worth_spreading(self, answers: int) -> bool:
        has_several = self._is_on_gpu and self._options.num_gpus is None and gpu_count() > 1
        return has_several and answers >= _ANSWERS_WORTH_A_START and not self._why_only_here()

    def _spread(self, options: BackendOptions, make_room: Callable[[], None]) -> "Replicas":
        from tutelage.jobs.replicas import Replicas
        from tutelage.ranks.launching import Layout

        count = (self._options.num_gpus or gpu_count()) if self._is_on_gpu else options.num_processes or 1
        layout = Layout(count, on_cpu=not self._is_on_gpu)
        if self._replicas is None or self._replicas.layout != layout or not self._replicas.stop.alive:
            self.stop()
            make_room()
            self._replicas = Replicas(self._loader.files, self._options, layout)
        return self._replicas

    def _worth_starting(self, options: Any, answers: int) -> str | None:
        """On a CPU the built-in engine is the faster, and on a GPU a server first takes a minute to start."""
        if not self._is_on_gpu or self._has_failed or self._why_unservable():
            return None
        if self._started is None and answers < _ANSWERS_WORTH_A_START and (self._options.num_gpus or 1) == 1:
            return None
        from tutelage.remote.launching import dialect_of, installed

        for backend in filter(installed, [self._started.backend] if self._started else _STARTABLE):
            with suppress(InputError):
                dialect_of(backend, self._is_on_gpu).sampling(options)
                return backend
        return None

    def _why_unservable(self) -> str | None:
        if self._loader.config.is_encoder_decoder:
            return "it is an encoder-decoder model"
        if self._options.precision in BITS:
            return f"{self._options.precision} is the built-in engine's own"
        return self._why_only_here()

    def _why_only_here(self) -> str | None:
        if self._loader.files.folder == IN_MEMORY:
            return "it is only in memory"
        if self._options.device not in ("auto", "cpu", "cuda"):
            return f"they cannot be held to {self._options.device}, except by CUDA_VISIBLE_DEVICES"
        return None

    def _own(self, backend: str, options: BackendOptions, make_room: Callable[[], None]) -> "RemoteEngine":
        from tutelage.engines.remote import RemoteEngine
        from tutelage.remote.launching import SERVED_NAME, StartedServer

        if self._started is None or self._started.backend != backend or not self._started.is_alive:
            self.stop()
            self._started = StartedServer(backend, partial(self._plan, make_room))
        return RemoteEngine(self._started.connection, SERVED_NAME, options, self._started.check_alive)

    def _plan(self, make_room: Callable[[], None], scratch: Path) -> "Plan":
        """An adapter is merged first: the servers cannot load the rows of tokens that it may hold."""
        from tutelage.remote.launching import Plan

        loader, options = self._loader, self._options
        loader.check_no_pickle()
        make_room()
        model, revision = loader.files.location, loader.files.revision
        if loader.files.is_adapter:
            self._save_merged(scratch / "merged")
            model, revision = str(scratch / "merged"), None
        gpus, config = (options.num_gpus or gpu_count()) * self._is_on_gpu, loader.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        shape = heads, getattr(config, "num_key_value_heads", None) or heads, context_length(loader.config)
        dtype = str(loader.dtype).removeprefix("torch.")
        return Plan(model, revision, dtype, gpus, *shape, options.trust_remote_code, options.server_flags)

    @cached_property
    def _connection(self) -> "Connection":
        from tutelage.remote.connection import Connection

        return Connection(self._options.base_url, self._options.secret)
