"""Runs a server, and ends it with all its workers when it dies or when standard input closes.

That input closes however the parent ends, `kill -9` included. Arguments: a scratch folder to remove, then the command.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_SECONDS_TO_LEAVE = 5


def main(scratch: str, *command: str) -> int:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())

    def watch(wait: Callable[[], object]) -> None:
        wait()
        is_over.set()

    for wait in (server.wait, lambda: os.read(0, 1)):
        threading.Thread(target=watch, args=[wait], daemon=True).start()
    is_over.wait()
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_SECONDS_TO_LEAVE)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    return server.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
