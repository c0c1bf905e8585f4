"""What the harness and a worker tell each other, through two files in the worker's working folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Settings = dict[str, Any]  # the peer's options for speed; one that is absent has the peer's default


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
    lora_rank: int = 16
    lora_alpha: int = 32

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size


def read_request() -> dict[str, Any]:
    return json.loads(Path("request.json").read_text())


def read_work() -> tuple[Work, Settings]:
    request = read_request()
    return Work(**request["work"]), request["settings"]


def write_reply(**reply: Any) -> None:
    Path("reply.json").write_text(json.dumps(reply))
