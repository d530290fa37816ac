"""What each GPU, copy engine and link was doing, for the start of a run."""

from typing import NamedTuple

import numpy as np

from moesim.compiled import Floats2, Ints2, Struct, compiled

MAX_SPANS = 200_000
# Each kind of span has a lane and a name, which is made from its number: a layer, a count or an expert's key.
_KINDS = (
    ("compute", "layer {number} shared"),
    ("compute", "router"),
    ("compute", "offload"),
    ("compute", "experts"),
    ("compute", "{number} resident"),
    ("compute", "expert {expert}"),
    ("links", "dispatch"),
    ("links", "combine"),
    ("cpu", "{number} experts"),
    ("copies", "demand: layer {layer} expert {expert}"),
    ("copies", "prefetch: layer {layer} expert {expert}"),
    ("copies", "late prefetch: layer {layer} expert {expert}"),
)
SHARED, ROUTER, OFFLOAD, EXPERTS, RESIDENT, EXPERT, DISPATCH, COMBINE, CPU, DEMAND, PREFETCH, LATE = range(len(_KINDS))


class Span(NamedTuple):
    gpu: int
    lane: str  # compute, copies, cpu or links
    name: str
    start: float
    end: float


class Timeline(Struct):
    room: int  # for more spans
    _labels: Ints2  # [spans, 3] GPU, kind and number, from the last to the first
    _times: Floats2  # [spans, 2]

    def __init__(self, share: float) -> None:
        """It keeps that share of the most spans that a run may have."""
        self.room = int(MAX_SPANS * share)
        self._labels, self._times = np.empty((self.room, 3), np.int64), np.empty((self.room, 2))

    @compiled
    def add(self, gpu: int, kind: int, number: int, start: float, end: float) -> None:
        if self.room and end > start:
            self.room -= 1
            labels, times = self._labels[self.room], self._times[self.room]
            labels[0], labels[1], labels[2], times[0], times[1] = gpu, kind, number, start, end

    def spans(self, experts: int, first_gpu: int, first_layer: int) -> list[Span]:
        spans, labels, times = [], self._labels[self.room :].tolist(), self._times[self.room :].tolist()
        for (gpu, kind, number), (start, end) in zip(labels, times, strict=True):
            lane, name = _KINDS[kind]
            layer, expert = first_layer + number // experts, number % experts
            name = name.format(number=number + first_layer * (kind == SHARED), layer=layer, expert=expert)
            spans.append(Span(first_gpu + gpu, lane, name, start, end))
        return spans[::-1]
