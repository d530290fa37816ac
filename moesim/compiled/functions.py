"""Compiles functions, and keeps their code on disk for as long as all that went into it stays the same."""

import gc
import inspect
import sys
import zlib
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from filelock import FileLock
from numba.core.compiler_lock import global_compiler_lock

from moesim.compiled.compiler import Compiler
from moesim.compiled.structs import Struct

Function = TypeVar("Function", bound=Callable[..., Any])
_LONGEST_WAIT = 60  # seconds, for another process's compiler, which may have been suspended


def compiled(function: Function) -> Function:
    """Compile a function or a Struct's method at its first call, and keep the code on disk. It must not allocate."""
    return _without_allocator(function, pipeline_class=Compiler)


def reordered(function: Function) -> Function:
    """As `compiled`, but sums may go in any order, so that they use the CPU's vectors. No value may be NaN."""
    return _without_allocator(function, fastmath={"reassoc", "nsz", "nnan", "contract"})


def allocating(function: Callable[..., Any], **options: Any) -> Any:
    """As `compiled`, for a function that makes arrays of its own. `options` are those of `numba.njit`."""
    dispatcher = numba.njit(**options)(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # neither the package's folder nor the user's can be written, so each process compiles
        dispatcher.lock = None
        return dispatcher
    # numba would watch this function's own file alone, and so keep code that has a stale layout or callee in it.
    # It checks a version before it reads the rest of an index, which may name classes that have since moved.
    sources, files = sorted(_sources(function.__module__)), dispatcher._cache._cache_file
    files._source_stamp = files._version = [*map(_stamp, sources)], [*map(_constants, sources)], numba.__version__
    dispatcher.lock = partial(FileLock, f"{files._index_path}.lock")
    dispatcher.compile = partial(_compile_in_turn, dispatcher.compile, dispatcher.lock)
    return dispatcher


def is_busy(function: Any) -> bool:
    """Whether another process is compiling it."""
    try:
        with function.lock(timeout=0) if function.lock else nullcontext():
            return False
    except OSError:
        return True


def is_on_disk(function: Any) -> bool:
    """Whether its first call will find its code ready."""
    return bool(function.lock and function._cache._cache_file._load_index())


def _without_allocator(function: Function, **options: Any) -> Function:
    views = function.__annotations__.get("return") is np.ndarray  # numba returns no array without its allocator
    return allocating(function, error_model="numpy", _nrt=views, no_cfunc_wrapper=True, **options)


def _compile_in_turn(compile: Callable[[Any], Any], lock: Callable[..., FileLock], signature: Any) -> Any:
    """One process compiles a function while the others wait to load it. numba's cache has no lock of its own."""
    with global_compiler_lock, ExitStack() as held:  # in this order, or two threads could wait for each other
        with suppress(OSError):
            held.enter_context(lock(timeout=_LONGEST_WAIT))
        if gc.isenabled():  # collecting the compiler's many small objects takes a tenth of its time
            gc.disable()
            held.callback(gc.enable)
        return compile(signature)


@cache
def _sources(module: str) -> frozenset[str]:
    """A module, and all that it has taken a Struct or a compiled function from."""
    imported = {
        each.__module__
        for each in vars(sys.modules[module]).values()
        if numba.extending.is_jitted(each) or (isinstance(each, type) and issubclass(each, Struct))
    }
    return frozenset(
        {module, __name__, Compiler.__module__, Struct.__module__}.union(*map(_sources, imported - {module}))
    )


@cache
def _stamp(module: str) -> int:
    return zlib.crc32(Path(inspect.getfile(sys.modules[module])).read_bytes())


@cache
def _constants(module: str) -> str:
    """Those that it has imported are not in its own text."""
    names = vars(sys.modules[module]).items()
    return repr([value for name, value in names if name.isupper() and name[0] != "_" and type(value) in (int, float)])
