"""Starting and stopping the server."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tutelage.addresses import is_loopback
from tutelage.errors import InputError, RunError
from tutelage.jobs.sampler import generate
from tutelage.options import GenerateOptions, ServeOptions

if TYPE_CHECKING:
    from tutelage.jobs.open_model import OpenModel

_SECONDS_TO_FINISH = 2


@contextmanager
def serving(open_model: Callable[[], "OpenModel"], name: str, options: ServeOptions) -> Iterator[str]:
    """Gives the address once the model can answer."""
    key = (options.key.get_secret_value() if options.key else os.environ.get("TUTELAGE_SERVE_KEY", "")).strip()
    if not key and not is_loopback(options.host):
        raise InputError(f"Other machines can reach {options.host}, so it needs a key. Set TUTELAGE_SERVE_KEY.")
    try:
        import uvicorn

        from tutelage.serving.app import Service
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}. Run `pip install starlette uvicorn`.") from None
    from tutelage.serving.batcher import Batcher

    with ExitStack() as stack:
        listener = stack.enter_context(_listener(options))
        model = open_model()
        hello = GenerateOptions.checked({"max_tokens": 2, "raw": True})
        generate(lambda: model, "Hello", hello)  # so that the first client does not wait for the kernels
        stack.callback((batcher := Batcher(model.engine("auto"), options.max_queue)).close)
        app = Service(model, name, batcher, options, key or None).app()
        settings = {"access_log": False, "log_config": None, "lifespan": "off", "ws": "none", "timeout_keep_alive": 75}
        server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_SECONDS_TO_FINISH, **settings))  # type: ignore[arg-type]
        thread = threading.Thread(target=server.run, args=[[listener]], name="tutelage-server", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            if not thread.is_alive():
                raise RunError("The server could not start.")
            time.sleep(0.01)
        host = f"[{options.host}]" if ":" in options.host else options.host
        yield f"http://{host}:{listener.getsockname()[1]}/v1"


def _listener(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(f"Cannot listen on {options.host}:{options.port}: {reason}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits 40 ms behind its head
    return listener
