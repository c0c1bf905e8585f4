"""What one call's sampling is on any back end: answers by prompt, and counts of what went amiss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from tutelage.data import Conversation
from tutelage.engines.requests import Completion
from tutelage.errors import InputError, RunError
from tutelage.jobs.prompts import conversations, say_truncated
from tutelage.options import GenerateOptions
from tutelage.progress import counted, say
from tutelage.remote.cost import Cost

if TYPE_CHECKING:
    from tutelage.jobs.answerer import Answerer

Prompts = Callable[[], Iterable[Conversation]]
Finished = tuple[int, Conversation, list[Completion]]
DEFAULT_CAP = 2048


class Sampler(ABC):
    def __init__(self, options: GenerateOptions, max_tokens: int) -> None:
        self._options, self.max_tokens = options, max_tokens
        self.truncated_rows, self.cut_off = set[int](), 0
        self.failed, self._first_failure = 0, ""
        self.cost: Cost | None = None  # of the job, where answers are paid for

    @abstractmethod
    def stream(self, chat: Conversation) -> Iterator[str]: ...

    @abstractmethod
    def _finished(self, prompts: Prompts, count: int, done: Container[int]) -> Iterator[Finished]: ...

    def finished(self, prompts: Prompts, count: int, done: Container[int] = ()) -> Iterator[Finished]:
        """As they finish, in bounded memory, for the prompts that are not `done`. That all fail is an error."""
        in_vain = 0
        for index, chat, answers in self._finished(prompts, count, done):
            errors = [each.error for each in answers if each.finish_reason == "error"]
            self.cut_off += sum(each.finish_reason == "length" for each in answers)
            self.failed += len(errors)
            self._first_failure = self._first_failure or (f"{chat.where}: {errors[0]}" if errors else "")
            in_vain += len(errors) == len(answers)
            yield index, chat, answers
        if count and in_vain == count:
            raise RunError(f"No prompt was answered. {self._first_failure}.")

    def answers(self, prompts: Prompts, count: int) -> Iterator[tuple[Conversation, list[Completion]]]:
        """In the order of the prompts."""
        early, wanted = {}, 0
        for index, chat, completions in self.finished(prompts, count):
            early[index] = chat, completions
            while wanted in early:
                yield early.pop(wanted)
                wanted += 1

    def say_surprises(self) -> None:
        # A caller who sets max_tokens expects to meet it.
        if self.truncated_rows or self.failed or not self._options.max_tokens:
            self.say_counts()

    def say_counts(self) -> None:
        say_truncated(len(self.truncated_rows))
        if self.cut_off:
            answers = counted(self.cut_off, "answer")
            say(f"{answers} had not ended by max_tokens={self.max_tokens} or the last position.")
        self.say_failures()

    def say_failures(self) -> None:
        if self.failed:
            say(f"{counted(self.failed, 'answer')} failed, with the finish_reason error. {self._first_failure}.")


def generate(open_model: Callable[[], "Answerer"], prompts: Any, options: GenerateOptions) -> list[list[Completion]]:
    chats = list(conversations(prompts))
    sampler = open_model().sampler(options)
    answers = [completions for _, completions in sampler.answers(lambda: chats, len(chats))]
    sampler.say_surprises()
    return answers


def stream(open_model: Callable[[], "Answerer"], prompt: Any, options: GenerateOptions) -> Iterator[str]:
    if options.n > 1 or options.num_beams > 1 or options.logprobs or options.batch:
        raise InputError("A stream is the text of one answer. For n, num_beams, logprobs or batch, use generate.")
    if options.backend == "deepspeed":
        raise InputError("One answer needs only one engine. Leave backend out.")
    chats = list(conversations(prompt))
    if len(chats) != 1:
        raise InputError(f"A stream answers one prompt, not {len(chats)}. For several, use generate.")
    return open_model().sampler(options).stream(chats[0])
