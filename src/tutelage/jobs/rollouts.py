"""A run's prompts, and the answers that the model in training gives to them. The answers stay the sampled tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from tutelage.data import Conversation, Data
from tutelage.engines.choosing import Chooser
from tutelage.engines.requests import Completion, Request
from tutelage.errors import InputError, located
from tutelage.jobs.answers import CompletionReader
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.prompts import branch_of, rendered_prompt
from tutelage.jobs.rewards import Rewards, prompt_text
from tutelage.network.forest import Branch
from tutelage.options import FinetuneOptions, GenerateOptions
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered
from tutelage.stages.online import Group, Rollout

_USUAL_TOKENS = 256


class RolloutPrompts:
    def __init__(
        self, data: Data, model: OpenModel, rewards: Rewards, options: FinetuneOptions, max_length: int, purpose: str
    ) -> None:
        """Checks every row."""
        self._data, self._model, self._rewards, self._options = data, model, rewards, options
        self._sampling = GenerateOptions.checked({"temperature": options.temperature, "logprobs": True})
        self._reader = CompletionReader(model.renderer, self._sampling)
        self._stop_ids = set() if options.ignore_eos else self._reader.stop_ids
        lengths = options.max_tokens or min(_USUAL_TOKENS, max_length // 2)
        self._least, self._most = lengths if isinstance(lengths, tuple) else (lengths, lengths)
        apart = model.loader.config.is_encoder_decoder
        self._limit = max_length if apart else max_length - self._most
        if self._most >= max_length - 2:
            raise InputError(f"max_tokens={self._most} leaves no room in {max_length} tokens. Lower it.")
        self.longest = self._tokens = self._cut = 0
        with Progress("Tokenizing", len(data)) as progress:
            for chat in data.openings():
                prompt = self._render(chat)
                self.longest = max(self.longest, len(prompt.tokens) + len(prompt.source or ()) + self._most)
                self._tokens += len(prompt.source or prompt.tokens)
                self._cut += prompt.truncated
                progress.advance()
        if cut := self._cut:
            say(f"{counted(cut, f'{purpose} prompt')} lost the middle to fit in {self._limit} tokens.")

    def __len__(self) -> int:
        return len(self._data)

    def counts(self) -> dict[str, int]:
        return {"prompt_tokens": self._tokens, "longest": self.longest, "truncated_rows": self._cut}

    def branches(self, rows: Sequence[int]) -> list[Branch]:
        return [branch_of(self._render(chat)) for chat in self._data.take(rows).openings()]

    def rollouts(self, rows: Sequence[int], n: int, seed: tuple[int, ...]) -> list[Group]:
        requests: list[Request] = []
        for row, chat in zip(rows, self._data.take(rows).openings(), strict=True):
            branch = branch_of(prompt := self._render(chat))
            length = np.random.default_rng([*seed, row]).integers(self._least, self._most + 1)
            for number in range(1, n + 1):
                request = Request(branch, int(length), (*seed, row, number), (len(requests), chat, prompt))
                requests.append(request if self._options.ignore_eos else self._reader.watch(request, prompt))

        chooser = Chooser(self._sampling, self._stop_ids, as_drawn=True)
        found: dict[int, Completion] = {}
        for searches in self._model.engine("auto").run([requests], chooser):
            found |= {search.request.key[0]: search.results[0][1] for search in searches if not search.rows}
        rollouts = [self._rollout(request, found[index]) for index, request in enumerate(requests)]
        earned = self._rewards.of([request.key[1] for request in requests], [rollout.text for rollout in rollouts])
        for rollout, (total, parts) in zip(rollouts, earned, strict=True):
            rollout.reward, rollout.reward_parts = total, parts
        return [rollouts[start : start + n] for start in range(0, len(rollouts), n)]

    def _render(self, chat: Conversation) -> Rendered:
        self._rewards.check(chat)
        with located(chat.where):
            return rendered_prompt(self._model.renderer, chat, self._sampling, self._limit)

    def _rollout(self, request: Request, answer: Completion) -> Rollout:
        (_, chat, prompt), start, ids = request.key, len(request.prompt.tokens), answer.token_ids
        written = [token for token in ids if token not in self._reader.stop_ids] if self._options.ignore_eos else ids
        return Rollout(
            np.append(request.prompt.tokens, ids),
            request.prompt.source,
            np.arange(start, start + len(ids)),
            by_token={"sampled": torch.tensor(answer.logprobs)},
            prompt=prompt_text(chat),
            text=self._model.renderer.answer(prompt, written)[0],
            stopped=answer.finish_reason == "stop",
        )
