"""How the servers differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tutelage.errors import InputError
from tutelage.options import GenerateOptions

_BEYOND_OPENAI = ("top_k", "min_p", "min_tokens", "repetition_penalty")
MOST_STOPS = 4


@dataclass(frozen=True)
class Dialect:
    title: str
    # Its name for each option that OpenAI lacks.
    fields: Mapping[str, str] = field(default_factory=dict)
    # Sent unless an option says otherwise, since a server's own defaults cut and penalize.
    neutral: Mapping[str, Any] = field(default_factory=dict)
    cap_field: str = "max_tokens"  # in a chat
    most_n: int = 128
    plain_schema_field: str | None = None  # for plain completions
    takes_template_kwargs: bool = False
    # What makes it score a prompt. Only servers that also give an answer's token ids have this.
    scoring: Mapping[str, int] | None = None
    unscorable: int = 1  # of its positions
    in_logprobs: tuple[str, ...] = ()  # options that change its log-probabilities, which should be the model's own
    honours_seeds: bool = True

    def sampling(self, options: GenerateOptions) -> dict[str, Any]:
        """The fields that say how a token is chosen."""
        if options.num_beams > 1:
            raise self.refusal("num_beams")
        if options.seed is not None and options.temperature and not self.honours_seeds:
            raise self.refusal("seed")
        for name in filter(options.is_changed, self.in_logprobs if options.logprobs else ()):
            if name != "temperature" or options.temperature != 1:
                raise self.refusal(f"logprobs together with {name}")
        body = {**self.neutral, "temperature": options.temperature, "top_p": options.top_p}
        for name in filter(options.is_changed, _BEYOND_OPENAI):
            if name not in self.fields:
                raise self.refusal(name)
            body[self.fields[name]] = getattr(options, name)
        return body

    def schema(self, schema: dict[str, Any] | None, *, is_chat: bool) -> dict[str, Any]:
        if schema is None:
            return {}
        if (name := "response_format" if is_chat else self.plain_schema_field) is None:
            raise self.refusal("json_schema outside a chat")
        wrapped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
        return {name: wrapped if name == "response_format" else schema}

    def refusal(self, option: str) -> InputError:
        return InputError(f"{self.title} cannot honour {option}. Leave it out, or use the built-in engine.")


OPENAI = Dialect("OpenAI", cap_field="max_completion_tokens")
COMPATIBLE = Dialect("This server")
_VLLM = Dialect(
    "vLLM",
    {name: name for name in _BEYOND_OPENAI},
    {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    plain_schema_field="response_format",
    takes_template_kwargs=True,
    scoring={"logprobs": 0, "max_tokens": 0},
)
# By what `/v1/models` gives as `owned_by`.
BY_OWNER = {
    "vllm": _VLLM,
    "sglang": replace(
        _VLLM,
        title="SGLang",
        fields={name: name for name in ("top_k", "min_p", "min_tokens")},  # its penalty leaves the prompt out
        scoring={"logprobs": 1, "max_tokens": 1},
        unscorable=7,
        in_logprobs=("min_tokens", "json_schema", "temperature"),
    ),
    "tutelage": replace(_VLLM, title="Tutelage's server", neutral={}, takes_template_kwargs=False, unscorable=-1),
    "llamacpp": Dialect(
        "llama.cpp",
        {"top_k": "top_k", "min_p": "min_p", "repetition_penalty": "repeat_penalty"},
        {
            **{"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0, "repeat_last_n": 8192},
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        },
        most_n=1,  # more would need as many slots
        plain_schema_field="json_schema",
        takes_template_kwargs=True,
    ),
}
