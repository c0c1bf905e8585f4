"""A kill or a full disk at each change that a job makes under a folder, seen through Python's audit events."""

import errno
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import safetensors.torch

_TAKING_SPACE = {"open": 0, "os.mkdir": 0, "os.link": 1, "os.rename": 1}  # and which argument is the path
_FREEING = {"os.remove": 0, "os.rmdir": 0, "shutil.rmtree": 0}
_watchers = []


def _hook(event, arguments):
    if not _watchers or (place := (_TAKING_SPACE | _FREEING).get(event)) is None:
        return
    path, is_read = arguments[place], event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_read or isinstance(path, int) or (event == "os.mkdir" and os.path.isdir(path)):
        return
    watcher = _watchers.pop()  # which may change files itself
    try:
        watcher(event, Path(os.fsdecode(path)))
    finally:
        _watchers.append(watcher)


sys.addaudithook(_hook)


@contextmanager
def _watching(root, watcher):
    serialize = safetensors.torch.serialize_file

    def audited(tensors, filename, *rest, **named):
        sys.audit("open", str(filename), "w", os.O_WRONLY)  # Rust's writes raise no event
        return serialize(tensors, filename, *rest, **named)

    # rmtree names its files relative to their folder.
    _watchers.append(lambda event, path: (path.is_relative_to(root) or not path.is_absolute()) and watcher(event, path))
    try:
        with patch.object(safetensors.torch, "serialize_file", audited):
            yield
    finally:
        _watchers.clear()


def states_after_kills(root, job, store):
    """Copies of `root` as a kill would leave it before each change, and in the middle of each file that is written."""
    states, seen, writing = [], set(), []

    def keep(event, torn=None, size=0):
        files = {path: path.stat().st_size for path in root.rglob("*") if path.is_file()}
        listing = frozenset([*(files | ({torn: size} if torn else {})).items(), *root.rglob("*")])
        if listing not in seen:
            seen.add(listing)
            copy = shutil.copytree(root, store / str(len(states)))
            if torn:
                os.truncate(copy / torn.relative_to(root), size)
            states.append((event, copy))
        elif event == "os.rename":
            states[-1] = event, states[-1][1]

    def watcher(event, path):
        for file, before in writing:
            if file.is_file() and (after := file.stat().st_size) > before + 1:
                keep("torn", file, (before + after) // 2)
        writing[:] = [(path, path.stat().st_size if path.is_file() else 0)] * (event == "open")
        keep(event)

    with _watching(root, watcher):
        job()
    return states


def writes_of(root, job):
    """The kind of each change that takes space."""
    events = []
    with _watching(root, lambda event, _: event in _TAKING_SPACE and events.append(event)):
        job()
    return events


@contextmanager
def disk_full_from(root, number):
    """That write fails, and so does every later one but a rename, which needs no space."""
    count = -1

    def watcher(event, path):
        nonlocal count
        count += event in _TAKING_SPACE
        if event in _TAKING_SPACE and (count == number or (count > number and event != "os.rename")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    with _watching(root, watcher):
        yield


def restore(state, root):
    shutil.rmtree(root)
    shutil.copytree(state, root)
