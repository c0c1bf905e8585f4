"""One rank's process: `python -m tutelage.ranks.worker FD`. Its job and its reports go through that socket."""

import io
import os
import pickle
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from tutelage.errors import RunError, TutelageError


class Line(io.TextIOBase):
    """To the process that started this one. As a file, it is that one's standard error."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self.received: SimpleQueue[Any] = SimpleQueue()
        self.is_terminal = False
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, kind: str, content: Any) -> None:
        with self._sending:
            self._connection.send((kind, content))

    def ask(self, content: Any) -> None:
        self.send("news", content)
        self.received.get()

    def write(self, text: str) -> int:
        self.send("text", text)
        return len(text)

    def isatty(self) -> bool:
        return self.is_terminal

    def _receive(self) -> None:
        try:
            while True:
                self.received.put(self._connection.recv())
        finally:  # however the parent has ended
            os._exit(1)


def main() -> None:
    line = Line(Connection(int(sys.argv[1])))
    sys.path[:], line.is_terminal, job = line.received.get()
    sys.stderr = line
    try:
        try:
            work = pickle.loads(job)
        except Exception as error:
            raise RunError(f"A worker could not load its job: {type(error).__name__}: {error}.") from None
        line.send("result", work(line))
    except (TutelageError, KeyboardInterrupt) as error:
        line.send("error", error)
    except Exception:
        line.send("error", RunError(f"A worker failed. {traceback.format_exc().rstrip()}"))
    line.received.get()  # until the parent ends it: another rank may still be reading from this one


if __name__ == "__main__":
    main()
