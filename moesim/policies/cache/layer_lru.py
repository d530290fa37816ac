from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import PositiveFloat, ValidationError, WrapValidator

from moesim.errors import InputError
from moesim.policies.cache._per_layer import by_profile, by_weight, require_slots
from moesim.policies.cache.base import Cache


def _explained(value: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(value)
    except ValidationError as error:  # pydantic would name only the first form
        raise InputError("Give a list with a positive number for each layer, or `profile`.") from error


class LayerLru(Cache):
    """Gives each layer its own slots, and evicts that layer's least recently used expert.

    From Eliseev and Mazur, "Fast Inference of Mixture-of-Experts Language Models with Offloading" (2023). Their
    code also keeps staging buffers outside the cache, and copies each evicted expert back to the host; here every slot
    counts, and eviction is free. Their layers have equal shares of the slots, which is the default. `weights` lists
    other shares, or is `profile`, to give each slot to the layer where it would have added most hits in the profile.
    """

    name = "layer-lru"

    weights: Annotated[list[PositiveFloat] | Literal["profile"] | None, WrapValidator(_explained)] = None

    def needs_profile(self) -> bool:
        return self.weights == "profile"

    def shares(self) -> list[int]:
        world = self.world
        require_slots(world, "layer-lru")
        if self.weights == "profile":
            return by_profile(world)
        weights = self.weights or [1.0] * world.layers
        if len(weights) != world.layers:
            raise InputError(f"layer-lru has {len(weights)} weights. Give one for each of the {world.layers} layers.")
        return by_weight(world, weights)
