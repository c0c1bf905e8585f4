from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tutelage.errors import InputError
from tutelage.options.base import Options


class GenerateOptions(Options):
    n: int = Field(1, ge=1, le=4096)
    """Answers for each prompt. More than one needs a temperature."""
    temperature: float = Field(0.0, ge=0)
    """0 takes the likeliest token each time."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together reach this probability."""
    top_k: int | None = Field(None, ge=1)
    """Sample among this many of the likeliest tokens."""
    max_tokens: int | None = Field(None, ge=1)
    """The most new tokens in an answer. By default it runs to its end token, within a generous cap."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Texts that end an answer. They are left out of it."""
    seed: int | None = Field(None, ge=0)
    """Makes sampling repeatable. By default each call draws afresh."""
    logprobs: bool = False
    """Also return each token's log-probability, before temperature and cuts."""
    system: str | None = None
    """A system message for prompts that have none."""
    tools: list[dict[str, Any]] | None = None
    """Tools, in OpenAI's form, for prompts that have none."""
    raw: bool = False
    """Send each prompt as it is, without the template."""
    truncate: bool = False
    """Cut the middle out of a prompt that is too long, as training does, instead of refusing it."""
    backend: Literal["auto", "native"] = "auto"
    """The engine. native is the built-in one."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else () if stop is None else stop

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.temperature == 0 and self.n > 1:
            raise InputError(f"n={self.n} would give the same answer {self.n} times. Set a temperature, such as 0.8.")
        if self.temperature == 0 and (self.top_p < 1 or self.top_k):
            raise InputError("top_p and top_k do nothing at temperature 0. Set a temperature, or leave them out.")
        if self.raw and (self.system or self.tools):
            raise InputError("raw=True uses no template, so there is no place for system or tools. Leave one out.")
        return self


class _OverRows(GenerateOptions):
    start: int = Field(0, ge=0)
    """The first row to use, counted from 0."""
    end: int | None = Field(None, ge=1)
    """The row to stop before."""


class InferenceOptions(_OverRows):
    result_data_name: str | None = None
    """Save the rows under this name. The same call then returns them without sampling again."""
    batch_size_multiplier_log2: int = Field(0, ge=-10, le=10)
    """Each step up doubles the prompts that run together, as far as memory allows."""
    purpose: Literal["responses"] = "responses"
    """What to add to each row."""
    forced_rewrite: bool = False
    """Replace other rows that are saved under the same name."""


class BenchmarkOptions(_OverRows):
    truncate: bool = True
    """Cut the middle out of a prompt that is too long, and count it."""
    prompt: str | None = None
    """A column or a template to take the prompts from, in place of the data's own."""
