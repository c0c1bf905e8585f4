"""A checkpoint: a model folder that loads like any other, with what the loop needs to go on from it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from tutelage.files import atomic
from tutelage.network.tuning import Tuning
from tutelage.options import FinetuneOptions
from tutelage.store.folders import checkpoint_folder
from tutelage.store.manifest import METRICS, read_json, write_json
from tutelage.store.runs import OPTIMIZER, STAGE_STATE, STATE, Run
from tutelage.training.optimizer import Optimizer
from tutelage.training.parallel.base import Parallel
from tutelage.training.stage import Metrics, Stage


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
    plateaus: int = 0
    loss_scale: float = 1


class Checkpoints:
    def __init__(
        self,
        run: Run,
        tuning: Tuning,
        parallel: Parallel,
        describe: Callable[[Path, int], None],
        options: FinetuneOptions,
    ) -> None:
        """`describe` adds the tokenizer and the manifest to a folder of weights. Only the first rank writes."""
        self.run, self.resumable, self._keeps_all = run, options.save_checkpoints, options.keep_checkpoints == "all"
        self._tuning, self._parallel, self._describe = tuning, parallel, describe

    def log(self, row: Metrics, log: str = METRICS) -> None:
        if self._parallel.team.leads:
            self.run.log(row, log)

    def save(self, state: State, optimizer: Optimizer, stage: Stage) -> None:
        folder, team = checkpoint_folder(self.run.folder, state.step), self._parallel.team
        if not team.leading(folder.exists):
            self._write(folder, state, optimizer, stage)
        team.leading(lambda: self.run.prune(state.step, state.best_step, self._keeps_all))

    def _write(self, folder: Path, state: State, optimizer: Optimizer, stage: Stage) -> None:
        team = self._parallel.team
        weights, entries = self._parallel.weights(), optimizer.entries() if self.resumable else ()
        moments = {entry: value.cpu() for entry, value in entries if team.leads}

        def write() -> None:
            with atomic(folder) as scratch:
                scratch.mkdir()
                self._tuning.save(scratch, weights)
                self._describe(scratch, state.step)
                if self.resumable:
                    save_file(_without_sharing(moments), scratch / OPTIMIZER)
                    write_json(scratch / STATE, asdict(state))
                    if own := stage.state():
                        save_file(own, scratch / STAGE_STATE)

        team.leading(write)

    def restore(self, step: int, optimizer: Optimizer, stage: Stage) -> State:
        folder = checkpoint_folder(self.run.folder, step)
        saved = load_file(folder / STAGE_STATE) if (folder / STAGE_STATE).exists() else {}
        stage.begin({name: tensor.clone() for name, tensor in saved.items()})  # no longer mapped from the file
        self._parallel.assign(self._tuning.stored(folder))
        optimizer.restore(folder / OPTIMIZER)
        self._parallel.network.weights_changed()
        return State(**read_json(folder / STATE))


def _without_sharing(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses one under two names, as an 8-bit optimizer's tables are, and pieces of one."""
    users = Counter(each.untyped_storage().data_ptr() for each in tensors.values())
    return {
        name: each.clone() if users[each.untyped_storage().data_ptr()] > 1 else each for name, each in tensors.items()
    }
