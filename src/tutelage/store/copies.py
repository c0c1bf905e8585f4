"""A copy of a model that needs no other folder: an adapter takes along a base that is not on the hub."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tutelage.errors import InputError
from tutelage.files import atomic, share
from tutelage.slots import holding, put
from tutelage.store import scores
from tutelage.store.dependents import check_no_dependents
from tutelage.store.folders import ADAPTER_CONFIG, checkpoint_folder, checkpoint_steps, is_model
from tutelage.store.locate import ModelFiles, likeness, with_base
from tutelage.store.manifest import FORMAT_VERSION, MANIFEST, METRICS, read_json, read_manifest, write_json
from tutelage.store.runs import read_metrics

_BASE = "base"
_FROM_THE_HUB = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*"]


def copy_model(
    files: ModelFiles, target: Path, forced_rewrite: bool, cure: str, amend: Callable[[Path], None] | None = None
) -> None:
    """`cure` is for a name that another model has. `amend` changes the copy before it takes its name."""
    source = _whole_folder(files)

    def is_done(wanted: Path) -> bool:
        if not os.path.lexists(target):
            return False
        if not is_model(target):
            raise InputError(f"{target} exists and is not a model. Choose another name, or move it.")
        if (not _takes_base(files) or is_model(target / _BASE)) and likeness(target) == likeness(wanted):
            scores.take_along(files, target)
            return True
        if target.is_symlink():
            raise InputError(f"{target} is a link to another model, which is never replaced. Remove the link first.")
        if not forced_rewrite:
            raise InputError(f"Another model is saved as {target}. {cure}")
        check_no_dependents(target)
        return False

    def put_unless_done(copy: Path, _: Path) -> None:
        if not is_done(copy):
            put(copy, target)

    with holding(target):
        if amend or not is_done(source):
            with atomic(target, put_unless_done) as scratch:
                _fill(scratch, files, source, target)
                if amend:
                    amend(scratch)


def _takes_base(files: ModelFiles) -> bool:
    return files.is_adapter and files.base.revision is None


def _fill(copy: Path, files: ModelFiles, source: Path, target: Path) -> None:
    copied: dict[tuple[int, int], Path] = {}
    for run in [Path(), *(checkpoint_folder(Path(), step) for step in checkpoint_steps(source))]:
        _copy_files(source / run, copy / run, copied)
        if _takes_base(files) and (copy / run / ADAPTER_CONFIG).exists():
            _rest_on(copy / run, target / _BASE, files.base.fingerprint)
    if _takes_base(files):
        _copy_files(files.base.folder, copy / _BASE, copied)
    if not (copy / METRICS).exists() and (rows := read_metrics(source)):  # a checkpoint's are its run's
        (copy / METRICS).write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    scores.take_along(files, copy)


def _whole_folder(files: ModelFiles) -> Path:
    """Of a hub model, only the files that were needed so far are here."""
    if files.revision is None:
        return files.folder
    from huggingface_hub import snapshot_download

    wanted = [*_FROM_THE_HUB, "*model*.safetensors" if files.has_safetensors else "*model*.bin"]
    try:
        return Path(
            snapshot_download(files.location, revision=files.revision, allow_patterns=wanted, ignore_patterns="*/*")
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{files.location} could not be downloaded: {error}") from error


def _copy_files(source: Path, target: Path, copied: dict[tuple[int, int], Path]) -> None:
    """Nothing is shared with the source, which may be written over. Weights that it holds twice are copied once."""
    target.mkdir(parents=True)
    for file in [*source.glob("[!.]*"), *source.glob("additional_chat_templates/*")]:
        if file.is_file():
            status, copy = file.stat(), target / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            is_shared = file.suffix == ".safetensors" and status.st_nlink > 1
            first = copied.setdefault((status.st_dev, status.st_ino), copy) if is_shared else copy
            if first == copy:
                shutil.copyfile(file, copy)
            else:
                share(first, copy)


def _rest_on(adapter: Path, base: Path, fingerprint: str) -> None:
    config = adapter / ADAPTER_CONFIG
    origin = {"format_version": FORMAT_VERSION, "base_was_at": read_json(config)["base_model_name_or_path"]}
    write_json(adapter / MANIFEST, origin | read_manifest(adapter) | {"base": fingerprint})
    config.write_bytes(with_base(config.read_bytes(), str(base)))
