"""The prompts and sampling options of the generation jobs."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.data import SMOLLM2, SUMMARIZE, Rows, dialogues, first_rows, long_rows, short_rows
from benchmarks.models import BART, GPT2, QWEN3
from benchmarks.workers.protocol import Generation

_WARM_UP = 8  # prompts


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    rows: Callable[[Path], tuple[Rows, Rows]]  # the warm-up's, and the timed ones
    prompt: str
    sampling: dict[str, Any]

    def work(self, data: Path) -> Generation:
        warm_up, prompts = ([self.prompt.format(**row) for row in rows] for rows in self.rows(data))
        return Generation(self.model, warm_up, prompts, **self.sampling)


def _exactly(tokens: int) -> dict[str, Any]:
    return {"max_tokens": tokens, "min_tokens": tokens}


def _dialogues(count: int, source: Callable[[Path, int], Rows] = dialogues) -> Callable[[Path], tuple[Rows, Rows]]:
    def read(data: Path) -> tuple[Rows, Rows]:
        rows = [{"dialogue": row["dialogue"]} for row in source(data, count + min(count, _WARM_UP))]
        return rows[count:], rows[:count]

    return read


def _problems_after_examples(data: Path) -> tuple[Rows, Rows]:
    solved, problems = first_rows(data, "gsm8k/train.jsonl", 12), first_rows(data, "gsm8k/test.jsonl", 20)

    def after(examples: Rows, rows: Rows) -> Rows:
        shown = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
        return [{"text": f"{shown}Question: {row['question']}\nAnswer:"} for row in rows]

    return after(solved[8:], problems[16:]), after(solved[:8], problems[:16])


def _mixture(data: Path) -> tuple[Rows, Rows]:
    """One-line instructions, word problems and dialogues of any length, in no order."""
    instructions = first_rows(data, "instruct/instruction-data.json", 32)
    texts = [f"{row['instruction']}\n{row['input']}".strip() for row in instructions]
    texts += [row["question"] for row in first_rows(data, "gsm8k/test.jsonl", 20)]
    talks = sorted(first_rows(data, "dialogsum/dev.jsonl", 400), key=lambda row: -len(row["dialogue"]))
    texts += [SUMMARIZE.format(**row) for row in talks[::20]]
    rows = [{"text": text} for text in random.Random(0).sample(texts, len(texts))]
    return rows[:_WARM_UP], rows[_WARM_UP:]


SUMMARIES = Workload("summaries", SMOLLM2, _dialogues(64), SUMMARIZE, _exactly(64))
FEWSHOT = Workload(
    "fewshot", SMOLLM2, _problems_after_examples, "{text}", {**_exactly(64), "n": 4, "temperature": 0.8, "top_p": 0.95}
)
T5 = Workload("t5", "google/flan-t5-base", _dialogues(32), SUMMARIZE, _exactly(48))
SINGLE = Workload("single", SMOLLM2, _dialogues(1), SUMMARIZE, _exactly(256))
RAGGED = Workload("ragged", SMOLLM2, _mixture, "{text}", {"max_tokens": 128})
ON_GPT2 = Workload("gpt2", GPT2, _dialogues(16), SUMMARIZE, _exactly(32))
ON_QWEN3 = Workload("qwen3", QWEN3, _dialogues(4), SUMMARIZE, _exactly(32))
ON_BART = Workload("bart", BART, _dialogues(16), SUMMARIZE, _exactly(32) | {"forced": 1})
SHORT = Workload("short", GPT2, _dialogues(256, short_rows), "{dialogue}", _exactly(8))
LONG = Workload("long", SMOLLM2, _dialogues(1, long_rows), SUMMARIZE, _exactly(32))
