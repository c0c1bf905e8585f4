"""One server: its address, its key and what kind it is."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import openai

from tutelage.addresses import is_loopback
from tutelage.errors import InputError
from tutelage.remote import faults
from tutelage.remote.dialects import BY_OWNER, COMPATIBLE, OPENAI, Dialect
from tutelage.remote.pacing import Pacer
from tutelage.remote.wire import Json

Result = TypeVar("Result")
OPENAI_URL = "https://api.openai.com/v1"
_SECONDS_TO_CONNECT = 10
_FOR_ANY_SERVER = {"host", "accept", "accept-encoding", "authorization", "connection", "user-agent"}
_FOR_ANY_SERVER |= {"content-type", "content-length", "transfer-encoding"}


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """In a thread of its own, since a notebook's thread already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tutelage-requests", daemon=True).start()
    return loop


def started(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(work, _loop_of(os.getpid()))


def awaited(work: Coroutine[Any, Any, Result]) -> Result:
    future = started(work)
    try:
        return future.result()
    finally:
        future.cancel()


class Connection:
    def __init__(self, base_url: str | None, api_key: str | None) -> None:
        self.url = _checked(base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
        self.is_openai = self.url == OPENAI_URL
        self.is_local = is_loopback(urlsplit(self.url).hostname or "")
        if api_key == "":
            raise InputError("api_key is empty. A pickled Model loses the one that it was given, so make it again.")
        self._variable = "OPENAI_API_KEY" if self.is_openai else "TUTELAGE_API_KEY"
        self._key = (api_key or os.environ.get(self._variable, "")).strip() or None
        self.pacer = Pacer()

    @cached_property
    def client(self) -> openai.AsyncOpenAI:
        if self.is_openai and not self._key:
            raise InputError("OpenAI needs an API key. Set OPENAI_API_KEY, or give another server as base_url.")
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"The API key has characters that no key has. Copy it into {self._variable} again.")
        key = self._key or "none"
        transport = httpx2.AsyncClient(
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=4),
            trust_env=not self.is_local,  # a proxy has its own loopback
            event_hooks={"request": [] if self.is_openai else [_drop_account_headers]},
        )
        weakref.finalize(self, lambda: started(transport.aclose())).atexit = False
        return openai.AsyncOpenAI(
            api_key=key,
            base_url=self.url,
            max_retries=0,  # only one layer retries
            default_headers={"Authorization": f"Bearer {key}"},
            http_client=transport,
        )

    @cached_property
    def models(self) -> list[Json]:
        """What the server lists, if it does."""

        async def listed() -> Any:
            with self.explaining():
                return (await self.client.get("/models", cast_to=httpx2.Response, options=_timed(30))).json()

        for tries_left in (2, 1, 0):
            try:
                found = awaited(listed())
            except faults.Unreachable as error:
                if not tries_left:
                    raise InputError(
                        f"No server answers at {self.url}: {error}. Start it, or correct base_url."
                    ) from None
            except faults.Setback:
                time.sleep(0.1 * tries_left)
            except (faults.Rejection, faults.Missing):
                break
            else:
                cards = found.get("data") if isinstance(found, dict) else found
                return (
                    [each for each in cards if isinstance(each, dict) and "id" in each]
                    if isinstance(cards, list)
                    else []
                )
        return []

    @cached_property
    def dialect(self) -> Dialect:
        if self.is_openai:
            return OPENAI
        return BY_OWNER.get(self.models[0].get("owned_by", ""), COMPATIBLE) if self.models else COMPATIBLE

    def context_of(self, name: str) -> int | None:
        """The positions that the server has for a model, where it says."""
        listed = () if self.is_openai else self.models
        return next((each.get("max_model_len") for each in listed if each["id"] == name), None)

    async def post(self, path: str, body: Json, timeout: float | None) -> tuple[Json, httpx2.Headers]:
        # The SDK's typed methods check and convert every field, which takes longer than the request.
        with self.explaining():
            response = await self.client.post(path, body=body, cast_to=httpx2.Response, options=_timed(timeout))
            reply = response.json()
        if not isinstance(reply, dict) or not reply.get("choices"):
            raise faults.Setback(f"the reply has no answer ({self.printable(reply)})")
        return reply, response.headers

    async def stream(
        self, path: str, body: Json, timeout: float | None, has_enough: Callable[[Json], bool]
    ) -> tuple[Json, httpx2.Headers]:
        """Hands each event to `has_enough`. Returns the usage, if an event stated it."""
        usage, has_ended = None, False
        with self.explaining():
            settings: Any = {"stream": True, "stream_cls": openai.AsyncStream[object], "options": _timed(timeout)}
            async with await self.client.post(path, body=body, cast_to=object, **settings) as events:
                async for event in events:
                    usage = event.get("usage") or usage
                    has_ended = has_ended or any(each.get("finish_reason") for each in event.get("choices") or ())
                    if has_enough(event):
                        break
                else:
                    if not has_ended:
                        raise faults.Setback("the answer broke off", may_be_billed=True)
        return {"usage": usage}, events.response.headers

    def printable(self, said: Any) -> str:
        return faults.printable(said, self._key)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except faults.CAUSES as error:
            others = "" if self.is_openai else " OPENAI_API_KEY goes to OpenAI only."
            found = faults.meaning(error, self.url, self._key, f"Set {self._variable}, or pass api_key.{others}")
            raise found from None


def _timed(seconds: float | None) -> Any:
    return {"timeout": httpx2.Timeout(seconds, connect=_SECONDS_TO_CONNECT)}


def _checked(url: str) -> str:
    """The message does not quote the address, which may hold a password."""
    try:
        parts = urlsplit(url.strip())
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or parts.username or parts.password or parts.query or parts.fragment:
        raise InputError("base_url must be like http://127.0.0.1:8000/v1, with no password or query in it.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc.lower()}{path or '/v1'}"


async def _drop_account_headers(request: httpx2.Request) -> None:
    """The SDK adds the organization, the project and OPENAI_CUSTOM_HEADERS from the environment."""
    for name in set(request.headers) - _FOR_ANY_SERVER:
        del request.headers[name]
