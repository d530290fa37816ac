"""Where runs are done: in this process, on this machine's cores, or on a Dask cluster. All three are Executors."""

import copy
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from moesim.errors import InputError
from moesim.scenario.inputs import Inputs

T = TypeVar("T")
_ATTEMPTS = 3
_Files = tuple[tuple[str, str, Path], ...]  # each one's path in the scenario, its digest and its place


@dataclass(frozen=True)
class Workers:
    jobs: int = 1
    scheduler: str | None = None  # a Dask scheduler's address

    def do(self, tasks: Mapping[str, Callable[[Inputs], T]], inputs: Inputs) -> Iterator[tuple[str, T]]:
        """Yield each task's name and result as it ends. `inputs` has read every file that the tasks need."""
        if not self.scheduler and min(self.jobs, len(tasks)) <= 1:
            yield from ((name, task(inputs)) for name, task in tasks.items())
            return
        left, files = dict(tasks), tuple((path, inputs.digests[path], at) for path, at in inputs.places.items())
        pickle.dumps(inputs.objects.policies)  # one that cannot be sent is refused before any worker starts
        for _ in range(_ATTEMPTS):
            with self._executor(len(left), inputs) as executor:
                futures = {executor.submit(_do, task, files, bool(self.scheduler)): name for name, task in left.items()}
                for future in as_completed(futures):
                    if not _lost(future.exception()):
                        yield futures[future], future.result()
                        del left[futures[future]]
            if not left:
                return
        raise InputError("Workers keep dying, perhaps for lack of memory. Run again with fewer --jobs to resume.")

    @contextmanager
    def _executor(self, tasks: int, inputs: Inputs) -> Iterator[Executor]:
        if self.scheduler:
            from moesim.study.dask_cluster import connect

            with connect(self.scheduler, inputs) as executor:
                yield executor
            return
        pool = ProcessPoolExecutor(min(self.jobs, tasks), initializer=end_with_parent)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def _do(task: Callable[[Inputs], T], files: _Files, remote: bool) -> T:
    try:
        return task(_inputs(files, remote))
    except Exception as error:
        try:
            copy.copy(error)  # as the pool will rebuild it. If that fails there, it looks like a worker's death
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise


@lru_cache(maxsize=1)
def _inputs(files: _Files, remote: bool) -> Inputs:
    """A worker reads each file once, however many runs it does."""
    digests, places = {path: digest for path, digest, _ in files}, {path: place for path, _, place in files}
    if not remote:
        return Inputs(digests, lambda path, _: places[path])
    from moesim.study.dask_cluster import local_copy

    return Inputs(digests, local_copy)


def _lost(error: BaseException | None) -> bool:
    return isinstance(error, BrokenProcessPool) or type(error).__name__ == "KilledWorker"


def end_with_parent() -> None:
    """A pool's workers would otherwise outlive a killed sweep."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
