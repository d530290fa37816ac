"""A Dask cluster as an Executor. Each worker gets its own copy of the scenario's files, so none is shared."""

import uuid
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distributed import Client, WorkerPlugin, get_worker

from moesim.errors import InputError
from moesim.files import atomic
from moesim.scenario.inputs import Inputs


class _Files(WorkerPlugin):
    """The scheduler also hands this to workers that join later, such as the successor of a lost one."""

    def __init__(self, inputs: Inputs) -> None:
        self.contents = {(path, inputs.digests[path]): place.read_bytes() for path, place in inputs.places.items()}

    def setup(self, worker: Any) -> None:
        for (path, digest), content in self.contents.items():
            with atomic(local_copy(path, digest, worker)) as scratch:
                scratch.write_bytes(content)


def local_copy(path: str, digest: str, worker: Any = None) -> Path:
    return Path((worker or get_worker()).local_directory, "moesim", digest + Path(path).suffix)


@contextmanager
def connect(address: str, inputs: Inputs) -> Iterator[Executor]:
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError as error:
            raise InputError(f"The scheduler has no workers. Start some with `dask worker {address}`.") from error
        client.register_plugin(_Files(inputs), name := f"moesim-{uuid.uuid4().hex}")
        try:
            yield client.get_executor(pure=False)
        finally:
            client.unregister_worker_plugin(name)
