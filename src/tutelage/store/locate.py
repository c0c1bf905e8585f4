"""From a model's name to its files, on this machine or on the hub."""

import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tutelage.errors import InputError, did_you_mean
from tutelage.files import output_root
from tutelage.slots import replaced_folder
from tutelage.store.folders import (
    ADAPTER_CONFIG,
    MARKS,
    checkpoint_folder,
    checkpoint_steps,
    is_model,
    shelves,
    unfinished_folder,
    whereabouts,
)
from tutelage.store.manifest import MANIFEST, read_json, read_manifest

IN_MEMORY = Path(os.devnull)  # the folder of a model that has none: no file is ever found in it
_CONTENT = ("*model*.safetensors", "*model*.bin", *MARKS)
_BASE_SETTING = re.compile(rb'("base_model_name_or_path":\s*)"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class ModelFiles:
    """`location` and `revision` are what `from_pretrained` takes; `folder` holds at least the configuration."""

    location: str
    folder: Path
    revision: str | None = None  # a commit, for a hub model

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.folder) if self.has(MANIFEST) else {}

    def has(self, file: str) -> bool:
        if self.revision is None:
            return (self.folder / file).exists()
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return bool(hf_hub_download(self.location, file, revision=self.revision))
        except EntryNotFoundError:
            return False

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists()

    @property
    def has_safetensors(self) -> bool:
        stem = "adapter_model" if self.is_adapter else "model"
        return self.has(f"{stem}.safetensors") or self.has(f"{stem}.safetensors.index.json")

    @property
    def is_classifier(self) -> bool:
        if self.is_adapter:
            return read_json(self.folder / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS"
        classes = read_json(self.folder / "config.json").get("architectures") or ()
        return any(name.endswith("ForSequenceClassification") for name in classes)

    @cached_property
    def base(self) -> "ModelFiles":
        """The whole model under an adapter, checked to be the one it was trained on; else this model."""
        if not self.is_adapter:
            return self
        config = read_json(self.folder / ADAPTER_CONFIG)
        name = config.get("base_model_name_or_path") or ""
        if "base" in self.manifest and os.path.isabs(name):
            for folder in whereabouts(Path(name), self.folder):
                if (base := ModelFiles(str(folder), folder)).fingerprint == self.manifest["base"]:
                    return base
        try:
            base = _at(name, config.get("revision"))
        except InputError as error:
            raise InputError(
                f"The adapter {self.location} needs its base model. {error} If the base has moved, set "
                f"base_model_name_or_path in {self.folder / ADAPTER_CONFIG}."
            ) from None
        if base.is_adapter or ("base" in self.manifest and self.manifest["base"] != base.fingerprint):
            raise InputError(
                f"{name} is not the base model that the adapter {self.location} was trained on. Restore that model, "
                f"or set base_model_name_or_path in {self.folder / ADAPTER_CONFIG} to a copy of it."
            )
        return base

    @cached_property
    def fingerprint(self) -> str:
        """Stands for the weights: a hub model's commit, or a hash of a folder's."""
        return self.revision or hash_files(self.folder, _CONTENT)


def locate(name: str, model_path: str | Path | None = None, revision: str | None = None) -> ModelFiles:
    if model_path is not None:
        return _at(str(model_path), revision)
    stem, step = match.groups() if (match := re.fullmatch(r"(.+)@(\d+)", name)) else (name, None)
    places = [*(shelf / stem for shelf in shelves() if ".." not in Path(stem).parts), Path(stem).expanduser()]
    places = [_surviving(place) for place in places]
    if step is not None and not is_model(Path(name)):
        runs = [(place, unfinished_folder(place)) for place in places]  # the second may be about to replace the first
        steps = ((checkpoint_folder(run, int(step)) for run in pair) for pair in runs)
        if not (places := [own for pair in steps if (own := next(filter(is_model, pair), None))]):
            kept = sorted({kept for pair in runs for run in pair for kept in checkpoint_steps(run)})
            raise InputError(f"{stem!r} has no checkpoint of step {step}. Its kept steps are: {kept or 'none'}.")
    found = list(dict.fromkeys(place.resolve() for place in places if is_model(place)))
    if len(found) > 1 and len(set(map(likeness, found))) > 1:
        raise InputError(f"Different models are named {name!r}: {', '.join(map(str, found))}. Give one as model_path.")
    if not found and any(os.path.isdir(unfinished_folder(shelf / name)) for shelf in shelves()):
        raise InputError(f"The run {name!r} has not finished. Run the same finetune call again to resume it.")
    return _at(str(found[0]) if found else name, revision)


def likeness(folder: Path) -> str:
    """Equal for copies of one model."""
    return hash_files(folder, (*_CONTENT, "*token*", "*.jinja", "generation_config.json"))


def with_base(adapter_config: bytes, base: str) -> bytes:
    return _BASE_SETTING.sub(lambda setting: setting[1] + json.dumps(base).encode(), adapter_config)


def _surviving(place: Path) -> Path:
    """A process that was killed while it replaced a model leaves that one under another name."""
    is_aside = place.name and not os.path.exists(place) and is_model(replaced_folder(place))
    return replaced_folder(place) if is_aside else place


def _at(location: str, revision: str | None) -> ModelFiles:
    folder = Path(location).expanduser()
    if folder.is_absolute() and not os.path.exists(folder):
        raise InputError(f"There is no model {location!r}: that folder does not exist.")
    if not location or not os.path.exists(folder):
        return _on_hub(location, revision)
    if not is_model(folder):
        raise InputError(f"{location} is not a model. Give the folder that holds config.json or {ADAPTER_CONFIG}.")
    if revision is not None:
        raise InputError(f"{location} is a folder, so it has no revision {revision!r}. Leave revision out.")
    return ModelFiles(str(folder.resolve()), folder.resolve())


def _on_hub(name: str, revision: str | None) -> ModelFiles:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    reason = "it has no config.json"
    for mark in MARKS:
        try:
            folder = Path(hf_hub_download(name, mark, revision=revision)).parent
        except RemoteEntryNotFoundError:
            continue
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0].rstrip(".")
            continue
        return ModelFiles(name, folder, folder.name)  # the cache names a snapshot after its commit
    local = [folder.name for shelf in shelves() for folder in shelf.glob("*") if is_model(folder)]
    raise InputError(
        f"There is no model {name!r} under {output_root()}, as a folder or on the hub ({reason})."
        + (did_you_mean(name, local) or " Check the name; for a private or gated model, run `hf auth login`.")
    )


def hash_files(folder: Path, patterns: tuple[str, ...]) -> str:
    hasher = xxhash.xxh3_128()
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}):
        if path.name == ADAPTER_CONFIG and (origin := read_manifest(folder).get("base_was_at")):
            hasher.update(with_base(path.read_bytes(), origin))  # a copy that has its own base is the same model
            continue
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
    return hasher.hexdigest()
