"""A folder of outputs. It is locked while it is open, and only what its manifest lists is replaced or removed."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from moesim.errors import Taken
from moesim.files import locked, naming, write_text

PRIVATE = ".moesim"


class Folder:
    """Names are relative to `path`, with forward slashes.

    The manifest has a JSON line for each file: its name, its hash, and the `work` that wrote it if that has not
    finished. A line is added before its file takes its name, so a kill leaves no file of ours unlisted.
    """

    def __init__(self, path: Path, kind: str, work: str | None, recognise: Callable[[Path], Iterable[Path]]) -> None:
        self.path, self.work, self._manifest = path, work, path / PRIVATE / f"{kind}.jsonl"
        self._listed: dict[str, dict[str, str | None]] = {}  # the work, by name and then by hash
        self._has_manifest = self._manifest.exists()
        if self._has_manifest:
            for line in self._manifest.read_bytes().splitlines():
                with suppress(ValueError, TypeError, KeyError):  # a kill may have cut it short
                    self._list(**json.loads(line))
        else:
            for file in filter(Path.is_file, recognise(path)):
                self._list(file.relative_to(path).as_posix(), _hash(file), None)

    @classmethod
    @contextmanager
    def open(
        cls, path: Path, kind: str, recognise: Callable[[Path], Iterable[Path]], work: object = None
    ) -> Iterator["Folder"]:
        """Each `kind` of output has its own manifest. Where there is none, `recognise` tells our files by content.

        `work` says what is to be done, so that the same command can know what it left unfinished.
        """
        if path.exists() and not path.is_dir():
            raise Taken(f"{path} is a file. Name a folder to write.")
        digest = None if work is None else hashlib.sha256(repr(work).encode()).hexdigest()[:16]
        with locked(path, path / PRIVATE / "lock"):
            yield cls(path, kind, digest, recognise)

    @property
    def names(self) -> list[str]:
        return list(self._listed)

    def holds(self, name: str) -> bool:
        """Whether a file that we wrote is there, changed since or not."""
        return name in self._listed and (self.path / name).is_file()

    def unchanged(self, name: str) -> bool:
        return self.holds(name) and _hash(self.path / name) in self._listed[name]

    def unfinished(self, name: str) -> str | None:
        """The work that wrote this file, if that has not finished and the file is as it was written."""
        return self._listed[name].get(_hash(self.path / name)) if self.holds(name) else None

    def require(self, names: Iterable[str]) -> None:
        """Refuse if any of these names, or a folder on the way to it, is taken by something of the user's."""
        for name in names:
            path = self.path / name
            for parent in path.parents[: name.count("/")]:
                _refuse_unless(parent.is_dir(), parent)
            _refuse_unless(self.holds(name), path)

    def require_like(self, part: str, pattern: str) -> None:
        """As `require`, for every name in the subfolder `part` that matches a regular expression."""
        _refuse_unless((self.path / part).is_dir(), self.path / part)
        found = sorted(path.name for path in (self.path / part).glob("*"))
        self.require(f"{part}/{name}" for name in found if re.fullmatch(pattern, name))

    @contextmanager
    def staging(self, last: str = "") -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, what it wrote there moves into this one, `last` last."""
        stage = self.path / PRIVATE / "staging"
        shutil.rmtree(stage, ignore_errors=True)  # a kill may have left one
        try:
            with naming(self.path, stage):
                stage.mkdir()
                yield stage
                names = sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())
                self.require(names)
                for name in sorted(names, key=lambda name: name == last):
                    self._put(stage / name, name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def remove(self, names: Iterable[str]) -> None:
        """Those that are ours. One that was changed since we wrote it stays, and is the user's from now on."""
        for name in [name for name in names if name in self._listed]:
            if self.unchanged(name):
                (self.path / name).unlink()
                for parent in (self.path / name).parents[: name.count("/")]:
                    with suppress(OSError):
                        parent.rmdir()
            del self._listed[name]
        self._save()

    def finish(self) -> None:
        """From now on, what is here is no longer work to resume."""
        self._listed = {name: dict.fromkeys(hashes) for name, hashes in self._listed.items()}
        self._save()

    def _list(self, file: str, sha256: str, work: str | None) -> None:
        if not Path(file).is_absolute() and ".." not in Path(file).parts:
            self._listed.setdefault(file, {})[sha256] = work

    def _put(self, staged: Path, name: str) -> None:
        path, digest = self.path / name, _hash(staged)
        if self.holds(name) and not self.unchanged(name):
            copies = (path.with_stem(f"{path.stem}.edited{f'-{n}' if n > 1 else ''}") for n in count(1))
            copy = path.rename(next(each for each in copies if not os.path.lexists(each)))
            logging.getLogger("moesim").warning("note: %s had been changed, and is kept as %s.", path, copy.name)
        if not self._has_manifest:
            self._save()
        with naming(self._manifest), self._manifest.open("a", encoding="utf-8") as manifest:
            manifest.write(_line(name, digest, self.work))
        self._has_manifest = True
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged, path)
        self._listed[name] = {digest: self.work}

    def _save(self) -> None:
        lines = [_line(name, *entry) for name, hashes in self._listed.items() for entry in hashes.items()]
        if lines or self._has_manifest:
            write_text(self._manifest, "".join(lines))
            self._has_manifest = True


def _refuse_unless(usable: bool, path: Path) -> None:
    if not usable and os.path.lexists(path):
        raise Taken(f"{path} was not written by moesim, which needs that name. Move it, or choose another folder.")


def _line(name: str, digest: str, work: str | None) -> str:
    return "\n" + json.dumps({"file": name, "sha256": digest, "work": work})


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
