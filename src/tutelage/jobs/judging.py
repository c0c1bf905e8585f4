"""A reward model in use: the score of an answer to a prompt."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tutelage.data import Conversation
from tutelage.errors import InputError, did_you_mean, located
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.prompts import branch_of, say_truncated, with_texts
from tutelage.network.base import Network
from tutelage.network.classifiers import ClassifierLoader
from tutelage.options import ScoreOptions
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered
from tutelage.render.texts import TextsRenderer

_AT_ONCE = 1024


class OpenJudge(OpenModel):
    loader: ClassifierLoader

    @cached_property
    def renderer(self) -> Any:
        return super().renderer if self.loader.is_decoder else TextsRenderer(self.loader.tokenizer(), "pair")

    def untrained_ids(self) -> list[int]:
        return list(self.renderer.added_ids)

    def describe(self, folder: Path) -> None:
        self.renderer.save(folder)


class Judge:
    """It counts the prompts, and the answers, that lost their middle to fit."""

    def __init__(self, model: OpenJudge, options: ScoreOptions) -> None:
        self._model, self._label = model, _label_index(model, options.reward_label)
        self.has_labels = model.loader.config.num_labels > 1
        form = options.reward_input or ("joined" if self.has_labels else "pair")
        self._renderer = model.renderer if form == "pair" else TextsRenderer(model.renderer.tokenizer, form)
        self.cut_prompts = self.cut_answers = 0

    def load(self) -> Network:
        return self._model.network_for("auto")

    def scores(self, chats: Sequence[Conversation], texts: Sequence[str]) -> list[float]:
        branches = [branch_of(self._render(chat, text)) for chat, text in zip(chats, texts, strict=True)]
        network = self.load()
        with network.sampling():
            return network.in_parts(branches, lambda part: network.outputs(part)[:, self._label].tolist())

    def say_counts(self) -> None:
        say_truncated(self.cut_prompts)
        if self.cut_answers:
            say(f"{counted(self.cut_answers, 'answer')} lost the middle to fit the reward model's context.")

    def _render(self, chat: Conversation, text: str) -> Rendered:
        kept = len(text)
        with located(chat.where):
            while True:
                answer = [{"role": "assistant", "content": text[: kept - kept // 2] + text[len(text) - kept // 2 :]}]
                if found := self._renderer.judged(chat.messages, [answer], chat.tools, limit=self._model.context):
                    break
                if not kept:
                    raise InputError(f"the prompt cannot be cut to the reward model's {self._model.context} tokens.")
                kept = kept * 7 // 8
            if not found[0].tokens:  # a model in training may end at once, which must not end its run
                if (end := self._renderer.tokenizer.eos_token_id) is None:
                    raise InputError("the answer is empty, so there is nothing to score. Leave reward_input out.")
                found[0].extend([end], trained=False)
        self.cut_prompts += found[0].truncated
        self.cut_answers += kept < len(text)
        return found[0]


def _label_index(model: OpenJudge, label: int | str | None) -> int:
    config = model.loader.config
    names = [config.id2label[index] for index in range(config.num_labels)]
    choices = f"Set reward_label to one of {', '.join(names)}, or to its index."
    if label is None:
        if len(names) > 1:
            raise InputError(f"{model.files.location} has several labels, and any could be the good one. {choices}")
        return 0
    known = {str(index): index for index in range(len(names))}
    if isinstance(label, str):
        known |= {name.lower(): index for index, name in enumerate(names)} | {name: names.index(name) for name in names}
    if (index := known.get(str(label), known.get(str(label).lower()))) is None:
        raise InputError(f"{model.files.location} has no label {label!r}.{did_you_mean(str(label), names)} {choices}")
    return index


def score(model: OpenJudge, prompts: Any, completions: Any, options: ScoreOptions) -> list[float]:
    chats, texts = with_texts(prompts, completions, "completion")
    judge, found = Judge(model, options), []
    with Progress("Scoring", len(chats)) as progress:
        for start in range(0, len(chats), _AT_ONCE):
            found += judge.scores(chats[start : start + _AT_ONCE], texts[start : start + _AT_ONCE])
            progress.advance(len(found) - start)
    judge.say_counts()
    return found
