"""The adapters that would be lost with a model."""

from contextlib import suppress
from pathlib import Path

from tutelage.errors import InputError
from tutelage.files import output_root, writing
from tutelage.store.folders import ADAPTER_CONFIG, shelves, whereabouts
from tutelage.store.locate import ModelFiles
from tutelage.store.manifest import read_json

_SHELF_LIST = "adapter_folders.txt"


def note_shelf(folder: Path) -> None:
    """Record an adapter's `output_dir`, so that its base is known to be in use."""
    if folder not in {*(shelf.resolve() for shelf in shelves()), *other_shelves()}:
        with writing(output_root()):
            output_root().mkdir(parents=True, exist_ok=True)
            with (output_root() / _SHELF_LIST).open("a", encoding="utf-8") as file:
                file.write(f"{folder}\n")


def other_shelves() -> list[Path]:
    path = output_root() / _SHELF_LIST
    return list(map(Path, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def check_no_dependents(model: Path) -> None:
    model = model.resolve()
    for shelf in {model.parent, *shelves(), *other_shelves()}:
        for config in [*shelf.glob(f"[!.]*/{ADAPTER_CONFIG}"), *shelf.glob(f"[!.]*/checkpoints/*/{ADAPTER_CONFIG}")]:
            if _rests_on(config.parent.resolve(), model):
                raise InputError(
                    f"{model.name!r} cannot be replaced: the adapter {config.parent} is built on it. "
                    "Choose another name, or save that adapter with save_permanent and delete it."
                )


def _rests_on(adapter: Path, model: Path) -> bool:
    with suppress(InputError):  # one that does not load now has nothing to lose
        named = Path(read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or "")
        may = any(folder.is_relative_to(model) for folder in whereabouts(named, adapter))
        if may and not adapter.is_relative_to(model):
            return ModelFiles(str(adapter), adapter).base.folder.is_relative_to(model)
    return False
