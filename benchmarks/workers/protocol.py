"""What the harness and a worker tell each other, through two files in the worker's working folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

Settings = dict[str, Any]  # the peer's options for speed; one that is absent has the peer's default
Answers = list[list[int]]  # the new tokens of each answer, end token included; a prompt's n answers are adjacent
OPENING = 16  # the tokens of a warm-up's answers, and those by which two sides' answers are compared
ROLLOUT_TOKENS, GROUP, PPO_EPOCHS = 48, 8, 4


@dataclass(frozen=True)
class Work:
    """All that decides the result of a training job, given alike to both sides."""

    model: str
    algo: str
    lr: float
    precision: str
    batch_size: int
    prompt: str
    rows: list[dict[str, str]]
    stage: str = "sft"
    lora_rank: int = 16
    lora_alpha: int = 32

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size


@dataclass(frozen=True)
class Pretraining:
    corpus: str
    precision: str
    steps: int
    lr: float | None = None
    result: str | None = None  # the folder to leave the model in, if it is to be scored
    tokenizer: str = "openai-community/gpt2"
    batch_size: int = 8
    seq_len: int = 256

    @property
    def config(self) -> dict[str, Any]:
        sizes = {"vocab_size": 50257, "n_positions": self.seq_len, "n_embd": 512, "n_layer": 4, "n_head": 8}
        return {"model_type": "gpt2", **sizes}

    @property
    def flops(self) -> int:
        """Of a step's matrix products, with attention over half a window on average."""
        layers, width, words = (self.config[name] for name in ("n_layer", "n_embd", "vocab_size"))
        return 6 * self.batch_size * self.seq_len * width * (layers * (12 * width + self.seq_len) + words)


@dataclass(frozen=True)
class Generation:
    """All that decides the result of a generation job. A prompt is a text for Tutelage and token ids for a peer."""

    model: str
    warm_up: list[Any]  # other prompts, so that no side's prefix cache holds any of the timed work
    prompts: list[Any]
    max_tokens: int
    min_tokens: int = 0
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    forced: int = 0  # the tokens that a model such as BART opens every answer with, which are no part of it

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_tokens", "min_tokens", "n", "temperature", "top_p")}

    def shortened(self, prompts: list[Any], tokens: int) -> "Generation":
        tokens = min(tokens, self.max_tokens)
        return replace(self, prompts=prompts, max_tokens=tokens, min_tokens=min(tokens, self.min_tokens))


def characters_per_token(
    prompts: Any = None, completions: Sequence[str] = (), rows: Any = None, **_: Any
) -> list[float]:
    """A reward that costs nothing, and whose mean shows that two sides sample alike."""
    return [len(text) / ROLLOUT_TOKENS for text in completions]


def labelled(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
    """Every second row gets another's summary, as a bad answer."""
    return [
        row | {"summary": row["other" if at % 2 else "summary"], "label": not at % 2} for at, row in enumerate(rows)
    ]


def shared_length(sequences: Sequence[Sequence[Any]]) -> int:
    """The length of the start that all have in common."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False)))


def read_request() -> dict[str, Any]:
    return json.loads(Path("request.json").read_text())


def read_work() -> tuple[Work, Settings]:
    request = read_request()
    return Work(**request["work"]), request["settings"]


def read_generation() -> tuple[Generation, Settings]:
    request = read_request()
    return Generation(**request["work"]), request["settings"]


def write_reply(**reply: Any) -> None:
    Path("reply.json").write_text(json.dumps(reply))
