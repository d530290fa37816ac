"""What every layout is read into, and what the user said about the dump."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from moesim.errors import InputError
from moesim.trace.arrays import Part
from moesim.trace.trace import NO_EXPERT


class Shape(Protocol):
    """What an import needs to know of the model. `moesim.system.model.Model` is one."""

    @property
    def name(self) -> str: ...
    @property
    def layers(self) -> int: ...
    @property
    def experts(self) -> int: ...
    @property
    def top_k(self) -> int: ...
    @property
    def all_layers(self) -> int: ...
    @property
    def moe_layer_ids(self) -> list[int]: ...
    @property
    def config(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Options:
    model: Shape | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # a role, and the file's name for its column
    expert_map: np.ndarray | None = None  # [all layers, slots] the expert in each physical slot
    partial_prompts: bool = False
    drop_unfilled: bool = False
    keep_repeats: bool = False  # which keeps loops too
    keep_loops: bool = False
    select: str | None = None  # JMESPath
    axes: tuple[str, ...] = ()  # request, token or layer for each level, from the outermost
    experts: int | None = None  # in a layer


Mend = dict[str, Any]  # changes to the options
START_AGAIN: Mend = {"select": None, "axes": ()}


class Refusal(InputError):
    """A refusal that other options may mend. If they are `ranked`, the routing that each gives says which is best."""

    def __init__(self, message: str, *mends: Mend, ranked: bool = False) -> None:
        super().__init__(message)
        self.mends, self.ranked = list(mends), ranked


def mends_of(error: BaseException) -> list[Mend]:
    return error.mends if isinstance(error, Refusal) else []


@dataclass
class Dump:
    """Ids as the tool wrote them, with any dense layers and padding."""

    layout: str
    parts: Callable[[], Iterator[Part]]  # it is read twice: to look for faults, and to write
    layer_numbers: Sequence[int] | None = None  # if the dump numbers its layers
    model: str = ""
    experts: int | None = None
    expert_bytes: Mapping[int, int] = field(default_factory=dict)  # by layer number
    notes: list[str] = field(default_factory=list)


@dataclass
class Loads:
    """A dump that counts each expert's tokens, and has no tokens of its own."""

    counts: np.ndarray  # [all layers, experts]
    layer_numbers: Sequence[int] | None = None


def logical(ids: np.ndarray, expert_map: np.ndarray) -> np.ndarray:
    """Turn physical slots `[tokens, all layers, k]` into experts. Zeros in a dense layer stay zeros."""
    layers, slots = expert_map.shape
    if ids.shape[1] != layers or ids.max() >= slots or ids.min() < NO_EXPERT or expert_map.min() < 0:
        raise InputError(
            f"its {ids.shape[1]} layers with ids from {ids.min()} to {ids.max()} do not fit a map of {layers} layers "
            f"and {slots} slots. Use the map that the server had while it recorded."
        )
    ids = ids.astype(np.int32)
    unfilled = ~ids.any(axis=2, keepdims=True) & (ids.shape[2] > 1)
    return np.where((ids == NO_EXPERT) | unfilled, ids, expert_map[np.arange(layers)[:, None], ids])
