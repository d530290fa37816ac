"""Compiles functions, and keeps their code on disk for as long as all that went into it stays the same."""

import inspect
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np

from moesim.compiled.structs import Struct

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, fastmath: Any = False) -> Function:
    """Compile a function or a Struct's method at its first call, and keep the code on disk."""
    views = function.__annotations__.get("return") is np.ndarray  # numba returns no array without its allocator
    jit = numba.njit(cache=True, error_model="numpy", _nrt=views, no_cfunc_wrapper=True, fastmath=fastmath)
    dispatcher = jit(function)
    # numba would watch this function's own file alone, and so keep code that has a stale layout or callee in it.
    # It checks a version before it reads the rest of an index, which may name classes that have since moved.
    sources, files = sorted(_sources(function.__module__)), dispatcher._cache._cache_file
    files._source_stamp = files._version = [*map(_stamp, sources)], [*map(_constants, sources)], numba.__version__
    return dispatcher


def reordered(function: Function) -> Function:
    """As `compiled`, but sums may go in any order, so that they use the CPU's vectors. No value may be NaN."""
    return compiled(function, fastmath={"reassoc", "nsz", "nnan", "contract"})


@cache
def _sources(module: str) -> frozenset[str]:
    """A module, and all that it has taken a Struct or a compiled function from."""
    imported = {
        each.__module__
        for each in vars(sys.modules[module]).values()
        if numba.extending.is_jitted(each) or (isinstance(each, type) and issubclass(each, Struct))
    }
    return frozenset({module, __name__, Struct.__module__}.union(*map(_sources, imported - {module})))


@cache
def _stamp(module: str) -> int:
    return zlib.crc32(Path(inspect.getfile(sys.modules[module])).read_bytes())


@cache
def _constants(module: str) -> str:
    """Those that it has imported are not in its own text."""
    names = vars(sys.modules[module]).items()
    return repr([value for name, value in names if name.isupper() and name[0] != "_" and type(value) in (int, float)])
