"""What an engine is asked for, and what comes back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tutelage.network.forest import Branch


@dataclass(slots=True)
class Request:
    prompt: "Branch"
    max_tokens: int
    seed: tuple[int, ...]


@dataclass(slots=True)
class Completion:
    """One answer. `token_ids` and `logprobs` include the end token; `text` has neither it nor the reasoning."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    logprobs: list[float] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
