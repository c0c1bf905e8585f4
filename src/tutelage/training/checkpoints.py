"""A checkpoint: a model folder that loads like any other, with what the loop needs to go on from it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tutelage.files import atomic, writing
from tutelage.network.tuning import Tuning
from tutelage.store.locate import checkpoint_folder
from tutelage.store.manifest import read_json, write_json
from tutelage.store.runs import OPTIMIZER, STATE, Run
from tutelage.training.optimizer import Optimizer


@dataclass
class State:
    """Data order and dropout follow from the seed and the step, so no random state needs saving."""

    step: int = 0
    first_loss: float | None = None
    recent_losses: list[float] = field(default_factory=list)
    before: dict[str, float] | None = None  # validation before any training
    best: dict[str, float] | None = None
    best_step: int | None = None
    stale_validations: int = 0


class Checkpoints:
    def __init__(self, run: Run, tuning: Tuning, describe: Callable[[Path, int], None], resumable: bool) -> None:
        """`describe` adds the tokenizer and the manifest to a folder of weights."""
        self.run, self.resumable = run, resumable
        self._tuning, self._describe = tuning, describe

    def save(self, state: State, optimizer: Optimizer) -> None:
        folder = checkpoint_folder(self.run.folder, state.step)
        if folder.exists():
            return
        with atomic(folder) as scratch:
            scratch.mkdir()
            self._tuning.save(scratch)
            self._describe(scratch, state.step)
            if self.resumable:
                optimizer.save(scratch / OPTIMIZER)
                write_json(scratch / STATE, asdict(state))
        with writing(folder):
            self.run.prune(state.step, state.best_step)

    def restore(self, step: int, optimizer: Optimizer) -> State:
        folder = checkpoint_folder(self.run.folder, step)
        self._tuning.restore(folder)
        optimizer.restore(folder / OPTIMIZER)
        return State(**read_json(folder / STATE))
