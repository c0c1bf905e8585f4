"""What a step's fields stand for: options, files, and the results of earlier steps."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tutelage.data import Data
from tutelage.errors import InputError, did_you_mean
from tutelage.files import output_root
from tutelage.model import Model
from tutelage.options import ModelOptions, Options
from tutelage.recipes.reading import Step
from tutelage.store.locate import hash_files
from tutelage.store.manifest import read_json, write_json

Kind = Literal["data", "a language model", "a reward model", "scores", "a file"]
ROLES = ("train", "valid", "test")
OPENING = {"split", "data_type", "encoding"}  # the options of data that are no mapping
_BEING_WRITTEN = "being written"  # which a kill leaves
_SPLIT_OFF = ("train", "test")


@dataclass(frozen=True)
class ToCome:
    """While a recipe is checked, what a step will give."""

    kind: Kind
    config: Any = None  # of a model


class Context:
    """A recipe is gone through twice: to check each step as far as that takes no work, and then to do them."""

    step: Step

    def __init__(self, name: str, steps: Sequence[Step]) -> None:
        self.name, self.steps, self.is_checking = name, [step.name for step in steps], True
        self.results: dict[str, Any] = {}
        self.kinds: dict[str, Kind] = {}
        self._reserved: dict[Path, str] = {}
        self._written = output_root() / "recipes" / f"{name}.json"

    def fields(self, required: Sequence[str], own: Sequence[str], *groups: type[Options]) -> list[dict[str, Any]]:
        """The step's own values, and then each group's. A name that two have belongs to the first."""
        step, takers = self.step, [[*required, *own], *(list(group.model_fields) for group in groups)]
        found: list[dict[str, Any]] = [{} for _ in takers]
        for field in [*step.values, *step.unset]:
            owner = next((own for own, names in zip(found, takers, strict=True) if field in names), None)
            if owner is None and field != "do":
                near = did_you_mean(field, (name for names in takers for name in names))
                raise InputError(f"{step.values['do']} has no option {field!r}.{near}")
            if owner is not None and field in step.values:
                owner[field] = step.values[field]
        for field in required:
            if step.values.get(field) in (None, [], ""):
                cure = f"Give it, as in --set {step.unset[field]}=VALUE" if field in step.unset else "Add that field"
                raise InputError(f"{field} is missing. {cure}.")
        return found

    def earlier(self, given: Any, *kinds: Kind) -> Any:
        """The result of the step of that name, or None if it names no step."""
        if not isinstance(given, str):
            return None
        name, _, role = given.rpartition(".")
        name, role = (name, role) if role in ROLES and name in self.steps else (given, "")
        if name not in self.steps or name == self.step.name:
            return None
        if name not in self.kinds:
            raise InputError(f"{name!r} is a later step. A step can only use those above it.")
        if self.kinds[name] not in kinds:
            raise InputError(f"{name!r} gives {self.kinds[name]}, and {' or '.join(kinds)} is needed here.")
        result = self.results[name]
        if isinstance(result, tuple):
            if role not in _SPLIT_OFF:
                raise InputError(f"{name!r} holds rows out. Use {name}.train or {name}.test.")
            return result[_SPLIT_OFF.index(role)]
        if role and not (isinstance(result, Data) and result.has_split(role)):
            raise InputError(f"{name!r} has no {role} split. Give that step hold_out, such as 0.1, or use all of it.")
        return result.part(role) if role else result

    def model(self, given: Any, setup: dict[str, Any], *kinds: Kind) -> Any:
        if (template := str(ModelOptions.checked(setup).template_type)) not in ("auto", "own"):
            from tutelage.render.kinds import template_source

            template_source(None, template)
        if isinstance(found := self.earlier(given, *kinds), ToCome):
            return found
        if found is not None:
            return Model(found.model_name, **{"model_path": found.model_path} | setup)
        if isinstance(given, dict):
            return Model.from_config(given, self.step.name, **setup)
        with self.suggesting(given):
            return Model._typed(given, **setup) if isinstance(given, str) else Model(given)

    def data(self, given: Any, mapping: dict[str, Any]) -> Any:
        if (found := self.earlier(given, "data")) is None:
            with self.suggesting(given):
                return Data(given, **mapping)
        if fixed := mapping.keys() & OPENING:
            raise InputError(f"{min(fixed)} is for a file or a folder. Give it in the step that opens that.")
        return found.with_fields(**mapping) if mapping and isinstance(found, Data) else found

    @contextmanager
    def suggesting(self, given: Any) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            names = [*self.kinds, *(f"{name}.{role}" for name in self.kinds for role in ROLES)]
            if isinstance(given, str) and str(error).startswith("There is no") and (near := did_you_mean(given, names)):
                raise InputError(f"There is no step, file or model {given!r}.{near}") from None
            raise

    def result_name(self, given: Any) -> Any:
        """Named from its identity, a result stays beside those of other settings, and is found again."""
        return f"{self.name}-{self.step.name}-{{id}}" if given is None else given

    def config_of(self, model: Model | ToCome) -> Any:
        if isinstance(model, ToCome):
            return model.config
        return model._config or model._open_as_it_is().loader.config

    def reserve(self, path: Path) -> None:
        """While checking: no two steps have one result, and each has a folder to go in."""
        if (other := self._reserved.setdefault(path.absolute(), self.step.name)) != self.step.name:
            raise InputError(f"the step {other!r} writes {path} too. Choose another name.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{path} cannot be written, as {folder} is no folder that takes files. Choose another.")

    @contextmanager
    def replacing(self, path: Path, is_forced: bool = False) -> Iterator[None]:
        """The block may replace `path`, which must be as this recipe left it."""
        self.reserve(path)
        place, written = os.path.relpath(path), read_json(self._written) if self._written.exists() else {}
        found = _content(path)
        if found and not is_forced and written.get(place) not in (found, _BEING_WRITTEN):
            how = (
                "has changed since this recipe wrote it"
                if place in written
                else "exists, and this recipe did not write it"
            )
            raise InputError(f"{path} {how}. Move it, or choose another name.")
        if self.is_checking:
            yield
            return
        write_json(self._written, written | {place: _BEING_WRITTEN})
        try:
            yield
        finally:
            write_json(self._written, written | {place: _content(path)})


def _content(path: Path) -> str | None:
    """None where there is nothing to lose."""
    if path.is_dir():
        return hash_files(path, ("*.safetensors", "*.gguf", "*config.json")) if any(path.iterdir()) else None
    return hash_files(path.parent, (glob.escape(path.name),)) if path.exists() else None
