"""What sampling and grading need of a model, whether its files are here or it is behind an API."""

from dataclasses import dataclass
from typing import Any, Protocol

from tutelage.data import Conversation
from tutelage.jobs.sampler import DEFAULT_CAP, Sampler
from tutelage.options import GenerateOptions
from tutelage.remote.cost import Prices
from tutelage.render.messages import Tools


@dataclass(frozen=True)
class Job:
    """How a call samples, beyond the user's options."""

    cap: int = DEFAULT_CAP  # without max_tokens
    batch_scale: float = 1
    parse_calls: bool = True  # else tool calls are in the text, as in a reference
    owner: str | None = None  # the result that the answers are for, whose call comes back for those that failed
    keeps: bool = False  # nothing else saves the answers, so paid ones stay for the same call to use
    is_repeatable: bool = False  # earlier answers will do, though they are drawn without a seed


class Answerer(Protocol):
    @property
    def is_plain(self) -> bool:
        """Whether prompts get no template."""

    @property
    def continues_prompts(self) -> bool:
        """Whether an answer follows its prompt in one text, as it does not in an encoder-decoder model."""

    @property
    def counts_exactly(self) -> bool: ...

    def identity(self) -> dict[str, Any]: ...

    def sampler(self, options: GenerateOptions, job: Job = ...) -> Sampler: ...

    def reference(self, text: str, tool_calls: Tools) -> str:
        """The text of an answer that is exactly this turn."""

    def count_tokens(self, text: str) -> int: ...

    def asked(self, chat: Conversation, options: GenerateOptions) -> tuple[str, int]:
        """A prompt as it is sent, and its tokens."""

    def default_cap(self, usual: int) -> int: ...

    def prices(self, options: GenerateOptions) -> Prices | None: ...

    def limits(self) -> tuple[float, float]:
        """The requests and the tokens a minute that its server has stated."""
