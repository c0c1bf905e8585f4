"""What an answer earns in reinforcement learning: a weighted sum of reward models, tasks and users' functions."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from tutelage.data import Conversation
from tutelage.errors import InputError, RewardError
from tutelage.jobs.functions import fingerprint, load_function
from tutelage.jobs.grading import names_function
from tutelage.jobs.judging import Judge, OpenJudge
from tutelage.jobs.questions import references_of
from tutelage.options import ScoreOptions
from tutelage.render import Renderer
from tutelage.tasks import TASKS, Task


@dataclass
class _Part:
    name: str
    weight: float
    identity: Callable[[], Any]
    score: Callable[[Sequence[Conversation], Sequence[str]], Any]


class Rewards:
    def __init__(
        self, reward: Any, options: ScoreOptions, renderer: Renderer | None, open_judge: Callable[[Any], OpenJudge]
    ) -> None:
        """`renderer` writes references that are tool calls."""
        self._options, self._renderer, self._open_judge = options, renderer, open_judge
        self.judges: list[Judge] = []
        self._graded: list[Task] = []
        self._parts = [self._part(*entry) for entry in weighted(reward)]
        names = [part.name for part in self._parts]
        for number, part in enumerate(self._parts, 1):
            part.name += f"-{number}" * (names.count(part.name) > 1)
        if not self.judges and (given := next(filter(options.is_changed, ("reward_label", "reward_input")), None)):
            raise InputError(f"{given} is for a reward model, and no reward is one. Leave it out.")
        if options.reward_label is not None and not any(judge.has_labels for judge in self.judges):
            raise InputError("reward_label is for a classifier with several labels, and no reward has. Leave it out.")

    def identity(self) -> list[Any]:
        return [[part.identity(), part.weight] for part in self._parts]

    def description(self) -> dict[str, float]:
        return {part.name: part.weight for part in self._parts}

    def check(self, chat: Conversation) -> None:
        for task in self._graded:
            references_of(chat, task)

    def of(self, chats: Sequence[Conversation], texts: Sequence[str]) -> list[tuple[float, dict[str, float]]]:
        """Each answer's weighted sum, and its parts by name."""
        weights = self.description()
        found = zip(*(_checked(part.name, part.score(chats, texts), chats) for part in self._parts), strict=True)
        parts = [dict(zip(weights, values, strict=True)) for values in found]
        return [(sum(weights[name] * value for name, value in own.items()), own) for own in parts]

    def _part(self, reward: Any, weight: float) -> _Part:
        if isinstance(reward, str) and reward in TASKS:
            self._graded.append(TASKS[reward])
            return _Part(reward, weight, lambda: reward, partial(self._grade, TASKS[reward]))
        if names_function(reward):
            reward = load_function(*reward.rsplit(":", 1))
        if callable(reward):
            name = getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__).strip("<>")
            return _Part(name, weight, partial(fingerprint, reward), partial(_call, name, reward))
        try:
            model = self._open_judge(reward)
        except InputError as error:
            kinds = f"a reward model, {', '.join(TASKS)}, a function or FILE.py:FUNCTION"
            raise InputError(f"{error} A reward is {kinds}.") from None
        options = self._options
        if model.loader.config.num_labels == 1:  # the label may be for a classifier beside it
            options = options.model_copy(update={"reward_label": None})
        self.judges.append(judge := Judge(model, options))
        return _Part(os.path.basename(model.files.location), weight, model.identity, judge.scores)

    def _grade(self, task: Task, chats: Sequence[Conversation], texts: Sequence[str]) -> list[float]:
        write = self._renderer.reference if self._renderer else lambda text, _: text
        return [
            max(
                task.score(text, write(reference, chat.tool_calls))[task.headline]
                for reference in references_of(chat, task) or [""]
            )
            for chat, text in zip(chats, texts, strict=True)
        ]


def prompt_text(chat: Conversation) -> str:
    return next((each for each in reversed(chat.messages) if each["role"] == "user"), chat.messages[-1])["content"]


def weighted(reward: Any) -> list[tuple[Any, float]]:
    def is_weighted(entry: Any) -> bool:
        return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], Real)

    entries = reward if isinstance(reward, list | tuple) and not is_weighted(reward) else [reward]
    found = [(entry[0], float(entry[1])) if is_weighted(entry) else (entry, 1.0) for entry in entries]
    if not found or any(isinstance(each, list | tuple | Real) or not math.isfinite(weight) for each, weight in found):
        raise InputError(f"reward cannot be {reward!r:.80}. Give one reward, or a list of (reward, weight).")
    return found


def _call(name: str, function: Callable[..., Any], chats: Sequence[Conversation], texts: Sequence[str]) -> Any:
    try:
        return function([prompt_text(chat) for chat in chats], list(texts), [dict(chat.row) for chat in chats])
    except Exception as error:
        raise RewardError(
            f"The reward {name!r} raised {type(error).__name__}: {error}. It must take (prompts, completions, rows), "
            "and give a number for any completion, an empty one too."
        ) from error


def _checked(name: str, found: Any, chats: Sequence[Conversation]) -> list[float]:
    values = found.tolist() if hasattr(found, "tolist") else found
    if not isinstance(values, list | tuple) or len(values) != len(chats):
        what = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.40}"
        raise RewardError(
            f"The reward {name!r} gave {what} for {len(chats)} completions. Return a list with one for each."
        )
    values = [each.item() if getattr(each, "ndim", None) == 0 else each for each in values]
    for value, chat in zip(values, chats, strict=True):
        if not isinstance(value, Real) or not math.isfinite(value):
            raise RewardError(f"{chat.where}: the reward {name!r} gave {value!r:.40}. Return a finite number.")
    return list(map(float, values))
