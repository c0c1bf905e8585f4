"""Users' own functions: finding one by its file, and telling whether one is the same as in an earlier run."""

import copyreg
import dis
import importlib.util
import inspect
import secrets
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash
from safetensors.torch import save
from torch import Tensor

from tutelage.data import Data
from tutelage.errors import InputError, did_you_mean
from tutelage.progress import say

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_MOST_PARTS = 1_000_000


def load_function(file: str, name: str) -> Callable[..., Any]:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Give a function as FILE.py:NAME.")
    spec: Any = importlib.util.spec_from_file_location(f"_tutelage_{xxhash.xxh3_64_hexdigest(bytes(path))}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can, also when called
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    except Exception as error:
        raise InputError(f"{file} cannot be run: {type(error).__name__}: {error}. Mend it.") from error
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
        say("A reward function captures a value that cannot be read, so this run will not be resumed or reused.")
        return f"unknown {secrets.token_hex(8)}"
    return hasher.hexdigest()


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    if value is None or value is Ellipsis or isinstance(value, bool | int | float | complex | str | bytes):
        yield value if isinstance(value, bytes) else repr(value)
    elif isinstance(value, set | frozenset):  # their order differs between processes
        yield from sorted(repr(list(_parts(member, dict(seen)))) for member in value)
    elif type(value) is tuple:  # whether equal ones are one object is the compiler's choice
        yield f"tuple of {len(value)}"
        yield from (part for member in value for part in _parts(member, seen))
    elif isinstance(value, ModuleType):
        file = None if _is_installed(value) else getattr(value, "__file__", None)
        yield Path(file).read_bytes() if file else value.__name__
    elif isinstance(value, type | FunctionType) and _is_installed(inspect.getmodule(value)) and not _has_cells(value):
        yield f"{value.__module__}.{value.__qualname__}"
    elif id(value) in seen:
        yield f"again {seen[id(value)][0]}"
    else:
        seen[id(value)] = len(seen), value  # held, so that no other value gets its id
        yield type(value).__name__
        for member in _members(value):
            yield from _parts(member, seen)
        yield "end"


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    # What these three would pickle has addresses and caches in it, and of a model only the place.
    if isinstance(value, Tensor):
        return [save({"content": value.detach().contiguous()})]
    if isinstance(value, Data):
        return [value.fingerprint()]
    if not isinstance(value, type) and hasattr(type(value), "_content_identity"):
        return [value._content_identity()]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), _captured(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type):
        own = {
            name: member
            for name, member in vars(value).items()
            if callable(member) or not name.startswith(("__", "_abc_"))
        }
        return [value.__bases__, own]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    reduce = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))
    state: Any = reduce(value)
    if isinstance(state, str):
        return [state]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in state[1:])]


def _captured(function: FunctionType) -> list[Any]:
    """Its cells, and what it names in its own module and in the user's others."""
    found = [cell.cell_contents for cell in function.__closure__ or ()]
    if _is_installed(inspect.getmodule(function)):
        return found
    codes, scope = list(_with_nested(function.__code__)), function.__globals__
    names = [name for code in codes for name in code.co_names if not name.startswith("__")]
    found += [scope[name] for name in names if name in scope]
    found += [module for code in codes for module in _imported(code, scope.get("__package__"))]
    opened = set()
    for value in found:  # which grows meanwhile
        if isinstance(value, ModuleType) and not _is_installed(value) and value not in opened:
            opened.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]
    return found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in _with_nested(each))


def _imported(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """The modules that it imports when it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # it may do without
                yield __import__(step.argval, {"__package__": package}, None, members.argval, level.argval)


def _has_cells(value: Any) -> bool:
    return isinstance(value, FunctionType) and bool(value.__closure__)


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    # A package without an __init__.py has only folders, and a built-in module has neither.
    place = getattr(module, "__file__", None) or next(iter(vars(module).get("__path__", ())), _INSTALLED[0])
    return place.startswith(_INSTALLED) or module.__name__.partition(".")[0] == "tutelage"
