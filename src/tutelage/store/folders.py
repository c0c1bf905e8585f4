"""The layout of models on disk."""

import os
from collections.abc import Iterator
from pathlib import Path

from tutelage.files import output_root
from tutelage.places import places

ADAPTER_CONFIG = "adapter_config.json"
MARKS = ("config.json", ADAPTER_CONFIG)


def is_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / mark) for mark in MARKS)


def shelves() -> list[Path]:
    """Where a name is looked for, in order."""
    root, configured = output_root(), places()
    own = [root, root / "training_results", root / "rlhf_results"]
    return list(dict.fromkeys([*own, configured.model_save_path, *configured.model_search_paths]))


def unfinished_folder(result: Path) -> Path:
    return result.parent / f"{result.name}~unfinished"


def is_in_unfinished_run(folder: Path) -> bool:
    return any(parent.name.endswith("~unfinished") for parent in folder.parents)


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def checkpoint_steps(run: Path) -> list[int]:
    return sorted(int(step) for path in run.glob("checkpoints/step-*") if (step := path.name[5:]).isdigit())


def whereabouts(base: Path, adapter: Path) -> Iterator[Path]:
    """Where an adapter's base may be: where it was, where it went if both were moved together, or on a shelf."""
    tails = [Path(*base.parts[start:]) for start in range(len(base.parts) - 1, 0, -1)]
    moved = (holder / tail for holder in (adapter, *adapter.parents) for tail in tails)
    found = [base, *moved, *(shelf / tail for shelf in shelves() for tail in tails[:3])]
    return (folder.resolve() for folder in dict.fromkeys(found) if is_model(folder) and folder != adapter)
