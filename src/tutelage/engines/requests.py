"""What an engine is asked for, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tutelage.network.forest import Branch


@dataclass(slots=True)
class Request:
    """One sample, or one search by beams. The functions are given the answer's tokens so far."""

    prompt: "Branch"
    max_tokens: int
    seed: tuple[int, ...]
    key: Any = None  # the caller's
    meets_stop_text: Callable[[list[int]], bool] | None = None
    is_reasoning: Callable[[list[int]], bool] | None = None  # a schema waits for as long as it is
    is_streamed: bool = False  # the caller reads each step


@dataclass(slots=True)
class Completion:
    """One answer. `token_ids` and `logprobs` include the end token; `text` has no end token, reasoning or calls."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "error"] = "length"
    logprobs: list[float] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    error: str | None = None  # why a server gave no answer
