"""A training run's folder: claimed under a name, filled with checkpoints, and published by one rename."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tutelage.errors import InputError, RunError
from tutelage.files import atomic, output_root, writing
from tutelage.store.locate import ADAPTER_CONFIG, checkpoint_folder, checkpoint_steps, shelves, unfinished_folder
from tutelage.store.manifest import MANIFEST, METRICS, differences, read_json, read_manifest, write_manifest

OPTIMIZER = "optimizer.safetensors"
STATE = "training_state.json"
STAGE_STATE = "stage.safetensors"
SAMPLES = "samples.jsonl"
_SHELF_LIST = "adapter_folders.txt"


def read_metrics(folder: Path, log: str = METRICS) -> list[dict[str, Any]]:
    path = folder / log
    lines = path.read_text(encoding="utf-8").split("\n") if path.exists() else [""]
    return [json.loads(line) for line in lines[:-1]]  # a crash may leave the last line half written


def resumable_step(folder: Path) -> int | None:
    steps = [step for step in checkpoint_steps(folder) if (checkpoint_folder(folder, step) / OPTIMIZER).exists()]
    return max(steps, default=None)


class Run:
    def __init__(self, result: Path, identity: Mapping[str, Any], forced_rewrite: bool) -> None:
        self.result, self.folder = result, unfinished_folder(result)
        self._replaced = result.with_name(f"{result.name}~replaced")
        self._identity, self._forced = identity, forced_rewrite

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the name, refusing it if that would lose another run's work."""
        with writing(self.result):
            self.result.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.result.with_name(f".{self.result.name}.lock"), timeout=0)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(f"Another process is training {self.result}. Wait, or choose another name.") from None
        try:
            if self._replaced.exists() and not self.result.exists():  # a crash between the two renames of publish
                self._replaced.rename(self.result)
            if not self.finished():
                if self.result.exists():
                    self._check_replaceable(self.result, "a model")
                    self._check_no_dependents()
                if resumable_step(self.folder) is not None and not self._is_this_run(self.folder):
                    self._check_replaceable(self.folder, "an unfinished run")
            yield
        finally:
            lock.release()

    def note_shelf(self) -> None:
        """Record an adapter's `output_dir`, so that its base is known to be in use."""
        if self.result.parent not in {*(shelf.resolve() for shelf in shelves()), *_other_shelves()}:
            with writing(output_root()):
                output_root().mkdir(parents=True, exist_ok=True)
                with (output_root() / _SHELF_LIST).open("a", encoding="utf-8") as file:
                    file.write(f"{self.result.parent}\n")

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
                shutil.rmtree(self.folder, ignore_errors=True)
                with atomic(self.folder) as scratch:
                    write_manifest(scratch, {"identity": self._identity})
                    if extending is not None:
                        shutil.copytree(extending / "checkpoints", scratch / "checkpoints", copy_function=_share)
                        if not (kept := checkpoint_folder(scratch, read_manifest(extending)["step"])).exists():
                            kept.mkdir()  # it may stay the best
                            _copy_model(extending, kept)
                            shutil.copy(extending / MANIFEST, kept)
                        for log in _logs(extending):
                            shutil.copy(extending / log, scratch)
            for leftover in self.folder.glob("checkpoints/.*"):  # of a save that was killed
                shutil.rmtree(leftover)
            step = resumable_step(self.folder)
            for later in checkpoint_steps(self.folder):  # saved without an optimizer, so they will be trained again
                if later > (step or 0):
                    shutil.rmtree(checkpoint_folder(self.folder, later))
        for log in _logs(self.folder):
            rows = [row for row in read_metrics(self.folder, log) if row["step"] <= (step or 0)]
            with atomic(self.folder / log) as scratch:
                scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return step

    def log(self, row: Mapping[str, Any], log: str = METRICS) -> None:
        with writing(self.folder / log), (self.folder / log).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def prune(self, latest: int, best: int | None, keep_all: bool = False) -> None:
        for step in checkpoint_steps(self.folder):
            folder = checkpoint_folder(self.folder, step)
            if step != latest:
                (folder / OPTIMIZER).unlink(missing_ok=True)
                if step != best and not keep_all:
                    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))

    def publish(self, step: int, manifest: Mapping[str, Any], kept: str | None) -> None:
        """Make the checkpoint of `step` the result. `kept` is which checkpoints stay: last, best, all or none."""
        with writing(self.result):
            _copy_model(checkpoint_folder(self.folder, step), self.folder)
            write_manifest(self.folder, manifest)
            if self.result.exists():
                self._check_no_dependents()
                shutil.rmtree(self._replaced, ignore_errors=True)
                self.result.rename(self._replaced)
            self.folder.rename(self.result)
            shutil.rmtree(self._replaced, ignore_errors=True)
            if kept is None:
                shutil.rmtree(self.result / "checkpoints")
            for earlier in checkpoint_steps(self.result)[:-1] if kept == "last" else ():
                shutil.rmtree(checkpoint_folder(self.result, earlier))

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

    def _check_no_dependents(self) -> None:
        for shelf in {self.result.parent, *shelves(), *_other_shelves()}:
            for config in [*shelf.glob(f"*/{ADAPTER_CONFIG}"), *shelf.glob(f"*/checkpoints/step-*/{ADAPTER_CONFIG}")]:
                base = Path(read_json(config).get("base_model_name_or_path") or "")
                if base.is_relative_to(self.result):
                    raise InputError(
                        f"{self.result.name!r} cannot be replaced: the adapter {config.parent} is built on it. "
                        "Choose another name, or delete that adapter first."
                    )


def _copy_model(source: Path, target: Path) -> None:
    for file in source.iterdir():
        if file.is_file() and file.name not in (OPTIMIZER, STATE, STAGE_STATE, MANIFEST, METRICS, SAMPLES):
            (target / file.name).unlink(missing_ok=True)
            (_share if file.suffix == ".safetensors" else shutil.copy)(file, target / file.name)


def _logs(folder: Path) -> list[str]:
    return [METRICS, *[SAMPLES] * (folder / SAMPLES).exists()]


def _other_shelves() -> list[Path]:
    path = output_root() / _SHELF_LIST
    return list(map(Path, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def _share(source: str | Path, target: str | Path) -> None:
    """Saved weights never change, so a second name for them will do where the file system allows one."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
