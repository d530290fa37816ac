from typing import Annotated

import numpy as np
from pydantic import Field

from moesim.compiled import Singles, Singles2, Singles3, Struct, compiled, reordered
from moesim.errors import Infeasible
from moesim.policies.base import VECTOR, Usage
from moesim.policies.cache._mlp import train
from moesim.policies.cache._per_layer import PerLayerCache
from moesim.policies.cache._ranking import Ranking
from moesim.policies.view import Fired, World
from moesim.system.spec import Count
from moesim.trace.coverage import chosen

_MOST_EXAMPLES = 2**22  # of one expert at one token
_HIDDEN = 32
_FADE = 0.5 ** (1 / 64)


class FlashMoe(PerLayerCache):
    """Evicts the expert whose next use a small network, trained on the profile to imitate Belady, puts furthest off.

    After Kim et al., "FlashMoE" (2026). Only its abstract was at hand, so the details follow another group's version
    (malmong/CECAR, 8e46ad2). Each layer's network reads all its experts' recency and frequency, and gives the tokens
    until each one's next use, up to `horizon`. Here recency is 1 / age, frequency fades by half in 64 steps in place of
    starting again with each request, and the two hidden layers are 32 ReLUs, trained for `steps` batches.
    """

    name = "flashmoe"

    steps: Annotated[Count, Field(le=10_000)] = 100
    horizon: Count = 16

    def needs_profile(self) -> bool:
        return True

    def usage(self) -> Usage:
        return Usage(super().usage().operations + _HIDDEN * (3 * self.world.experts + _HIDDEN) / VECTOR)

    def start(self) -> None:
        world, wish = self.world, (FlashMoe, self.steps, self.horizon)
        if not world.profile.requests:
            raise Infeasible(
                f"cache `{self.name}` learns from routing, which a load table lacks. Give a trace as `profile`."
            )
        if wish not in world.profile.fitted:
            world.profile.fitted[wish] = train(*_examples(world, self.horizon), _HIDDEN, self.steps)
        first, second, third = world.profile.fitted[wish]
        self._kernel = Kernel(ranking=self._ranking, first=first, second=second, third=third)
        self._kernel.assign(inputs=np.zeros((world.layers, 2 * world.experts)), counts=world.profile.rates.copy())
        self._kernel.assign(hidden=np.zeros((2, _HIDDEN)), outputs=np.zeros(world.experts))


def _examples(world: World, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs `[layers, tokens, 2 × experts]` after each of the profile's tokens, and the waits that followed."""
    ids = np.concatenate(world.profile.requests)[-max(_MOST_EXAMPLES // world.keys, 256) :]
    used = chosen(ids, world.experts)
    inputs, waits = np.zeros((world.layers, len(ids), 2 * world.experts), np.float32), np.ones(used.shape, np.float32)
    _follow(used, world.profile.rates.astype(np.float32), inputs)
    for token in range(len(ids) - 2, -1, -1):
        waits[token] = np.minimum(waits[token + 1] + 1 / horizon, 1) * ~used[token + 1]
    return inputs, waits.swapaxes(0, 1)


@compiled
def _follow(used: np.ndarray, counts: np.ndarray, inputs: np.ndarray) -> None:
    for layer in range(len(inputs)):
        for token in range(len(used)):
            _advance(inputs[layer, max(token - 1, 0)], counts[layer], used[token, layer], inputs[layer, token])


@reordered
def _advance(before: np.ndarray, counts: np.ndarray, shares: np.ndarray, inputs: np.ndarray) -> None:
    """A layer has run, with these `shares` of its tokens."""
    experts, most, one = len(counts), np.float32(1e-9), np.float32(1)
    for e in range(experts):
        inputs[e] = one if shares[e] else before[e] / (one + before[e])
        counts[e] = np.float32(_FADE) * counts[e] + np.float32(1 - _FADE) * shares[e] + np.float32(1e-9)
        most = max(most, counts[e])
    for e in range(experts):
        inputs[experts + e] = counts[e] / most


class Kernel(Struct):
    ranking: Ranking
    first: Singles3  # [layers, inputs + 1, outputs], as are the next two
    second: Singles3
    third: Singles3
    inputs: Singles2  # [layers, 2 × experts]
    counts: Singles2  # [layers, experts]
    hidden: Singles2
    outputs: Singles  # [experts]

    @compiled
    def observe(self, fired: Fired) -> None:
        layer, outputs = fired.layer, self.outputs
        outputs[:] = 0
        for key in fired.needed[: fired.count]:
            outputs[key - layer * len(outputs)] = fired.loads[key - layer * len(outputs)] / fired.step.tokens
        _advance(self.inputs[layer], self.counts[layer], outputs, self.inputs[layer])
        _apply(self.first[layer], self.inputs[layer], self.hidden[0])
        _apply(self.second[layer], self.hidden[0], self.hidden[1])
        _apply(self.third[layer], self.hidden[1], outputs)
        self.ranking.changed(layer)
        for e, wait in enumerate(outputs):
            self.ranking.values[layer, e] = -wait


@reordered
def _apply(weights: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """To the inputs' positive parts, and to a one for the bias."""
    outputs[:] = 0
    for row in range(len(weights)):
        signal = inputs[row] if row < len(inputs) else np.float32(1)
        for column in range(len(outputs) if signal > 0 else 0):
            outputs[column] += signal * weights[row, column]
