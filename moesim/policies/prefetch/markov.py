import numpy as np
from pydantic import NonNegativeFloat

from moesim.compiled import Ids, Singles, Singles2, Singles3, Struct, compiled
from moesim.errors import Infeasible
from moesim.policies.base import Usage
from moesim.policies.likeliest import top_indices
from moesim.policies.predictors.seats import RequestSeats
from moesim.policies.prefetch.base import Lookahead
from moesim.policies.view import Fired, World
from moesim.system.spec import Count
from moesim.trace.trace import NO_EXPERT

MAX_PAIRS = 2**26  # 256 MiB of counts for each GPU


class Markov(Lookahead):
    """Fetches the experts that have most often followed this layer's, in the profile and in the run so far.

    It is a first-order chain, not any one paper's method. It counts how often a token that used expert a went on to use
    expert b `distance` layers on. The token's chance of using b is the mean of Pr[b | a] over its experts. It fetches
    those whose chances sum, over the step's tokens, to more than `floor`, up to `count` for each token, by default k.
    The default `floor` suits a busy link; lower it for one with time to spare. It needs expert ids only, and learns
    from decode tokens.
    """

    name = "markov"
    predicts = False

    count: Count | None = None
    floor: NonNegativeFloat = 0.7

    def usage(self) -> Usage:
        world = self.world
        return Usage(super().usage().operations, world.top_k * (4 * world.top_k + world.experts))

    def start(self) -> None:
        world = self.world
        if self.distance > world.layers:
            raise Infeasible(f"markov sees one token ahead at most. Give it a `distance` of {world.layers} or less.")
        if world.keys * world.experts > MAX_PAIRS:
            raise Infeasible(
                f"markov counts up to {MAX_PAIRS:,} pairs of experts, and the model has more. Use another."
            )
        self._kernel = Kernel(world, self.distance, min(self.count or world.top_k, world.experts), self.floor)


class Kernel(Struct):
    _distance: int
    _count: int
    _floor: float
    _pairs: Singles3  # [earlier layer, its expert, the later one]; the spare row and column take NO_EXPERT
    _uses: Singles2
    _seats: RequestSeats
    _previous: Ids  # [seats, layers, k] each request's last token
    _likelihood: Singles

    def __init__(self, world: World, distance: int, count: int, floor: float) -> None:
        self._distance, self._count, self._floor = distance, count, floor * world.top_k
        self._pairs = np.zeros((world.layers, world.experts + 1, world.experts + 1), np.float32)
        self._uses, self._likelihood = np.zeros(self._pairs.shape[:2]), np.zeros(world.experts)
        self._seats, self._previous = (
            RequestSeats(world.batch, world.step),
            np.zeros((world.batch, world.layers, world.top_k)),
        )
        for ids in world.profile.requests:
            self._previous[0] = NO_EXPERT
            self._learn(self._previous[0], ids.astype(np.int16))

    @compiled
    def _learn(self, previous: np.ndarray, ids: np.ndarray) -> None:
        """From a request's next tokens, `[tokens, layers, k]`."""
        for token in ids:
            for layer in range(len(token)):
                earlier = layer - self._distance  # a negative index wraps
                for cause in token[earlier] if earlier >= 0 else previous[earlier]:
                    self._uses[earlier, cause] += 1
                    for expert in token[layer]:
                        self._pairs[earlier, cause, expert] += 1
            for index, expert in enumerate(token.flat):
                previous.flat[index] = expert

    @compiled
    def observe(self, fired: Fired) -> None:
        step, seats = fired.step, self._seats
        if fired.layer == len(self._pairs) - 1 and step.decoding:
            seats.follow(step, step.decoders)
            for index in range(seats.count):
                previous, token = self._previous[seats.seats[index]], step.firsts[seats.members[index]]
                if index >= seats.count - seats.fresh:
                    previous[:] = NO_EXPERT
                self._learn(previous, step.ids[token : token + step.yields[seats.members[index]]])

    @compiled
    def guess(self, fired: Fired) -> int:
        likelihood, step = self._likelihood, fired.step
        likelihood[:] = 0
        for token in range(step.tokens):
            for cause in step.ids[token, fired.layer]:
                if cause != NO_EXPERT:
                    pairs = self._pairs[fired.layer, cause]
                    weight = np.float32(1 / max(self._uses[fired.layer, cause], 1))
                    for expert in range(len(likelihood)):
                        likelihood[expert] += weight * pairs[expert]
        return top_indices(likelihood, self._floor, self._count * step.tokens, fired.answer)
