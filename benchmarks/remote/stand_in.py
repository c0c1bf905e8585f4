"""A server on loopback that answers like OpenAI's, enforces a rate limit and goes wrong on purpose."""

import json
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

Json = dict[str, Any]
FAULTS = ("429", "500", "stall", "cut")


@dataclass
class Reply:
    content: Any  # JSON, or bytes; None cuts the connection
    status: int = 200
    headers: dict[str, Any] = field(default_factory=dict)


def refusal(status: int, message: str, code: str | None = None, param: str | None = None, **headers: Any) -> Reply:
    content = {"error": {"message": message, "type": code, "code": code, "param": param}}
    return Reply(content, status, {name.replace("_", "-"): value for name, value in headers.items()})


def prompt_of(body: Json) -> str:
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


class _Bucket:
    """Holds one second of a minute's limit."""

    def __init__(self, limit: float) -> None:
        self.limit, self.level, self._then = limit, limit / 60, time.monotonic()

    def refill(self) -> None:
        now = time.monotonic()
        self.level, self._then = min(self.limit / 60, self.level + (now - self._then) * self.limit / 60), now


@dataclass
class StandIn:
    """Its answer is the prompt in capitals, and a word is a token."""

    rpm: float | None = None
    tpm: float | None = None
    states_limits: bool = True
    counts_the_cap: bool = False  # against tpm, in place of the tokens that an answer used
    fault_share: float = 0
    latency: float = 0
    stall: float = 5

    def __enter__(self) -> Self:
        self.answered, self.faults = Counter[str](), Counter[str]()
        self.requests: list[tuple[str, Json, dict[str, str]]] = []
        self._buckets = {unit: _Bucket(own) for unit, own in (("requests", self.rpm), ("tokens", self.tpm)) if own}
        self._random, self._lock = random.Random(0), threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def route(self, method: str, path: str, content: bytes, headers: dict[str, str]) -> Reply:
        if method != "POST":
            return refusal(404, "There is no such path")
        self.requests.append((path, body := json.loads(content), headers))
        return self.complete(body)

    def complete(self, body: Json) -> Reply:
        words = len(prompt_of(body).split())
        written = (body.get("max_completion_tokens") or body["max_tokens"]) if self.counts_the_cap else words
        weights = {"requests": 1, "tokens": words + written * body.get("n", 1)}
        with self._lock:
            fault = self._random.choice(FAULTS) if self._random.random() < self.fault_share else None
            for bucket in self._buckets.values():
                bucket.refill()
            if any(bucket.level < weights[unit] for unit, bucket in self._buckets.items()):
                fault = "limit"
            stated = {}
            for unit, bucket in self._buckets.items():
                bucket.level -= weights[unit] * (fault != "limit")  # a request that goes wrong counts too
                stated[f"x-ratelimit-limit-{unit}"] = bucket.limit
                stated[f"x-ratelimit-remaining-{unit}"] = int(bucket.level)
            self.faults.update([fault] if fault else [])
        if fault in ("limit", "429"):
            return refusal(429, "Rate limit reached", "rate_limit_exceeded", retry_after=1)
        time.sleep(self.stall if fault == "stall" else self.latency)
        if fault:
            return refusal(500, "The server had an error") if fault == "500" else Reply(None)
        return Reply(self.answer(body), headers=stated if self.states_limits else {})

    def answer(self, body: Json) -> Json:
        prompt, count = prompt_of(body), body.get("n", 1)
        with self._lock:
            self.answered[prompt] += count
        text = self.text_for(prompt, body)
        said = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        return {
            "choices": [{"index": index, "finish_reason": "stop", **said} for index in range(count)],
            "usage": {"prompt_tokens": len(prompt.split()), "completion_tokens": count * len(text.split())},
        }

    def text_for(self, prompt: str, body: Json) -> str:
        return prompt.upper()


class _Server(ThreadingHTTPServer):
    stand_in: StandIn
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        content = self.rfile.read(size := int(self.headers.get("content-length", 0)))
        if len(content) < size:
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.stand_in.route(self.command, self.path.removeprefix("/v1"), content, headers)
        data = reply.content if isinstance(reply.content, bytes) else json.dumps(reply.content).encode()
        self.send_response(reply.status)
        for name, value in ({"content-type": "application/json", "content-length": len(data)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[: 2 if reply.content is None else None])
        self.close_connection = reply.content is None

    do_GET = do_DELETE = do_POST

    def log_message(self, *_: Any) -> None:
        pass
