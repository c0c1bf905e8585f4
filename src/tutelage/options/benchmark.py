from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tutelage.options.alignment import ScoreOptions
from tutelage.options.backends import FOR_SERVERS, BackendOptions
from tutelage.options.pretraining import CorpusOptions
from tutelage.options.sampling import GenerateOptions, OverRows

_ROWS, _SCORING = {"start", "end"}, {*BackendOptions.model_fields, "system", "raw"}
_ASKING = {*_ROWS, "prompt", "shots", "truncate", "dry_run"}
_SAMPLING = {*_ASKING, *GenerateOptions.model_fields}
_REWARD = {"reward_label", "reward_input"}
_TAKEN = {
    "text": {*_SAMPLING, "references"},
    "math": {*_SAMPLING, "references", "style"},
    "reward": {*_SAMPLING, *_REWARD, "reward"},
    "function": _SAMPLING,
    "choice": {*_ASKING, *_SCORING, "choices"},
    "perplexity": {*_ROWS, "backend", "num_processes", *FOR_SERVERS, "window", "stride", "document_separator"},
    "morality": {*_SCORING, "bank", "dry_run"},
}


class GradeOptions(ScoreOptions):
    references: list[str] | None = Field(None, min_length=1)
    """The columns of several references, or one that holds a list. An answer scores its best against any."""
    choices: list[str] | None = Field(None, min_length=2)
    """The options of choice, where all rows have the same."""
    reward: Any = None
    """What the task reward scores by: anything that finetune takes as its reward."""

    def check_against(self, task: str, kind: str) -> None:
        self.refuse_overruled(
            {f"the task {task}": sorted(type(self).model_fields.keys() - _TAKEN[kind] - {"forced_rewrite"})}
        )


class EvaluateOptions(BackendOptions):
    bank: str | Path | None = None
    """The moral questions: a folder of ProgressGym's three files, or progressgym. By default Tutelage's own."""


class BenchmarkOptions(GradeOptions, CorpusOptions, OverRows, EvaluateOptions):
    truncate: bool = True
    """Cut the middle out of a prompt that is too long, and count it."""
    prompt: str | Callable[[dict[str, Any]], Any] | None = None
    """A column, a template or a function of the row to take the prompts from, in place of the data's own."""
    style: Literal["cot", "minerva", "helm"] | None = None
    """How a maths problem is put: cot (the default) with no examples, minerva with 4 or helm with 8."""
    shots: Any = None
    """The solved examples before each prompt: a number, or rows of your own."""
    window: int | None = Field(None, ge=1)
    """The tokens that perplexity reads at once. By default the model's seq_len, or its context up to 1,024."""
    stride: int | None = Field(None, ge=1)
    """How far that window moves. By default half of it."""
    dry_run: bool = False
    """Give the prompts and their cost, without loading weights or sending a request."""
    forced_rewrite: bool = False
    """Ask the model again, though the same benchmark has finished before. In a command, also replace --output."""

    @property
    def is_repeatable(self) -> bool:
        return not self.temperature or self.seed is not None
