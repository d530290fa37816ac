"""Dividing a GPU's slots among its layers."""

import numpy as np

from moesim.errors import Infeasible
from moesim.policies.cache.base import RankedCache
from moesim.policies.view import World
from moesim.trace.trace import NO_EXPERT

PROFILE_TOKENS = 16_384  # bounds the time that learning takes


class PerLayerCache(RankedCache):
    """With `per_layer`, each layer has an equal share of the slots and evicts only its own experts.

    A miss then never evicts from the layer that is about to run, but no layer can borrow from another. By default it is
    on where that paid in tuning: at batch 1, with more than k slots for each layer. With fewer slots than layers, they
    always share one pool.
    """

    per_layer: bool | None = None

    def shares(self) -> list[int] | None:
        world = self.world
        pays = world.batch == 1 and world.slots >= world.layers * (world.top_k + 1)
        self._ties_by_age = (pays if self.per_layer is None else self.per_layer) and world.room >= sum(world.sizes)
        return by_weight(world, [1.0] * world.layers) if self._ties_by_age else None


def require_slots(world: World, policy: str) -> None:
    if world.room < sum(world.sizes):
        raise Infeasible(
            f"{policy} needs a slot for each of the {world.layers} layers, and has {world.slots}. "
            "Raise `budget.experts`."
        )


def by_weight(world: World, weights: list[float]) -> list[int]:
    """Each layer's slots, in proportion to its weight."""
    return _deal(world, np.array(weights)[:, None] / (np.arange(world.experts + 1) + 0.5))


def by_profile(world: World) -> list[int]:
    """Each layer's slots, when each goes where it would have given an LRU cache of the profile most hits.

    A hit saves as many bytes as its slot takes, so the sizes of experts drop out.
    """
    from scipy.optimize import isotonic_regression  # scipy and numba are slow to load

    from moesim.trace import curves

    if not world.profile.requests:
        raise Infeasible(
            "Layers' shares are learned from routing, which a load table lacks. Give a trace as `profile`."
        )
    ids = np.concatenate(world.profile.requests)[:PROFILE_TOKENS]
    placed = world.placed.reshape(world.layers, -1)
    ids = np.where(placed[np.arange(world.layers)[:, None], ids], ids, NO_EXPERT)
    claims = np.zeros((world.layers, world.experts + 1))
    for layer in range(world.layers):
        hits = curves.layer_lru(ids[:, [layer]], world.experts) * np.count_nonzero(ids[:, layer] != NO_EXPERT)
        # A slot that adds little is worth the mean gain up to a later one that adds much.
        claims[layer, 1:-1] = isotonic_regression(np.diff(hits), increasing=False).x[1:]
    return _deal(world, claims - 1e-6 * np.arange(world.experts + 1))  # ties go to the layer with fewest


def _deal(world: World, claims: np.ndarray) -> list[int]:
    """One slot for each layer, then one at a time by `claims[layer, slots that it has]`, highest first."""
    sizes, most = np.array(world.sizes), world.placed.reshape(world.layers, -1).sum(axis=1)
    slots, layers = np.ones(world.layers, int), np.arange(world.layers)
    left = world.room - sizes.sum()
    while (open_layers := (slots < most) & (sizes <= left)).any():
        layer = np.where(open_layers, claims[layers, slots], -np.inf).argmax()
        slots[layer] += 1
        left -= sizes[layer]
    return slots.tolist()
