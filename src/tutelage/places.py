"""Where models and data are kept and looked for, as `abstractions_config.json` in the working folder sets it."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tutelage.errors import InputError, did_you_mean
from tutelage.files import output_root

CONFIG = Path("abstractions_config.json")


@dataclass(frozen=True)
class Places:
    model_save_path: Path
    data_save_path: Path
    model_search_paths: tuple[Path, ...] = ()
    data_search_paths: tuple[Path, ...] = ()
    multinode_master_addr: str = ""


def places() -> Places:
    saved = output_root() / "saved"
    usual: dict[str, Any] = {"model_save_path": saved / "saved_model", "data_save_path": saved / "saved_data"}
    return Places(**usual | {name: _checked(name, value) for name, value in _settings().items() if value})


def _settings() -> dict[str, Any]:
    try:
        settings = json.loads(CONFIG.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{CONFIG} cannot be read ({error}). Repair or delete it.") from None
    if not isinstance(settings, dict):
        raise InputError(f'{CONFIG} must hold one object, such as {{"model_save_path": "models"}}.')
    return settings


def _checked(name: str, value: Any) -> Any:
    if name not in (known := [field.name for field in fields(Places)]):
        cure = did_you_mean(name, known) or f" It takes: {', '.join(known)}."
        raise InputError(f"{CONFIG} has no setting {name!r}.{cure}")
    is_list = name.endswith("paths")
    texts = value if is_list and isinstance(value, list) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError(
            f"In {CONFIG}, {name} must be {'a list of texts' if is_list else 'a text'}, not {value!r:.60}."
        )
    if name == "multinode_master_addr":
        return value
    paths = tuple(Path(text).expanduser().absolute() for text in texts)
    return paths if is_list else paths[0]
