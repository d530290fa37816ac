"""A thread that makes the copies which the engine's `CopyEngine` starts, and lands each when it really has."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from moesim.accuracy.execution.device import Device
from moesim.engine.gpu import Gpu
from moesim.engine.metrics.timeline import DEMAND

_NO_LENDER = -1


class CopyThread:
    """A thread holds `lock` to touch the engine. Only the budget's slots exist, so no copy can land outside them."""

    def __init__(self, gpu: Gpu, device: Device, lock: threading.Condition, clock: Callable[[], float]) -> None:
        self.gpu, self.device, self.lock, self.clock = gpu, device, lock, clock
        self._owners = np.full(gpu.world.slots, _NO_LENDER)  # [slots] keys
        self._slot_of: dict[int, int] = {}
        self._ready: deque[int] = deque()  # the slots of this layer's experts that have landed and have yet to run
        self._tokens: dict[int, int] = {}  # of each of those
        self._filling = _NO_LENDER  # the slot of the copy in flight
        self._stopped = False
        self._failure: BaseException | None = None
        for key in np.flatnonzero(gpu.cache.held).tolist():
            device.copy(key, self._give_slot(key))

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, name="copier", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self.lock:
                self._stopped = True
                self.lock.notify()
            thread.join()
        if self._failure:  # in a prefetch, which nothing waited for
            raise self._failure
        self._check_slots()

    def experts(self) -> Iterator[tuple[int, int, float]]:
        """Each fired expert as it lands: its slot, which is safe until the next is asked for, tokens and wait."""
        gpu, fired = self.gpu, self.gpu.fired
        awaited = {gpu.late, *fired.missing[: fired.choices].tolist()}
        for key in fired.keys:
            if key not in awaited:
                self._make_ready(key)
        if self._has_work():
            self.lock.notify()
        for _ in range(fired.count):
            since = None if self._ready else self.clock()
            self.lock.wait_for(lambda: self._ready or self._failure)
            if self._failure:
                raise self._failure
            yield self._ready[0], self._tokens[self._ready[0]], 0.0 if since is None else self.clock() - since
            if self._ready.popleft() == self._filling:
                self.lock.notify()

    def _make_ready(self, key: int) -> None:
        self._ready.append(slot := self._slot_of[key])
        self._tokens[slot] = self.gpu.fired.loads.item(key % self.gpu.cache.experts)

    def _give_slot(self, key: int) -> int:
        """To a key that the cache has just made room for."""
        owners = self._owners
        owners[owners == key] = _NO_LENDER
        slot = self._slot_of[key] = int(np.flatnonzero((owners == _NO_LENDER) | (self.gpu.cache.held[owners] == 0))[0])
        owners[slot] = key
        return slot

    def _has_work(self) -> bool:
        return self._stopped or self.gpu.copier.flow.under_way or self.gpu.copier.can_prefetch()

    def _work(self) -> None:
        engine = self.gpu.copier
        with self.lock:
            try:
                self.device.start_copying()
                while self.lock.wait_for(self._has_work) and not self._stopped:
                    if engine.flow.under_way:
                        self._copy()
                    else:
                        engine.free_at = self.clock()
                        engine.prefetch_next()
            except BaseException as error:
                self._failure = error
                self.lock.notify()

    def _copy(self) -> None:
        engine = self.gpu.copier
        key, demanded = engine.key, engine.why == DEMAND
        part, parts = (0, 1) if demanded else (engine.chunks - engine.chunks_left - 1, engine.chunks)
        slot = self._filling = self._slot_of[key] if part else self._give_slot(key)
        # The engine frees a slot when its expert should have run, and that may be before it has.
        self.lock.wait_for(lambda: self._stopped or slot not in self._ready)
        with released(self.lock):
            self.device.copy(key, slot, part, parts)
        self._filling = _NO_LENDER
        if self._stopped:
            return
        if demanded or (key == self.gpu.late and part == parts - 1):
            self._make_ready(key)
            self.lock.notify()
        engine.flow.ends = self.clock()
        engine.fabric.stop(engine.flow)

    def _check_slots(self) -> None:
        for key in np.flatnonzero(self.gpu.cache.held).tolist():
            if key != self.gpu.copier.prefetching and not self.device.holds(self._slot_of[key], key):
                raise RuntimeError(f"Slot {self._slot_of[key]} should hold expert {key}, and does not.")


@contextmanager
def released(lock: threading.Condition) -> Iterator[None]:
    lock.release()
    try:
        yield
    finally:
        lock.acquire()
