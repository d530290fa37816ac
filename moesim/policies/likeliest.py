"""The likeliest experts: of one vector, and of a step's tokens by a signal."""

from typing import Any

import numpy as np

from moesim.compiled import Ints, Singles, Struct, compiled
from moesim.policies.step import SignalReader, Step


@compiled
def top_indices(values: np.ndarray, floor: float, most: int, order: np.ndarray) -> int:
    """Put in `order` the indices of at most `most` values above `floor`, largest first. Return how many."""
    count = 0
    for index in range(len(values) if most else 0):
        value = values[index]
        if value > floor:
            place = count = min(count, most - 1)
            while place and values[order[place - 1]] < value:
                order[place], place = order[place - 1], place - 1
            order[place], count = index, count + 1
            floor = values[order[count - 1]] if count == most else floor
    return count


class Likeliest(Struct):
    """Each token's smallest set that leaves out only `tail` of a signal's sum, cut to its `most` likeliest experts."""

    signal: SignalReader
    tail: float
    most: int
    _order: Ints
    _wanted: Singles

    def __init__(self, step: Step, name: str, tail: float, most: int) -> None:
        self.signal, self.tail, self.most = step.reader(name, "chances" if tail else "ranks"), tail, most
        self._order, self._wanted = np.zeros((2, step.trace.experts))

    @compiled
    def guess(self, fired: Any) -> int:
        """Put their union in a Fired's `answer`, the likeliest to be needed first. Return its size."""
        signal, wanted, layer, experts = self.signal, self._wanted, fired.layer, fired.answer
        if signal.step.tokens == 1:
            return self._of_token(signal.row(0, layer), experts)
        chance, wanted[:] = signal.chance(layer), 0
        for token in range(signal.step.tokens):
            for expert in self._order[: self._of_token(signal.row(token, layer), self._order)]:
                wanted[expert] = chance[expert] + np.float32(1)
        return top_indices(wanted, 0.0, len(wanted), experts)

    @compiled
    def _of_token(self, values: np.ndarray, order: np.ndarray) -> int:
        size, left_out = top_indices(values, 0.0, len(values) if self.tail else self.most, order), 0.0
        while size and left_out + values[order[size - 1]] <= self.tail:
            size, left_out = size - 1, left_out + values[order[size - 1]]
        return min(size, self.most)
