import numpy as np

from moesim.compiled import allocating
from moesim.policies.base import Usage
from moesim.policies.cluster import Placement
from moesim.policies.replica.base import Replica
from moesim.system.spec import Time

_SWEEPS, _SETTLED = 200, 1e-3  # tokens


class Lplb(Replica):
    """Splits each expert's tokens over its copies in the shares that leave the busiest GPU the fewest.

    This is the linear program of DeepSeek's LPLB (github.com/deepseek-ai/LPLB), solved for each batch and layer. It
    counts tokens, not time. `solver` is the time that takes: about 100 µs inside a node, by its README.

    LPLB keeps two copies along the edges of a cube or torus, gives the experts of an edge one share, and stops after
    five interior-point steps. This takes any placement, gives each expert its own shares, and solves to the end. It
    rounds the whole batch's shares, where LPLB rounds each GPU's down.
    """

    name = "lplb"

    solver: Time = 100e-6

    def usage(self) -> Usage:
        return Usage(kernels=2, gpu_seconds=self.solver)  # one counts the ids, and one maps them

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        tables = (placement.replicas[layers], placement.copies[layers], placement.slots.shape[1], placement.places)
        return _choose(np.ascontiguousarray(ids, np.int16), *tables)


@allocating
def _choose(ids: np.ndarray, replicas: np.ndarray, copies: np.ndarray, units: int, places: int) -> np.ndarray:
    steps, tokens, layers, top_k = ids.shape
    slots, shares, loads = np.empty(ids.shape, np.int32), np.empty(replicas.shape[1:]), np.empty(units + 1)
    for step, layer in np.ndindex(steps, layers):
        shares[:], loads[:] = 0, 0
        for token, choice in np.ndindex(tokens, top_k):
            expert = ids[step, token, layer, choice]
            for copy in range(copies[layer, expert]):
                shares[expert, copy] += 1 / copies[layer, expert]
                loads[replicas[layer, expert, copy] // places] += 1 / copies[layer, expert]
        _level(shares, loads, replicas[layer], copies[layer], places)
        for token, choice in np.ndindex(tokens, top_k):
            expert, most = ids[step, token, layer, choice], 0
            for copy in range(1, copies[layer, expert]):
                most = copy if shares[expert, copy] > shares[expert, most] else most
            shares[expert, most] -= 1
            slots[step, token, layer, choice] = replicas[layer, expert, most]
    return slots


@allocating
def _level(shares: np.ndarray, loads: np.ndarray, replicas: np.ndarray, copies: np.ndarray, places: int) -> None:
    """Even out each pair of copies in turn. That minimises the squares of the loads, and so the greatest of them."""
    for _ in range(_SWEEPS):
        largest = 0.0
        for expert in range(len(copies)):
            for a in range(copies[expert]):
                for b in range(a):
                    here, there = replicas[expert, a] // places, replicas[expert, b] // places
                    moved = min(max((loads[here] - loads[there]) / 2, -shares[expert, b]), shares[expert, a])
                    shares[expert, a], shares[expert, b] = shares[expert, a] - moved, shares[expert, b] + moved
                    loads[here] -= moved
                    loads[there] += moved
                    largest = max(largest, abs(moved))
        if largest < _SETTLED:
            return
