"""How much of the posterior predictor a GPU runs. Each part must save more stall than it costs in time and slots."""

from dataclasses import dataclass

import numpy as np

from moesim.policies.base import VECTOR, Usage
from moesim.policies.predictors.neighbours import MOST_TOKENS, NEIGHBOURS
from moesim.policies.view import World

_SEARCH_DEPTHS = (0, 0.3, 1)  # as shares of the layers
_MOST_FOLLOWED = 4  # requests of a larger batch
_MOST_BYTES = 2**25  # of remembered tokens
_GAIN = 0.05  # the share of the stall that neighbours, or forecasts, can be counted on to save
_SURE = 0.85  # if a step uses the last expert to fit this often, any choice of experts is as good


@dataclass(frozen=True)
class Effort:
    forecasts: list[str]  # the trace's signals to read
    followed: int  # requests whose tokens have their neighbours found
    remembered: int  # past tokens to find them among
    searches: list[int]  # the layers at which they are found
    usage: Usage  # what all this is charged

    @classmethod
    def on(cls, world: World, forecasts: tuple[str, ...]) -> "Effort":
        """The most that pays there, using only those of `forecasts` that the trace has."""
        gain = _GAIN * _avoidable_stall(world)  # seconds a layer
        forecasts_pay = gain > 0 and world.forecast_seconds <= gain and world.forecast_bytes <= world.room / 8
        read = [name for name in forecasts if forecasts_pay and name in world.signals]
        searches = sorted({int(depth * (world.layers - 1)) for depth in _SEARCH_DEPTHS})
        followed = min(world.batch, _MOST_FOLLOWED)

        # Operations in each layer.
        for_rates = 24 * world.experts + 400
        for_votes = followed * NEIGHBOURS * len(searches) * world.experts / VECTOR
        for_each_remembered = followed * (world.keys / 64 + 2 * len(searches) + 4) / world.layers

        affordable = gain / world.operation_seconds if world.operation_seconds else np.inf
        remembered = _tokens_to_remember(world, (affordable - for_votes) / for_each_remembered) if gain else 0
        for_neighbours = for_votes + for_each_remembered * remembered if remembered else 0
        usage = Usage(operations=for_rates + for_neighbours, operations_per_token=10 * world.top_k)
        return cls(read, followed if remembered else 0, remembered, searches, usage)


def _avoidable_stall(world: World) -> float:
    """The seconds of a layer's misses if the likeliest experts stay resident; zero if no choice could do better."""
    chances = np.sort((1 - (1 - world.profile.rates.ravel()) ** world.batch)[world.placed])
    if chances[-world.slots :].min(initial=1) >= _SURE:
        return 0.0
    return chances[: max(len(chances) - world.slots, 0)].sum() / world.layers * float(np.mean(world.copy_seconds))


def _tokens_to_remember(world: World, affordable: float) -> int:
    """A multiple of NEIGHBOURS, as the search needs."""
    in_the_run = world.step.trace.tokens + world.profile.tokens
    most = min(affordable, in_the_run + NEIGHBOURS, _MOST_BYTES / world.keys, MOST_TOKENS)
    return int(max(most, 0)) // NEIGHBOURS * NEIGHBOURS
