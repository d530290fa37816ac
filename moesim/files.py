"""Writing a file so that neither a kill, a full disk nor a second command damages it, and telling ours by content."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from moesim.errors import Taken

_found_free: set[Path] = set()  # reserved without `force`: a file that appears there during the work is not ours


@contextmanager
def naming(path: Path, stand_in: Path | None = None) -> Iterator[None]:
    """Make an OSError name `path`, if it names no file or names `stand_in`, a scratch file or folder for `path`."""
    try:
        yield
    except OSError as error:
        named = stand_in if error.filename is None else Path(error.filename)
        if stand_in and named and named.is_relative_to(stand_in):
            path /= named.relative_to(stand_in)
        elif named:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with naming(path, scratch):
            yield scratch
            if path in _found_free:
                _refuse_to_replace(path)
                _found_free.remove(path)
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def locked(output: Path, lock: Path) -> Iterator[None]:
    """Keep other commands from `output`. The system drops the lock when its process ends, however that happens.

    The lock's file is removed afterwards, and so are the folders that were made for it, if they stayed empty.
    """
    from filelock import FileLock, Timeout

    made = list(takewhile(lambda folder: not folder.exists(), lock.parents))
    with naming(output, lock):
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout as error:
            raise Taken(f"Another moesim is writing {output}. Wait until it ends, or write somewhere else.") from error
    try:
        with held:
            try:
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextmanager
def reserved(path: Path, force: bool, inputs: Iterable[Path | None] = ()) -> Iterator[None]:
    """Hold a file that the user named, for the block. A name that a result cannot take is refused before any work."""
    if path.is_dir():
        raise Taken(f"{path} is a folder. Name a file to write.")
    if path.exists() and any(each and each.exists() and each.samefile(path) for each in inputs):
        raise Taken(f"{path} is this command's input. Choose another name.")
    with locked(path, path.with_name(f".{path.name}.lock")):
        for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.partial"):
            left_by_a_kill.unlink()
        if not force:
            _refuse_to_replace(path)
            _found_free.add(path)
        try:
            yield
        finally:
            _found_free.discard(path)


def _refuse_to_replace(path: Path) -> None:
    if os.path.lexists(path):
        raise Taken(f"{path} exists. Choose another name, or add --force to replace it.")


def file_contains(path: Path, *marks: bytes) -> bool:
    """Whether a file has each of these in its first or last megabyte: for telling our files by their content."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        ends = file.read(2**20)
        file.seek(max(file.tell(), path.stat().st_size - 2**20))
        ends += file.read()
    return all(mark in ends for mark in marks)
