"""What quantized weights cost in perplexity, on passages of web text."""

import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.data import SMOLLM2, first_rows
from benchmarks.processes import OUR_PYTHON, run_worker
from benchmarks.tables import table

MODELS = [SMOLLM2, "openai-community/gpt2", "google/flan-t5-small"]
_PRECISIONS = ("fp32", "int8", "int4")
_PASSAGES, _GIVEN_WORDS, _SCORED_WORDS = 48, 16, 160  # about 10,000 scored tokens


@dataclass(frozen=True)
class Costs:
    tokens: dict[str, int]  # by model
    perplexities: dict[str, dict[str, float]]  # by model and precision
    sound = True

    def to_dict(self) -> dict[str, Any]:
        return {"job": "quantization", **asdict(self)}

    def markdown(self) -> str:
        rows = []
        for model, found in self.perplexities.items():
            quantized = [f"{found[each]:.2f} ({found[each] / found['fp32'] - 1:+.1%})" for each in _PRECISIONS[1:]]
            rows.append([model, f"{self.tokens[model]:,}", f"{found['fp32']:.2f}", *quantized])
        return "\n\n".join(["### quantization", table(["model", "tokens", *_PRECISIONS], rows)])


@dataclass(frozen=True)
class Perplexities:
    """Measures each model at each precision once, however many jobs ask."""

    data: Path
    _replies: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)

    def compare(self, models: list[str]) -> Costs:
        found = {model: {each: self._measure(model, each)["perplexity"] for each in _PRECISIONS} for model in models}
        return Costs({model: self._measure(model, "fp32")["tokens"] for model in models}, found)

    def rise(self, model: str, precision: str) -> float:
        return self._measure(model, precision)["perplexity"] / self._measure(model, "fp32")["perplexity"] - 1

    def _measure(self, model: str, precision: str) -> dict[str, Any]:
        if (model, precision) not in self._replies:
            request = {"model": model, "precision": precision, "passages": passages(self.data)}
            self._replies[model, precision] = reply = run_worker(OUR_PYTHON, "perplexity_ours", request)[0]
            print(f"perplexity: {reply['perplexity']:.4g}, {model} in {precision}", file=sys.stderr)
        return self._replies[model, precision]


def passages(data: Path) -> list[tuple[str, str]]:
    """The first words of each page, and those after them, which are scored."""
    pages = first_rows(data, "formats/c4_demo.jsonl", _PASSAGES, lambda row: row["text"].count(" ") > 4 * _GIVEN_WORDS)
    split = [page["text"].split(" ")[: _GIVEN_WORDS + _SCORED_WORDS] for page in pages]
    return [(" ".join(words[:_GIVEN_WORDS]), " ".join(["", *words[_GIVEN_WORDS:]])) for words in split]
