"""Users' own functions: finding one by its file, and telling whether one is the same as in an earlier run."""

import copyreg
import importlib.util
import inspect
import secrets
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from tutelage.errors import InputError, did_you_mean

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_MOST_PARTS = 1_000_000


def load_function(file: str, name: str) -> Callable[..., Any]:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Give a function as FILE.py:NAME.")
    spec: Any = importlib.util.spec_from_file_location(f"_tutelage_{xxhash.xxh3_64_hexdigest(bytes(path))}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    except Exception as error:
        raise InputError(f"{file} cannot be run: {type(error).__name__}: {error}. Mend it.") from error
    finally:
        sys.path.remove(str(path.parent))
    if not callable(found := getattr(module, name, None)):
        raise InputError(f"{file} has no function {name!r}.{did_you_mean(name, vars(module))}")
    return found


def fingerprint(function: Callable[..., Any]) -> str:
    """Of its code and of what it captures. Where that cannot be read the result is random, so nothing is reused."""
    hasher = xxhash.xxh3_128()
    try:
        for count, part in enumerate(_parts(function, {})):
            if count > _MOST_PARTS:
                raise OverflowError
            hasher.update(part.encode(errors="replace") if isinstance(part, str) else part)
            hasher.update(b"\0")
    except Exception:  # a lock, a connection, or whatever else an object raises when asked for its state
        return f"unknown {secrets.token_hex(8)}"
    return hasher.hexdigest()


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    if value is None or value is Ellipsis or isinstance(value, bool | int | float | complex | str | bytes):
        yield value if isinstance(value, bytes) else repr(value)
    elif isinstance(value, set | frozenset):  # their order differs between processes
        yield from sorted(repr(list(_parts(member, dict(seen)))) for member in value)
    elif isinstance(value, ModuleType):
        yield value.__name__ if _is_installed(value) else inspect.getsource(value)
    elif isinstance(value, type | FunctionType) and _is_installed(inspect.getmodule(value)) and not _has_cells(value):
        yield f"{value.__module__}.{value.__qualname__}"
    elif id(value) not in seen:
        seen[id(value)] = value  # held, so that no other value gets its id
        yield type(value).__name__
        for member in _members(value):
            yield from _parts(member, seen)
        yield "end"


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        scope = {} if _is_installed(inspect.getmodule(value)) else value.__globals__
        used = {name: scope[name] for name in _names(value.__code__) if name in scope}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type):
        own = {name: member for name, member in vars(value).items() if callable(member) or not name.startswith("_")}
        return [value.__bases__, own]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    reduce = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))
    state: Any = reduce(value)
    if isinstance(state, str):
        return [state]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in state[1:])]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def _has_cells(value: Any) -> bool:
    return isinstance(value, FunctionType) and bool(value.__closure__)


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED) or module.__name__.startswith(
        "tutelage"
    )
