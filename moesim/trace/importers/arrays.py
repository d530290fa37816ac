"""An `.npy` or `.npz` that holds only ids, which is read without making lists of it."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from moesim.trace.arrays import PART_IDS, Part, array_headers, damage, read_parts
from moesim.trace.importers.dump import Dump, Options, Refusal
from moesim.trace.importers.evidence import DEEPEST, looks_transposed, neighbours
from moesim.trace.trace import MAX_LAYERS

_ORDERS = ("layer,token", "layer,request,token", "request,layer,token", "token,layer", "request,token,layer")


def read_arrays(path: Path, options: Options) -> Dump | None:
    """None if the file is more than an array of ids for each request."""
    headers = array_headers(path)
    if options.select or any(
        dtype.kind not in "iu" or len(shape) < 3 or re.match(r"(?i).*layers?[\W_]?\d", name)
        for name, (shape, dtype) in headers.items()
    ):
        return None
    if options.axes:
        axes = [axis for axis in options.axes if axis != "slot"]
        wanted = ["request", "token", "layer"][-len(axes) :]
        if "" not in headers or sorted(axes) != sorted(wanted) or len(headers[""][0]) != len(axes) + 1:
            return None
        return Dump("arrays", lambda: _transposed(path, [*map(axes.index, wanted), len(axes)]))
    if any(shape[-2] > MAX_LAYERS for shape, _ in headers.values()) or _has_layers_first(path):
        raise Refusal(
            "it should be [tokens, layers, k], or [requests, tokens, layers, k], but its layers seem to come before "
            "its tokens. Say which is which with --axes.",
            *({"axes": (*order.split(","), "slot")} for order in _ORDERS),
            ranked=True,
        )
    return Dump("arrays", lambda: read_parts(path))


def _transposed(path: Path, order: list[int]) -> Iterator[Part]:
    with damage():
        array = np.load(path, mmap_mode="r").transpose(order)
    step = max(1, PART_IDS // max(1, array.shape[-2] * array.shape[-1]))
    for ids in array if array.ndim == 4 else [array]:
        for first in range(0, len(ids), step):
            yield Part(np.array(ids[first : first + step]), opens=not first)


def _has_layers_first(path: Path) -> bool:
    """Judged by the first request, or by several if they have a token each."""
    parts = (part.ids for part in read_parts(path))
    first = next(parts, np.zeros((0, 0, 0), int))
    others = (ids for ids in islice(parts, 128 * (len(first) == 1)) if ids.shape == first.shape)
    ids = np.concatenate([first, *others])
    is_short = len(ids) <= DEEPEST and ids.size and np.unique(neighbours(ids)[1]).size > 2  # and not a typed pattern
    return bool(is_short or len(ids) < ids.shape[1]) and looks_transposed(ids)
