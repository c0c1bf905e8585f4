"""A copy of a model that needs no other folder."""

import shutil
from pathlib import Path

from tutelage.errors import InputError
from tutelage.files import atomic, share
from tutelage.store import scores
from tutelage.store.dependents import check_no_dependents
from tutelage.store.folders import ADAPTER_CONFIG, checkpoint_folder, checkpoint_steps, is_model
from tutelage.store.locate import ModelFiles, likeness, with_base
from tutelage.store.manifest import FORMAT_VERSION, MANIFEST, read_json, read_manifest, write_json
from tutelage.store.slots import holding, put

_BASE = "base"
_FROM_THE_HUB = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*"]


def copy_model(files: ModelFiles, target: Path, forced_rewrite: bool, cure: str) -> None:
    """An adapter takes along a base that is a folder. `cure` is for a name that another model has."""
    source, base = _whole_folder(files), files.base
    takes_base = files.is_adapter and base.revision is None
    with holding(target):
        if target.exists():
            if not is_model(target):
                raise InputError(f"{target} exists and is not a model. Choose another name, or move it.")
            is_whole = not takes_base or is_model(target / _BASE)
            if is_whole and likeness(target) == likeness(source):
                return
            if not forced_rewrite:
                raise InputError(f"Another model is saved as {target}. {cure}")
            check_no_dependents(target)
        with atomic(target, put) as scratch:
            copied: dict[tuple[int, int], Path] = {}
            runs = [Path(), *(checkpoint_folder(Path(), step) for step in checkpoint_steps(source))]
            for run in runs:
                _copy_files(source / run, scratch / run, copied)
                if takes_base and (scratch / run / ADAPTER_CONFIG).exists():
                    _rest_on(scratch / run, target / _BASE, base.fingerprint)
            if takes_base:
                _copy_files(base.folder, scratch / _BASE, copied)
            scores.take_along(files, scratch)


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
