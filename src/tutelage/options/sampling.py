from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from tutelage.errors import InputError
from tutelage.options.backends import BackendOptions
from tutelage.options.base import Options

_SCHEMA_KEYS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


class _Sampling(Options):
    _samples: ClassVar[bool] = True

    n: int = Field(1, ge=1, le=4096)
    """Answers for each prompt. More than one needs a temperature or beams."""
    temperature: float = Field(0.0, ge=0)
    """0 takes the likeliest token each time."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together reach this probability."""
    top_k: int | None = Field(None, ge=1)
    """Sample among this many of the likeliest tokens."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Sample among the tokens that are at least this share as likely as the likeliest."""
    max_tokens: int | None = Field(None, ge=1)
    """The most new tokens in an answer. By default it runs to its end token, within a generous cap."""
    min_tokens: int = Field(0, ge=0)
    """The tokens that an answer has before an end token or a stop text can end it."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Texts that end an answer. They are left out of it."""
    num_beams: int = Field(1, ge=1, le=256)
    """Above 1, search with this many beams, and return the n answers that are likeliest per token."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, makes the tokens of the prompt and of the answer so far less likely."""
    seed: NonNegativeInt | tuple[NonNegativeInt, ...] | None = None
    """Makes sampling repeatable; in Python, a list gives each prompt its own. By default each call draws afresh."""
    logprobs: bool = False
    """Also return each token's log-probability, before temperature and cuts."""
    json_schema: dict[str, Any] | None = None
    """A JSON schema that each answer is held to; in Python, also a pydantic class."""
    system: str | None = None
    """A system message for prompts that have none."""
    tools: list[dict[str, Any]] | None = None
    """Tools, in OpenAI's form, for prompts that have none."""
    raw: bool = False
    """Send each prompt as it is, without the template."""
    truncate: bool = False
    """Cut the middle out of a prompt that is too long, as training does, instead of refusing it."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else () if stop is None else stop

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_class(cls, schema: Any) -> Any:
        return schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema

    @model_validator(mode="after")
    def _agree(self) -> Self:
        cuts = self.top_p < 1 or self.top_k or self.min_p
        if self.num_beams > 1 and (self.temperature or cuts):
            raise InputError(
                "Beams take no sampling options. Leave out num_beams, or temperature, top_p, top_k, min_p."
            )
        if self.n > self.num_beams > 1:
            raise InputError(f"n={self.n} answers need as many beams. Raise num_beams to {self.n}, or lower n.")
        if self.temperature == 0 and self.n > self.num_beams and self._samples:
            raise InputError(
                f"n={self.n} would give the same answer {self.n} times. Set a temperature, such as 0.8, or num_beams."
            )
        if self.temperature == 0 and cuts:
            raise InputError("top_p, top_k and min_p need a temperature above 0. Set one, or leave them out.")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}. Change one.")
        if self.json_schema is not None and (self.min_tokens or self.stop):
            raise InputError("An answer to json_schema ends where its JSON does. Leave out min_tokens and stop.")
        if self.json_schema and not self.json_schema.keys() & _SCHEMA_KEYS:  # unknown keys constrain nothing
            raise InputError(
                'json_schema has no "type", so any JSON would pass. Give the schema itself, not an example or a '
                'wrapper: {"type": "object", "properties": {...}}.'
            )
        if self.raw and (self.system or self.tools):
            raise InputError("raw=True uses no template, so there is no place for system or tools. Leave one out.")
        return self


class GenerateOptions(BackendOptions, _Sampling):
    pass


class OverRows(GenerateOptions):
    start: int = Field(0, ge=0)
    """The first row to use, counted from 0."""
    end: int | None = Field(None, ge=1)
    """The row to stop before."""


class CostOptions(OverRows):
    """Those of the call that is priced, in which `n` needs no temperature."""

    _samples: ClassVar[bool] = False


class InferenceOptions(OverRows):
    result_data_name: str | None = None
    """Save the rows under this name as they finish. The same call resumes, or returns them when all are done."""
    batch_size_multiplier_log2: int = Field(0, ge=-10, le=10)
    """Each step up doubles the prompts that run together, as far as memory allows."""
    purpose: Literal["responses", "logprobs"] = "responses"
    """responses adds the model's answer to each row, and logprobs the log-probability of the row's own."""
    forced_rewrite: bool = False
    """Replace other rows that are saved under the same name."""
