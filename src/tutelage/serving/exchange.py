"""One request and its reply: the prompts for the engine, and its answers in OpenAI's forms."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tutelage.data import Conversation
from tutelage.data.messages import read_tools
from tutelage.data.values import RowError
from tutelage.engines.choosing import Search
from tutelage.engines.requests import Completion, Request
from tutelage.jobs.asking import Asker, Prompt
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.prompts import branch_of, conversations, rendered_prompt
from tutelage.jobs.sampler import DEFAULT_CAP
from tutelage.jobs.seeds import Seeds
from tutelage.network.forest import Branch
from tutelage.options import GenerateOptions
from tutelage.remote.wire import Json, sent_call
from tutelage.render import Rendered
from tutelage.serving.batcher import Client
from tutelage.serving.protocol import MOST_ANSWERS, Body, ChatBody, PlainBody, Refusal

_CHOOSING = {"temperature", "top_p", "top_k", "min_p", "min_tokens", "repetition_penalty", "logprobs", "json_schema"}


class Exchange:
    """The first half runs before the engine, and may refuse. The second reads each search that the engine reports."""

    def __init__(self, model: OpenModel, name: str, body: Body) -> None:
        self._model, self.body, self._is_chat = model, body, isinstance(body, ChatBody)
        identifier = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head: Json = {"id": identifier, "model": name, "created": int(time.time())}
        most = body.max_completion_tokens or body.max_tokens if isinstance(body, ChatBody) else body.max_tokens
        if body.min_tokens > model.context:
            raise Refusal(f"min_tokens is beyond the model's context of {model.context:,}.", param="min_tokens")
        options = body.options(max_tokens=min(most, model.context) if most else None, raw=not self._is_chat)
        self._asker = asker = Asker(model, options, DEFAULT_CAP)
        asker.chooser.stop_ids |= set(body.stop_token_ids)
        self._prompts = [self._prompt(index, *each) for index, each in enumerate(self._rendered(options))]
        seeds = Seeds(options, len(self._prompts))
        for prompt in self._prompts:
            seeds.note(b"".join(prompt.branch.order()))
        requests = [each for prompt in self._prompts for each in asker.requests(prompt, seeds.of(prompt.index))]
        kind = json.dumps([options.model_dump(include=_CHOOSING), sorted(asker.chooser.stop_ids)], default=str)
        self.client = Client(requests * (most != 0), asker.chooser, kind, body.likeliest or 0, body.stream)
        self._echoes = self._echoed() if isinstance(body, PlainBody) and body.echo else None
        if most == 0 and not self._echoes:
            raise Refusal("max_tokens=0 needs echo.", param="max_tokens")
        self._answers: dict[int, Json] = {}
        self._shown, self._sent, self._written = Counter[int](), Counter[int](), 0
        if most == 0:
            for request in requests:
                self._answers[self._index(request)] = self._choice(request, Completion(logprobs=[]), ended=True)

    @property
    def is_over(self) -> bool:
        return len(self._answers) == len(self._prompts) * self.body.n

    def read(self, search: Search, checked: int) -> Json | None:
        """What is new of an answer, as a choice. Beyond `checked` tokens, the engine may not have seen a stop text."""
        request, rows = search.request, search.rows
        if (index := self._index(request)) in self._answers or self.client.has_left:
            return None
        if rows:
            logprobs, ids = rows[0].logprobs[:checked], rows[0].token_ids[:checked]
            prompt = request.key[0]
            text = self._asker.reader.settled(prompt.rendered, ids, prompt.tools)
            if len(text) <= self._shown[index] and not self.body.return_token_ids:
                return None
            return self._choice(request, Completion(text, ids, logprobs=logprobs), ended=False)
        (answer,) = self._asker.completions(search)
        self._written += len(answer.token_ids)
        self._answers[index] = self._choice(request, answer, ended=True)
        return self._answers[index]

    def whole(self) -> Json:
        kind = "chat.completion" if self._is_chat else "text_completion"
        choices = [choice for _, choice in sorted(self._answers.items())]
        return self._head | {"object": kind, "choices": choices, "usage": self.usage()}

    def chunk(self, choices: list[Json]) -> Json:
        return self._head | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }

    def usage(self) -> Json:
        read = sum(prompt.size for prompt in self._prompts)
        return {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}

    def _rendered(self, options: GenerateOptions) -> Iterator[tuple[Conversation, Rendered]]:
        body, model = self.body, self._model
        if isinstance(body, ChatBody):
            (chat,) = conversations([body.messages])
            try:
                chat.tools = read_tools(body.tools) if body.tools and body.tool_choice == "auto" else None
            except RowError as error:
                raise Refusal(str(error), param="tools") from None
            yield chat, rendered_prompt(model.renderer, chat, options, None)
            return
        assert isinstance(body, PlainBody)
        if len(body.prompts) * body.n > MOST_ANSWERS:
            raise Refusal(f"A request may ask for {MOST_ANSWERS} answers at most.", param="prompt")
        for given in body.prompts:
            if not isinstance(given, str) and not (given and max(given) < len(model.renderer.tokenizer)):
                raise Refusal("The prompt is empty, or has a token id that the model lacks.", param="prompt")
            rendered = model.renderer.raw_prompt(given) if isinstance(given, str) else model.renderer.of_ids(given)
            yield Conversation([], None, None, {}, ""), rendered

    def _prompt(self, index: int, chat: Conversation, rendered: Rendered) -> Prompt:
        """Also for models with no hard limit, whose memory one client could otherwise use up."""
        length, most = len(rendered.source or rendered.tokens), self._model.context
        # The last token of a text that is only scored takes no position.
        added = -1 if (only_scored := self.body.max_tokens == 0) else max(1, self.body.min_tokens)
        if length + self._model.continues_prompts * added > most:
            message = f"The prompt has {length:,} tokens, which leaves no room in the model's {most:,}. Shorten it."
            raise Refusal(message, param="messages" if self._is_chat else "prompt", code="context_length_exceeded")
        if only_scored:
            return Prompt(index, chat, rendered, branch_of(rendered), None)
        return self._asker.prompt_of(index, chat, rendered)

    def _echoed(self) -> list[tuple[list[int], list[float | None]]]:
        """Each prompt's tokens, and their log-probabilities if those are asked for."""
        if self.body.stream or self.body.likeliest or not self._model.continues_prompts:
            raise Refusal("echo is not supported in a stream, with logprobs above 0 or on an encoder.", param="echo")
        branches = [Branch(each.branch.tokens, None, np.arange(1, each.size)) for each in self._prompts]
        scored = [each for each in branches if len(each.scored) and self.body.likeliest is not None]
        found = {id(branch): own for branch, own in self._model.engine("auto").logprobs(scored)}
        return [(each.tokens.tolist(), [None, *found.get(id(each), ())]) for each in branches]

    def _index(self, request: Request) -> int:
        return request.key[0].index * self.body.n + request.key[1]

    def _choice(self, request: Request, answer: Completion, *, ended: bool) -> Json:
        index = self._index(request)
        start, text = self._sent[index], answer.text[self._shown[index] :]
        is_first = index not in self._shown
        self._shown[index], self._sent[index] = self._shown[index] + len(text), len(answer.token_ids)
        ids: list[int] = answer.token_ids[start:]
        logprobs: list[Any] = (answer.logprobs or [])[start:]
        others = self.client.alternatives.get(id(request), [])[start : start + len(ids)] or [[]] * len(ids)
        reason = ("tool_calls" if answer.tool_calls else answer.finish_reason) if ended else None
        choice = {"index": index, "finish_reason": reason} | ({"token_ids": ids} if self.body.return_token_ids else {})
        wants_logprobs = self.body.likeliest is not None
        if self._is_chat:
            content = [
                self._token(*own) | {"top_logprobs": [self._token(*each) for each in best]}
                for *own, best in zip(ids, logprobs, others, strict=False)
            ]
            message = self._message(answer, text, is_first)
            return choice | {
                "delta" if self.body.stream else "message": message,
                "logprobs": {"content": content} if wants_logprobs else None,
            }
        if self._echoes:
            prompt, scores = self._echoes[request.key[0].index]
            text = self._model.renderer.tokenizer.decode(prompt) + text
            ids, logprobs, others = prompt + ids, scores + logprobs, [[]] * (len(prompt) + len(ids))
        if not wants_logprobs:
            return choice | {"text": text, "logprobs": None}
        best = [{self._spelled(token): value for token, value in own} for own in others]
        tokens = {"tokens": list(map(self._spelled, ids)), "token_logprobs": logprobs, "top_logprobs": best}
        return choice | {"text": text, "logprobs": tokens}

    def _message(self, answer: Completion, text: str, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "content": text} if is_first else {"content": text}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            message["tool_calls"] = [
                sent_call(call) | {"id": f"call_{uuid.uuid4().hex[:24]}"} | ({"index": at} if self.body.stream else {})
                for at, call in enumerate(answer.tool_calls)
            ]
        return message

    def _token(self, token: int, logprob: float) -> Json:
        text = self._spelled(token)
        return {
            "token": text,
            "logprob": max(logprob, -9999.0),
            "bytes": None if "\ufffd" in text else [*text.encode()],
        }

    def _spelled(self, token: int) -> str:
        return self._model.renderer.spelled(token)
