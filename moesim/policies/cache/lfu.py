from pydantic import NonNegativeFloat, PositiveFloat

from moesim.compiled import compiled
from moesim.policies.cache._fading_means import FadingMeans
from moesim.policies.cache._per_layer import PerLayerCache
from moesim.policies.view import Fired


class Lfu(PerLayerCache):
    """Evicts the expert with the lowest rate of use, where a use fades by half in `half_life` steps.

    The rate is the mean share of a step's tokens that chose the expert, which still tells experts apart when a batch
    uses them all. Rates outlive eviction. Where there is a profile, each expert also counts for the uses that it has in
    `prior` of the profile's tokens. `per_layer` gives each layer equal slots of its own; by default it does so at batch
    1, if that is more than k each.
    """

    name = "lfu"

    half_life: PositiveFloat = 16
    prior: NonNegativeFloat = 4

    def start(self) -> None:
        world, fade = self.world, 0.5 ** (1 / self.half_life)
        prior = self.prior * (1 - fade) * bool(world.profile) * world.profile.rates
        self._kernel = Rates(self._ranking, fade, prior)


class Rates(FadingMeans):
    @compiled
    def observe(self, fired: Fired) -> None:
        for key in fired.needed[: fired.count]:
            expert = key - fired.layer * len(self.values)
            self.values[expert] = fired.loads[expert] / fired.step.tokens
        self.add(fired.layer)
