"""A training run's folder: claimed under a name, filled with checkpoints, and published by one rename."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tutelage.errors import InputError, RunError
from tutelage.files import atomic, remove_scratch, scratch_path, share, writing
from tutelage.slots import holding, put
from tutelage.store.dependents import check_no_dependents
from tutelage.store.folders import checkpoint_folder, checkpoint_steps, unfinished_folder
from tutelage.store.locate import ModelFiles
from tutelage.store.manifest import MANIFEST, METRICS, differences, read_manifest, write_manifest

OPTIMIZER = "optimizer.safetensors"
STATE = "training_state.json"
STAGE_STATE = "stage.safetensors"
SAMPLES = "samples.jsonl"


def read_metrics(folder: Path, log: str = METRICS) -> list[dict[str, Any]]:
    if folder.parent.name == "checkpoints" and (step := read_manifest(folder).get("step")):
        return [row for row in read_metrics(folder.parent.parent, log) if row["step"] <= step]
    path = folder / log
    lines = path.read_text(encoding="utf-8").split("\n") if path.exists() else [""]
    return [json.loads(line) for line in lines[:-1]]  # a crash may leave the last line half written


def resumable_step(folder: Path) -> int | None:
    steps = [step for step in checkpoint_steps(folder) if (checkpoint_folder(folder, step) / OPTIMIZER).exists()]
    return max(steps, default=None)


class Run:
    def __init__(self, result: Path, identity: Mapping[str, Any], forced_rewrite: bool) -> None:
        self.result, self.folder = result, unfinished_folder(result)
        self._identity, self._forced = identity, forced_rewrite

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the name, refusing it if that would lose another run's work."""
        with holding(self.result):
            if not self.finished():
                if self.result.exists():
                    self._check_replaceable(self.result, "a model")
                    check_no_dependents(self.result)
                if resumable_step(self.folder) is not None and not self._is_this_run(self.folder):
                    self._check_replaceable(self.folder, "an unfinished run")
            yield

    def finished(self) -> bool:
        return self._is_this_run(self.result)

    def is_begun(self) -> bool:
        return self._is_this_run(self.folder)

    def check_space(self, needed: int) -> None:
        if (free := shutil.disk_usage(self.result.parent).free) < needed:
            raise RunError(
                f"This run needs about {needed / 1e9:.2f} GB in {self.result.parent}, which has {free / 1e9:.2f} GB. "
                "Free some space, set output_dir, or save less with save_checkpoints=False."
            )

    def begin(self, extending: Path | None) -> int | None:
        """Get the folder ready, and return the step to resume from."""
        with writing(self.folder):
            if not self._is_this_run(self.folder) or resumable_step(self.folder) is None:
                if self.folder.exists():
                    _discard(self.folder)
                with atomic(self.folder) as scratch:
                    write_manifest(scratch, {"identity": self._identity})
                    if extending is not None:
                        shutil.copytree(extending / "checkpoints", scratch / "checkpoints", copy_function=share)
                        if not (kept := checkpoint_folder(scratch, read_manifest(extending)["step"])).exists():
                            kept.mkdir()  # it may stay the best
                            _copy_model(extending, kept)
                            shutil.copy(extending / MANIFEST, kept)
                        for log in _logs(extending):
                            shutil.copy(extending / log, scratch)
            remove_scratch(self.folder)
            _remove_leftovers(self.folder)
            step = resumable_step(self.folder)
            for later in checkpoint_steps(self.folder):  # saved without an optimizer, so they will be trained again
                if later > (step or 0):
                    _discard(checkpoint_folder(self.folder, later))
        for log in _logs(self.folder):
            rows = [row for row in read_metrics(self.folder, log) if row["step"] <= (step or 0)]
            with atomic(self.folder / log) as scratch:
                scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return step

    def log(self, row: Mapping[str, Any], log: str = METRICS) -> None:
        with writing(self.folder / log), (self.folder / log).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def prune(self, latest: int, best: int | None, keep_all: bool = False) -> None:
        with writing(self.folder):
            for step in set(checkpoint_steps(self.folder)) - {latest}:
                if step == best or keep_all:
                    (checkpoint_folder(self.folder, step) / OPTIMIZER).unlink(missing_ok=True)
                else:
                    _discard(checkpoint_folder(self.folder, step))

    def publish(self, step: int, manifest: Mapping[str, Any], kept: str | None) -> None:
        """Make the checkpoint of `step` the result. `kept` is which checkpoints stay: last, best, all or none."""
        with writing(self.result):
            _copy_model(checkpoint_folder(self.folder, step), self.folder)
            fingerprint = ModelFiles(str(self.folder), self.folder).fingerprint
            write_manifest(self.folder, {**manifest, "fingerprint": fingerprint, "keeps_checkpoints": kept})
            if self.result.exists():
                check_no_dependents(self.result)
            put(self.folder, self.result)
        self.tidy()

    def tidy(self) -> None:
        """Remove the checkpoints that the result was not to keep, which a kill may have left."""
        kept, steps = read_manifest(self.result).get("keeps_checkpoints", "all"), checkpoint_steps(self.result)
        with writing(self.result):
            for step in steps if kept is None else steps[:-1] if kept == "last" else ():
                _discard(checkpoint_folder(self.result, step))
            _remove_leftovers(self.result)
            if kept is None:
                shutil.rmtree(self.result / "checkpoints", ignore_errors=True)

    def _is_this_run(self, folder: Path) -> bool:
        return read_manifest(folder).get("identity") == self._identity

    def _check_replaceable(self, folder: Path, what: str) -> None:
        other = read_manifest(folder).get("identity")
        if other is None:
            raise InputError(f"{folder} exists and was not trained by Tutelage. Choose another name, or move it.")
        if not self._forced:
            raise InputError(
                f"The name {self.result.name!r} is used by {what} that differs in: "
                f"{differences(other, self._identity)}. Choose another name, or replace it with forced_rewrite."
            )


def _discard(folder: Path) -> None:
    """Out of sight first, so that a kill leaves no half of a model under its name."""
    shutil.rmtree(folder.rename(scratch_path(folder)))


def _remove_leftovers(run: Path) -> None:
    """Of writes that were killed."""
    for name in (MANIFEST, METRICS, SAMPLES):
        remove_scratch(run / name)
    for leftover in run.glob("checkpoints/.*"):
        shutil.rmtree(leftover)


def _copy_model(source: Path, target: Path) -> None:
    for file in source.iterdir():
        if file.is_file() and file.name not in (OPTIMIZER, STATE, STAGE_STATE, MANIFEST, METRICS, SAMPLES):
            (target / file.name).unlink(missing_ok=True)
            (share if file.suffix == ".safetensors" else shutil.copy)(file, target / file.name)


def _logs(folder: Path) -> list[str]:
    return [METRICS, *[SAMPLES] * (folder / SAMPLES).exists()]
