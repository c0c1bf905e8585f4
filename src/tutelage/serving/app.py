"""The HTTP side: who may ask, how much, and what happens when a client leaves."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tutelage.addresses import is_loopback
from tutelage.errors import InputError, TutelageError
from tutelage.jobs.open_model import OpenModel
from tutelage.options import ServeOptions
from tutelage.progress import say
from tutelage.remote.wire import Json
from tutelage.serving.batcher import Batcher, Step
from tutelage.serving.exchange import Exchange
from tutelage.serving.protocol import Body, ChatBody, PlainBody, Refusal

_SECONDS_TO_SEND = 60
News = asyncio.Queue[Step | Exception]


class Service:
    def __init__(self, model: OpenModel, name: str, batcher: Batcher, options: ServeOptions, key: str | None) -> None:
        self._model, self._name, self._batcher, self._options, self._key = model, name, batcher, options, key
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tutelage"}
        self._card["max_model_len"] = model.context
        self._preparing = 0

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
        ]
        handled = (Refusal, TutelageError, HTTPException, ClientDisconnect)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _refused))

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok", "answers": len(self._batcher)})

    async def _models(self, request: Request) -> Response:
        self._check_client(request)
        self._check_name(name := request.path_params.get("name"))
        return JSONResponse(self._card if name else {"object": "list", "data": [self._card]})

    async def _complete(self, request: Request) -> Response:
        self._check_client(request)
        exchange = await self._prepared(request)
        loop, news, client = asyncio.get_running_loop(), News(), exchange.client

        def tell(item: Step | Exception) -> None:
            loop.call_soon_threadsafe(news.put_nowait, item)

        client.tell = tell
        if len(client.requests) > self._options.max_queue:
            raise Refusal(f"This server runs {self._options.max_queue} answers at most. Ask for fewer.", param="n")
        if not self._batcher.admit(client):
            raise _full()
        if exchange.body.stream:
            return _Stream(exchange, news)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            news.put_nowait(ClientDisconnect())

        watching = asyncio.create_task(watch())
        try:
            while not exchange.is_over:
                exchange.read(*await _next(news))
        finally:
            client.has_left = True
            watching.cancel()
        return JSONResponse(exchange.whole())

    async def _prepared(self, request: Request) -> Exchange:
        if self._preparing + len(self._batcher) >= self._options.max_queue:
            raise _full()
        self._preparing += 1
        try:
            kind: type[Body] = ChatBody if "chat" in request.url.path else PlainBody
            body = kind.read(await self._json(request))
            self._check_name(body.model)
            # A long prompt or a large schema would hold up the other clients.
            return await run_in_threadpool(Exchange, self._model, self._name, body)
        finally:
            self._preparing -= 1

    async def _json(self, request: Request) -> Any:
        # A web page can send any other type to this machine without asking it first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("Send the header Content-Type: application/json.", 415)
        content, most = bytearray(), self._options.max_body
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND):
                async for piece in request.stream():
                    content += piece
                    if len(content) > most:
                        raise Refusal(f"The request has over {most:,} bytes.", 413)
            return from_json(content, allow_inf_nan=False)
        except TimeoutError:
            raise Refusal(f"The request took over {_SECONDS_TO_SEND} seconds to arrive.", 408) from None
        except ValueError as error:
            raise Refusal(f"The body is not JSON: {error}.") from None

    def _check_client(self, request: Request) -> None:
        if self._key:
            if not hmac.compare_digest(
                request.headers.get("authorization", "").encode(), f"Bearer {self._key}".encode()
            ):
                raise Refusal("Send this server's key as the API key.", 401, code="invalid_api_key")
        elif not _names_loopback(request.headers.get("host", "")):  # a web page whose name was pointed here
            raise Refusal("Without a key, this server answers only to 127.0.0.1 and localhost.", 403)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise Refusal(f"This server has only the model {self._name!r}.", 404, "model", "model_not_found")


class _Stream(StreamingResponse):
    def __init__(self, exchange: Exchange, news: News) -> None:
        super().__init__(self._events(exchange, news), media_type="text/event-stream")
        self._client = exchange.client

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:  # also if the client left before the first event
            self._client.has_left = True

    @staticmethod
    async def _events(exchange: Exchange, news: News) -> AsyncIterator[str]:
        try:
            while not exchange.is_over:
                if choice := exchange.read(*await _next(news)):
                    yield _event(exchange.chunk([choice]))
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        if exchange.body.stream_options.include_usage:
            yield _event(exchange.chunk([]) | {"usage": exchange.usage()})
        yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _next(news: News) -> Step:
    if isinstance(item := await news.get(), tuple):
        return item
    if isinstance(item, ClientDisconnect):
        raise item
    say(f"A request failed: {type(item).__name__}: {item}")
    raise Refusal(str(item) if isinstance(item, TutelageError) else "The engine failed. See the server's output.", 500)


def _full() -> Refusal:
    return Refusal("The queue is full. Try again shortly.", 429, code="rate_limit_exceeded")


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


async def _refused(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            f"{error.detail}. There are /v1/models, /v1/chat/completions and /v1/completions.", error.status_code
        )
    elif not isinstance(error, Refusal):
        error = Refusal(str(error), 400 if isinstance(error, InputError | ClientDisconnect) else 500)
    return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)
