"""Users' own policies, from files that they name on the command line or in the API. A scenario never loads one."""

import hashlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from moesim.errors import InputError

_loaded: list["Plugin"] = []  # the last to run here, since each may have taken a name from an earlier one


@dataclass(frozen=True)
class Plugin:
    """It carries its source, so that a worker needs no file."""

    path: str
    source: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def run(self) -> None:
        """This registers the policies that the file defines."""
        module = ModuleType(f"plugin_{self.digest[:12]}")
        sys.modules[module.__name__] = module
        module.__file__ = self.path
        with blamed_on([self]):
            exec(compile(self.source, self.path, "exec"), vars(module))


def load_plugins(paths: Sequence[Path | str]) -> list[Plugin]:
    plugins = [Plugin(str(path), Path(path).read_bytes()) for path in paths]
    _loaded.clear()  # so may a class that the caller defined
    ensure_loaded(plugins)
    return plugins


def ensure_loaded(plugins: Sequence[Plugin]) -> None:
    if list(plugins) != _loaded:
        _loaded.clear()
        for plugin in plugins:
            plugin.run()
        _loaded[:] = plugins


@contextmanager
def blamed_on(plugins: Sequence[Plugin]) -> Iterator[None]:
    """Turn an error inside a plugin into one message with its line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        places += [(str(error.filename), error.lineno)] if isinstance(error, SyntaxError) else []
        for path, line in reversed(places):
            if any(plugin.path == path for plugin in plugins):
                raise InputError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
        raise
