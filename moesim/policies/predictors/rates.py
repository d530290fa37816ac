"""How often each expert has been used lately, over three spans of time. It is the posterior predictor's prior."""

import numpy as np

from moesim.compiled import Floats, Singles, Singles2, Struct, compiled, reordered
from moesim.policies.step import Step
from moesim.policies.view import World

SHORT, MIDDLE, LONG = range(3)
HALF_LIVES = (2.0, 12.0, 1000.0)  # in tokens


class Rates(Struct):
    """Running means that start from the profile's."""

    per_token: Singles2  # [HALF_LIVES, keys] the share of tokens that used each expert
    features: Singles2  # [HALF_LIVES, keys] the same for a whole step; MIDDLE and LONG as square roots
    seen: Floats  # [HALF_LIVES] the tokens that each mean stands for
    _step_weight: Singles  # [HALF_LIVES] of the present step in each mean
    _shares: Singles  # [experts] of the present layer's tokens

    def __init__(self, world: World) -> None:
        self.per_token = np.tile(world.profile.rates.ravel(), (len(HALF_LIVES), 1))
        self.features = np.zeros_like(self.per_token)
        self.seen = np.minimum(world.profile.loads[0].sum() / world.top_k + 1, np.array(HALF_LIVES) / np.log(2))
        self._step_weight, self._shares = np.zeros(len(HALF_LIVES)), np.zeros(world.experts)

    @compiled
    def begin_step(self, step: Step) -> None:
        tokens = step.tokens / step.members
        for span, half_life in enumerate(HALF_LIVES):
            weight = min(tokens, 1 + half_life / np.log(2))  # a long prompt counts as far as a rate looks back
            self.seen[span] = self.seen[span] * 0.5 ** (tokens / half_life) + weight
            self._step_weight[span] = weight / self.seen[span]

    @reordered
    def count(self, step: Step, layer: int) -> None:
        """Add the experts that a layer has just chosen."""
        shares, each, requests = self._shares, np.float32(1 / step.tokens), np.float32(step.members)
        shares[:] = 0
        for token in range(step.tokens):
            for expert in step.ids[token, layer]:
                shares[max(expert, 0)] += each * (expert >= 0)
        first = layer * len(shares)
        for span, weight in enumerate(self._step_weight):
            rates, features = self.per_token[span, first:], self.features[span, first:]
            for e in range(len(shares)):
                rates[e] = max(rates[e] + weight * (shares[e] - rates[e]), np.float32(1e-9))  # subnormals are slow
                per_step = chance_of_any(rates[e], requests) if requests > 1 else rates[e]
                features[e] = per_step if span == SHORT else np.sqrt(per_step)


@reordered
def chance_of_any(chance: np.float32, count: np.float32) -> np.float32:
    """1 − (1 − chance) ** count, by the first terms of a series, since a power is slow."""
    one = np.float32(1)
    odds = chance / max(one - chance, np.float32(0.001))
    third = one + max(count - np.float32(2), np.float32(0)) * odds * np.float32(1 / 3)
    more = count * odds * (one + (count - one) * odds * np.float32(0.5) * third)
    return more / (one + more)
