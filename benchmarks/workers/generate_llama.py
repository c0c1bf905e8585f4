"""Generation by llama.cpp's server, on the loopback interface. Settings not read here are the server's flags."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from benchmarks.workers.generate_timed import time_generation
from benchmarks.workers.protocol import Answers, Generation, Settings, read_generation, shared_length

_HOST = "127.0.0.1"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def main() -> None:
    work, settings = read_generation()
    program, copy_prefix = settings.pop("program"), settings.pop("copy_prefix", False)
    answers = len(work.prompts) * work.n
    slots = min(settings.pop("slots", answers), answers)
    context = max(map(len, [*work.warm_up, *work.prompts])) + work.max_tokens + 1
    flags = {"model": work.model, "parallel": slots, "ctx-size": slots * context, "slot-save-path": ".", **settings}
    with _server(program, flags) as url:
        versions = {"llama.cpp": _ask(f"{url}/props")["build_info"]}
        time_generation(work, lambda work: _generate(url, work, slots, copy_prefix), versions)


def _generate(url: str, work: Generation, slots: int, copy_prefix: bool) -> Answers:
    options = {
        "n_predict": work.max_tokens,
        "ignore_eos": work.min_tokens == work.max_tokens,
        "n_cmpl": work.n,
        "temperature": work.temperature,
        "top_p": work.top_p,
        "top_k": 1,
        "samplers": ["temperature", "top_p"] if work.temperature else ["top_k"],
        "return_tokens": True,
        "response_fields": ["tokens"],
    }

    def complete(prompt: list[Any], slot: int = -1) -> Answers:
        results = _ask(f"{url}/completion", {**options, "prompt": prompt, "id_slot": slot})
        return [result["tokens"] for result in (results if isinstance(results, list) else [results])]

    if not copy_prefix:
        return complete(work.prompts)
    # A slot reuses only what it has computed itself, so the shared prefix goes to the others through a file.
    # A prompt's further answers take the lowest free slots, which leaves the highest for the prompts.
    homes = range(slots - min(slots // work.n, len(work.prompts)), slots)
    prefix = work.prompts[0][: shared_length(work.prompts)]
    _ask(f"{url}/completion", {"prompt": prefix, "n_predict": 0, "id_slot": homes[0]})
    _ask(f"{url}/slots/{homes[0]}?action=save", {"filename": "prefix"})
    for slot in homes[1:]:
        _ask(f"{url}/slots/{slot}?action=restore", {"filename": "prefix"})
    with ThreadPoolExecutor(len(homes)) as pool:
        groups = pool.map(complete, work.prompts, [homes[index % len(homes)] for index in range(len(work.prompts))])
        return [answer for group in groups for answer in group]


@contextmanager
def _server(program: str, flags: Settings) -> Iterator[str]:
    with socket.create_server((_HOST, 0)) as unused:
        port = unused.getsockname()[1]
    command = [program, "--offline", "--no-ui", "--host", _HOST, "--port", str(port)]
    for flag, value in flags.items():
        command += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    with subprocess.Popen(command) as process:
        try:
            while not _is_ready(url := f"http://{_HOST}:{port}"):
                if process.poll() is not None:
                    raise SystemExit(f"{program} ended with status {process.returncode}.")
                time.sleep(0.02)
            yield url
        finally:
            process.kill()  # an orderly exit would add to its whole process's time


def _is_ready(url: str) -> bool:
    try:
        return _ask(f"{url}/health")["status"] == "ok"
    except OSError:
        return False


def _ask(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with _DIRECT.open(request) as response:
        return json.load(response)


if __name__ == "__main__":
    main()
