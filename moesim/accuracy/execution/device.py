"""Real slots, copies and products: pinned host memory feeding a GPU, or a file feeding the CPU's RAM.

Every call returns only when its work is done, so a slot is never written while a product still reads it. Copies
overlap products because another thread makes them.
"""

import errno
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from moesim.errors import InputError
from moesim.models.device import describe_device
from moesim.system.model import Model
from moesim.units import format_size

PAGE = 4096  # direct reads start and end on one, in the file and in memory
_DTYPES = {16.0: torch.bfloat16, 32.0: torch.float32}
_USUAL_HIDDEN = 1024  # for a model that gives only its experts' size
_SPARE = 2**29  # bytes left for activations, and for everything else on the machine


@dataclass(frozen=True)
class Shape:
    """A gated expert: three matrices of `hidden` × `inner`."""

    hidden: int
    inner: int
    bits: int

    @classmethod
    def of(cls, model: Model) -> "Shape":
        if model.bits not in _DTYPES or model.bits_of_experts != model.bits:
            raise InputError(
                f"Only weights of 16 or 32 bits can be executed, and the experts have {model.bits_of_experts:g}. "
                "Choose another model, or verify with `--set model.bits=16`."
            )
        if len(sizes := set(model.expert_bytes.tolist())) > 1:
            raise InputError("Only experts of one size can be executed. Give one `model.expert_size`.")
        hidden, bits = model.hidden or _USUAL_HIDDEN, int(model.bits)
        shape = cls(hidden, round((size := sizes.pop()) * 8 / bits / 3 / hidden), bits)
        if abs(shape.size - size) > size / 20:  # whole pages are copied
            raise InputError(f"An expert of {format_size(size)} is too small to execute. Raise `model.expert_size`.")
        return shape

    @property
    def params(self) -> int:
        return 3 * self.hidden * self.inner

    @property
    def size(self) -> int:
        """Bytes of a slot."""
        return -(-self.params * self.bits // 8 // PAGE) * PAGE

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.bits]

    def __str__(self) -> str:
        return f"{self.bits}-bit experts of {self.hidden} × {self.inner}"


Matrices = tuple[torch.Tensor, torch.Tensor]  # gate and up [2 * inner, hidden], and down [hidden, inner]


class Device:
    """Holds `keys` experts far away, and `slots` near. Their weights are random, and differ from key to key."""

    def __init__(self, where: torch.device, shape: Shape, keys: int, slots: int) -> None:
        self.where, self.shape, self.keys = where, shape, keys
        self._length = shape.size // shape.dtype.itemsize
        values = torch.randn(self._length + keys, generator=torch.Generator().manual_seed(0))
        self._weights = values.div_(shape.hidden**0.5).to(shape.dtype)
        self.slots = self._allocate(slots)  # [slots, length]
        self.experts = [self._matrices(slot, shape.inner) for slot in self.slots]
        self._inputs: dict[int, torch.Tensor] = {}

    def weights(self, key: int) -> torch.Tensor:
        """`[length]`, on the host."""
        return self._weights[key : key + self._length]

    def holds(self, slot: int, key: int) -> bool:
        """By a weight from each page."""
        every = PAGE // self.shape.dtype.itemsize
        return torch.equal(self.slots[slot, ::every].cpu(), self.weights(key)[::every])

    def dense(self, params: float) -> list[Matrices]:
        """That many resident weights, cut into experts so that one measured kernel serves for all work."""
        inner, hidden = self.shape.inner, self.shape.hidden
        whole, rest = divmod(round(params / 3 / hidden), inner)
        widths = [inner] * whole + [rest] * bool(rest)
        return [self._matrices(self.weights(0)[: 3 * hidden * each].to(self.where, copy=True), each) for each in widths]

    def run(self, matrices: Matrices, tokens: int) -> torch.Tensor:
        """`[tokens, hidden]`."""
        if tokens not in self._inputs:
            self._inputs[tokens] = torch.ones(tokens, self.shape.hidden, dtype=self.shape.dtype, device=self.where)
        gate, up = torch.nn.functional.linear(self._inputs[tokens], matrices[0]).chunk(2, dim=1)
        result = torch.nn.functional.linear(torch.nn.functional.silu(gate) * up, matrices[1])
        finish(self.where)
        return result

    def start_copying(self) -> None:
        """The thread that will copy calls this first."""

    def copy(self, key: int, slot: int, part: int = 0, parts: int = 1) -> None:
        """Bring in an expert, or one of its `parts`."""
        pages = self.shape.size // PAGE
        self._move(key, slot, pages * part // parts * PAGE, pages * (part + 1) // parts * PAGE)

    def _matrices(self, weights: torch.Tensor, inner: int) -> Matrices:
        hidden = self.shape.hidden
        cut = 2 * inner * hidden
        return weights[:cut].view(2 * inner, hidden), weights[cut : cut + inner * hidden].view(hidden, inner)

    def _allocate(self, slots: int) -> torch.Tensor:
        raise NotImplementedError

    def _move(self, key: int, slot: int, start: int, stop: int) -> None:
        raise NotImplementedError


class FileToRam(Device):
    def __init__(self, shape: Shape, keys: int, slots: int, file: int, copy_core: int) -> None:
        super().__init__(torch.device("cpu"), shape, keys, slots)
        self._file, self._copy_core = file, copy_core
        for key in range(keys):
            self.slots[0] = self.weights(key)
            if os.pwrite(file, self._bytes[: shape.size], key * shape.size) < shape.size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.fsync(file)

    def start_copying(self) -> None:
        os.sched_setaffinity(0, [self._copy_core])  # else the system wakes it on the core that is computing

    def _allocate(self, slots: int) -> torch.Tensor:
        memory = mmap.mmap(-1, slots * self.shape.size, mmap.MAP_PRIVATE)  # it starts on a page
        with suppress(OSError):  # a read pins each page that it fills, so large ones cost the CPU less
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = memoryview(memory)
        # Writing to each page now keeps page faults out of the timings.
        return torch.frombuffer(self._bytes, dtype=self.shape.dtype).view(slots, -1).zero_()

    def _move(self, key: int, slot: int, start: int, stop: int) -> None:
        near, far = slot * self.shape.size, key * self.shape.size
        if os.preadv(self._file, [self._bytes[near + start : near + stop]], far + start) < stop - start:
            raise OSError(errno.EIO, os.strerror(errno.EIO))


class HostToGpu(Device):
    def __init__(self, where: torch.device, shape: Shape, keys: int, slots: int) -> None:
        super().__init__(where, shape, keys, slots)
        host = torch.empty(keys, self._length, dtype=shape.dtype, pin_memory=True)
        for key in range(keys):
            host[key] = self.weights(key)
        self._far, self._near = host.view(torch.uint8).unbind(), self.slots.view(torch.uint8).unbind()
        self._stream = torch.cuda.Stream(where)
        finish(where)  # the copy stream does not wait for the one that is zeroing the slots

    def start_copying(self) -> None:
        torch.cuda.set_device(self._stream.device)  # a new thread starts on GPU 0

    def _allocate(self, slots: int) -> torch.Tensor:
        return torch.zeros(slots, self._length, dtype=self.shape.dtype, device=self.where)

    def _move(self, key: int, slot: int, start: int, stop: int) -> None:
        with torch.cuda.stream(self._stream):
            self._near[slot][start:stop].copy_(self._far[key][start:stop], non_blocking=True)
        self._stream.synchronize()


def finish(where: torch.device) -> None:
    """Wait for this thread's products, and not for the copy stream."""
    if where.type == "cuda":
        torch.cuda.current_stream(where).synchronize()


def compute_threads() -> int:
    """One core is left to the copies."""
    return max(min(torch.get_num_threads(), len(os.sched_getaffinity(0)) - 1), 1)


def device_name(where: torch.device) -> str:
    if not sys.platform.startswith("linux"):
        raise InputError("Measuring a machine needs Linux, for its direct reads and its choice of cores.")
    return describe_device(where) + (f", threads: {compute_threads()}" if where.type == "cpu" else "")


def core_wait() -> float:
    """Seconds that this thread has so far been ready to run while other programs had its core."""
    account = Path("/proc/thread-self/schedstat")
    return int(account.read_text().split()[1]) / 1e9 if account.exists() else 0.0


def check_room(where: torch.device, shape: Shape, keys: int, resident: int, folder: Path) -> None:
    """Refuse, before anything is allocated, unless `keys` experts fit far away and `resident` bytes near."""
    far, making, ram = keys * shape.size, 5 * shape.size, psutil.virtual_memory().available
    if where.type == "cuda":
        pinned = 1 << (far - 1).bit_length()  # torch rounds it up
        needs = [("the GPU", resident, torch.cuda.mem_get_info(where)[0]), ("RAM", pinned + making, ram)]
    elif folder.is_dir():
        needs = [(f"the disk of {folder}", far, shutil.disk_usage(folder).free), ("RAM", resident + making, ram)]
    else:
        raise InputError(f"--scratch {folder} is not a folder. Name one on the disk to measure.")
    for place, size, free in needs:
        if size + _SPARE > free:
            raise InputError(
                f"This needs {format_size(size + _SPARE)} in {place}, which has {format_size(free)} free. "
                "Make room, or choose a smaller model or budget."
            )


@contextmanager
def opened(where: torch.device, shape: Shape, keys: int, slots: int, folder: Path) -> Iterator[Device]:
    """The file never has a name, so the system frees it however the process ends."""
    if where.type == "cuda":
        with torch.cuda.device(where):
            yield HostToGpu(where, shape, keys, slots)
        return
    import fcntl  # not on every system

    threads, cores = torch.get_num_threads(), sorted(os.sched_getaffinity(0))
    torch.set_num_threads(compute_threads())
    os.sched_setaffinity(0, cores[:-1] or cores)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                device = FileToRam(shape, keys, slots, file.fileno(), cores[-1])
            except OSError as error:
                raise InputError(
                    f"Cannot keep experts in {folder}, past the page cache: {error.strerror}. "
                    "Name a folder on a local disk with --scratch."
                ) from error
            yield device
    finally:
        torch.set_num_threads(threads)
        os.sched_setaffinity(0, cores)
