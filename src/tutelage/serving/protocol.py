"""The requests that the server takes. A field that it cannot honour is refused by name."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from tutelage.options import GenerateOptions

MOST_ANSWERS = 128
_MOST_STOPS, _LONGEST_STOP = 16, 1000


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Schema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Streaming(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_ANSWERS)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] = Field([])
    seed: int | None = None
    stream: bool = False
    stream_options: _Streaming = _Streaming()
    response_format: _Format = _Format(type="text")
    # As vLLM and SGLang name them.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    min_tokens: NonNegativeInt = 0
    repetition_penalty: float = Field(1.0, gt=0)
    stop_token_ids: list[NonNegativeInt] = Field([], max_length=256)
    return_token_ids: bool = False
    # Clients send these unasked.
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    logit_bias: dict[str, float] = Field({}, max_length=0)
    user: str | None = None

    @classmethod
    def read(cls, values: Any) -> Self:
        if not isinstance(values, dict):
            raise Refusal("The body must be a JSON object.")
        try:
            return cls.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                whole = ".".join(map(str, problem["loc"]))
                raise Refusal(f"{whole} is not supported.", param=name, code="unsupported_parameter") from None
            raise Refusal(f"{name}: {problem['msg']}.", param=name) from None

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens go with each log-probability. None asks for no log-probabilities."""
        raise NotImplementedError

    def options(self, **others: Any) -> GenerateOptions:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > _MOST_STOPS or any(len(each) > _LONGEST_STOP for each in stops):
            raise Refusal(f"stop takes {_MOST_STOPS} texts of {_LONGEST_STOP:,} characters at most.", param="stop")
        # Clients send cuts with any temperature, and a greedy choice survives them all.
        cuts = {"top_p": self.top_p, "top_k": max(0, self.top_k) or None, "min_p": self.min_p or None}
        values = self.model_dump(include={"temperature", "max_tokens", "min_tokens", "repetition_penalty"})
        values |= {"stop": stops, "json_schema": self._schema(), "logprobs": self.likeliest is not None}
        values |= {"seed": None if self.seed is None else self.seed % 2**64} | (cuts if self.temperature else {})
        # Equal greedy answers are refused by `generate`, and allowed by the protocol.
        return GenerateOptions.checked(values | others).model_copy(update={"n": self.n})

    def _schema(self) -> dict[str, Any] | None:
        given = self.response_format
        if given.type != "json_schema":
            return {"type": "object"} if given.type == "json_object" else None
        if given.json_schema is None:
            raise Refusal("response_format needs its json_schema.", param="response_format")
        return given.json_schema.content


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    store: Literal[False] = False

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class PlainBody(Body):
    prompt: str | list[NonNegativeInt] | list[str] | list[list[NonNegativeInt]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]
