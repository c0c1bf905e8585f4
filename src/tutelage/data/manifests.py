"""The file that keeps the mapping of saved rows."""

import json
from pathlib import Path
from typing import Any

from tutelage.errors import InputError

FORMAT_VERSION = 1
SUFFIX = ".manifest"
OF_FOLDER = f"tutelage{SUFFIX}"


def read(path: Path) -> dict[str, Any]:
    """Empty for rows that were put there by other means."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
        if not is_newer and not all(isinstance(source, str) for source in content.get("fields", {}).values()):
            raise TypeError
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged. Delete it to read the rows without their saved mapping.") from None
    if is_newer:
        raise InputError(f"{path} was saved by a newer Tutelage. Upgrade, or open the rows by their file's path.")
    return content


def write(path: Path, **content: Any) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n", encoding="utf-8")
