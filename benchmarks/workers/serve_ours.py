"""The same prompts through `generate`, or through `tutelage serve` from clients that each wait for their answer."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import openai

from benchmarks.workers.protocol import read_request, write_reply

_LENGTHS = ("max_tokens", "min_tokens")


def main() -> None:
    work = read_request()
    if work["way"] == "offline":
        from tutelage import Model

        model, lengths = Model(work["model"], precision=work["precision"]), dict.fromkeys(_LENGTHS, work["tokens"])
        return _time(work, lambda prompts: [each.text for (each,) in model.generate(prompts, **lengths)])
    command = [sys.executable, "-m", "tutelage", "serve", work["model"], "--precision", work["precision"], "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr or () if line.startswith("Serving")).split()[-1].rstrip(".")
            _time(work, lambda prompts: asyncio.run(_ask(url, work, prompts)))
        finally:
            server.kill()


def _time(work: dict[str, Any], answer: Callable[[list[str]], list[str]]) -> None:
    answer(work["warm_up"])
    start = time.perf_counter()
    texts = answer(work["prompts"])
    write_reply(seconds=time.perf_counter() - start, texts=texts)


async def _ask(url: str, work: dict[str, Any], prompts: list[str]) -> list[str]:
    async def one(prompt: str) -> str:
        async with clients:
            reply = await create(messages=[{"role": "user", "content": prompt}], stream=work["way"] == "streamed")
            if work["way"] == "streamed":
                return "".join([chunk.choices[0].delta.content async for chunk in reply])
            return reply.choices[0].message.content

    clients = asyncio.Semaphore(work["clients"])
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        settings = {"model": work["model"], "temperature": 0, "extra_body": dict.fromkeys(_LENGTHS, work["tokens"])}
        create: Any = partial(client.chat.completions.create, **settings)
        return await asyncio.gather(*map(one, prompts))


if __name__ == "__main__":
    main()
