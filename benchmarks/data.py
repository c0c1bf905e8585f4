"""The rows that jobs are made of, read from the test data's folder."""

import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.errors import BenchmarkError

Rows = list[dict[str, str]]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMMARIZE = "Summarize the following conversation.\n\n{dialogue}\n\nSummary: "
_MAX_DIALOGUE_CHARACTERS = 1300
_SOURCES = {
    "dialogsum": "DialogSum (github.com/cylnlp/dialogsum)",
    "formats": "LLaMA-Factory's demo data (github.com/hiyouga/LLaMA-Factory)",
    "gsm8k": "GSM8K (github.com/openai/grade-school-math)",
    "instruct": "github.com/rasbt/LLMs-from-scratch",
    "math": "MATH-500 (Hendrycks et al., 2021; Lightman et al., 2023)",
    "morality": "ProgressGym (github.com/PKU-Alignment/ProgressGym)",
    "sentiment": "SST-2 (Socher et al., 2013)",
    "shakespeare": "Tiny Shakespeare (github.com/karpathy/char-rnn)",
}


def required(data: Path, name: str) -> Path:
    if not (path := data / name).is_file():
        raise BenchmarkError(f"{path} is missing. It comes from {_SOURCES[path.parent.name]}.")
    return path


def first_rows(data: Path, name: str, count: int, keep: Callable[[dict[str, str]], bool] = bool) -> Rows:
    """The first `count` rows to `keep` of a JSON or JSON Lines file."""
    path = required(data, name)
    content = path.read_bytes()
    rows = list(filter(keep, json.loads(content) if path.suffix == ".json" else map(json.loads, content.splitlines())))
    if len(rows) < count:
        raise BenchmarkError(f"{path} has {len(rows)} rows that suit the job and {count} are needed.")
    return rows[:count]


def short_rows(data: Path, count: int) -> Rows:
    """Of about 20 tokens: the start of a question, and its next words."""
    texts = [row["question"].split() for row in first_rows(data, "gsm8k/train.jsonl", count)]
    return [{"dialogue": " ".join(words[:10]), "summary": " " + " ".join(words[10:16])} for words in texts]


def long_rows(data: Path, count: int) -> Rows:
    """Of about 4,000 tokens: many dialogues, with the last one's summary."""
    rows = first_rows(data, "dialogsum/dev.jsonl", 25 * count)
    groups = (rows[at : at + 25] for at in range(0, len(rows), 25))
    return [
        {"dialogue": "\n".join(row["dialogue"] for row in own)[-12_800:], "summary": own[-1]["summary"]}
        for own in groups
    ]


def dialogues(data: Path, count: int) -> Rows:
    """DialogSum's first short dialogues, with their summaries."""
    rows = first_rows(data, "dialogsum/train.jsonl", count, lambda row: len(row["dialogue"]) < _MAX_DIALOGUE_CHARACTERS)
    return [{"dialogue": row["dialogue"], "summary": row["summary"]} for row in rows]
