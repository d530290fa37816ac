"""What the posterior policies expect of every expert's next use.

For each expert it predicts the *chance* that the next token uses it, and its *value*: the expected discount ** (tokens
that go by before one does). Each is a weighted sum of the expert's faded rates of use, the vote of the token's
`Neighbours`, and the trace's forecast if one is read. The rates are the prior: the vote outweighs them as tokens are
remembered. For the layers that a token has yet to run, the chance is mostly that of the neighbours' own experts.
"""

from dataclasses import dataclass

import numpy as np

from moesim.compiled import Bytes, Floats, Ints, Singles, Singles2, Singles3, Struct, compiled, reordered
from moesim.policies.base import VECTOR, Usage
from moesim.policies.history import WARM_STEPS
from moesim.policies.predictors.neighbours import LATER, MOST_TOKENS, NEIGHBOURS, USED, Neighbours
from moesim.policies.predictors.seats import RequestSeats
from moesim.policies.step import PROFILE, SignalReader
from moesim.policies.view import Fired, World

HALF_LIVES = (2.0, 12.0, 1000.0)  # of the rates, in tokens. The sums take the roots of the last two
_VOTE, _FORECAST, _CONSTANT = 3, 4, 5  # the terms after the rates
CHANCE, VALUE = 0, 1
# [without and with a forecast, with no token remembered and with many, CHANCE and VALUE, terms]. They are rounded from
# regressions on the profile requests of eleven real traces. Learning them again in each run gains under 2%.
_WEIGHTS = np.array(
    [
        [
            [[0.45, -0.1, 0.1, 0, 0, 0], [0.3, 0.35, 0.35, 0, 0, 0.02]],
            [[0.2, 0, -0.35, 1, 0, 0.03], [0.08, 0.25, -0.2, 0.9, 0, 0.03]],
        ],
        [
            [[0, 0, 0, 0, 1, 0], [-0.05, 0.45, 0.15, 0, 0.45, 0.02]],
            [[-0.05, 0, -0.1, 0.3, 0.85, 0], [-0.1, 0.3, -0.15, 0.6, 0.4, 0.02]],
        ],
    ]
)
_PRIOR_TOKENS = 150  # with this many remembered, the weights are halfway
_TRUST = 0.85  # in the neighbours' own experts, for the rest of a token. Those regressions give 0.73 to 0.95
_SEARCHES = (0, 0.3, 1)  # the depths at which a token's neighbours are found again
_FOLLOWED = 4  # of a larger batch, only that many requests have their neighbours found
_MOST_BYTES = 2**25  # of remembered tokens
_SURE = 0.85  # if a step uses the last expert to fit this often, any choice of experts is as good
_GAIN = 0.05  # the share of the stall that neighbours, or forecasts, can be counted on to save


@dataclass(frozen=True)
class Effort:
    """How much predicting is worth its cost on a GPU."""

    forecasts: list[str]
    followed: int  # requests
    remembered: int  # tokens
    searches: list[int]  # layers
    usage: Usage

    @classmethod
    def on(cls, world: World, forecasts: tuple[str, ...]) -> "Effort":
        """It reads those of `forecasts` that the trace has, unless they cost more time or slots than they save."""
        gain = _GAIN * _avoidable_stall(world)
        reads = gain > 0 and world.forecast_seconds <= gain and world.forecast_bytes <= world.room / 8
        searches = sorted({int(depth * (world.layers - 1)) for depth in _SEARCHES})
        followed = min(world.batch, _FOLLOWED)
        # Operations in a layer: for the rates, for the votes, and for each remembered token.
        rates = 24 * world.experts + 400
        votes = followed * NEIGHBOURS * len(searches) * world.experts / VECTOR
        each = followed * (world.keys / 64 + 2 * len(searches) + 4) / world.layers
        affordable = (gain / world.operation_seconds - votes) / each if world.operation_seconds else np.inf
        there_are = world.step.trace.tokens + world.profile.tokens
        most = min(affordable, there_are + NEIGHBOURS, _MOST_BYTES / world.keys, MOST_TOKENS)
        remembered = int(max(most, 0)) // NEIGHBOURS * NEIGHBOURS if gain else 0
        usage = Usage(rates + (votes + each * remembered if remembered else 0), 10 * world.top_k)
        read = [name for name in forecasts if reads and name in world.signals]
        return cls(read, followed if remembered else 0, remembered, searches, usage)


def _avoidable_stall(world: World) -> float:
    """The seconds of a layer's misses if the likeliest experts stay resident; zero if no choice could do better."""
    chances = np.sort((1 - (1 - world.profile.rates.ravel()) ** world.batch)[world.placed])
    if chances[-world.slots :].min(initial=1) >= _SURE:
        return 0.0
    return chances[: max(len(chances) - world.slots, 0)].sum() / world.layers * float(np.mean(world.copy_seconds))


class Predictor(Struct):
    discount: float  # of a use that is one token further off
    chance: Singles  # [keys] that a step uses each, when its layer next runs
    value: Singles  # [keys] for a step, from that run on
    revised: Bytes  # [layers] those that the last `observe` changed
    rates: Singles2  # [HALF_LIVES, keys] shares of the tokens
    next_token: Singles2  # [CHANCE and VALUE, keys] for the next step, as of each layer's last run
    weights: Singles2  # [CHANCE and VALUE, terms]
    _extremes: Singles3  # of the weights
    _experts: int
    neighbours: Neighbours
    _seats: RequestSeats
    _next_search: Ints  # [layers] for a layer that has one; the last's is the number of layers. Else 0
    _searched: int  # layers of this step
    _forecasts: list[SignalReader]  # of the next token; one, or none
    _next_layer: list[SignalReader]  # likewise
    _seen: Floats  # [HALF_LIVES] faded tokens
    _news: Singles  # [HALF_LIVES] the weight of this step in each rate
    _shares: Singles  # [experts] of this layer's tokens
    _terms: Singles2  # [terms, keys]
    _used: Singles  # [keys] the vote on the rest of this step

    def __init__(self, world: World, effort: Effort, warmed: bool) -> None:
        """If it is `warmed`, the engine will show it the profile's last tokens."""
        rates, used = world.profile.rates.ravel(), world.top_k * world.layers * world.placed.mean()
        # The longer that an expert can stay, the further ahead its uses count.
        self.discount = np.clip(1 - 0.5 * np.sqrt(used / max(world.slots, 1)), 0.4, 0.9)
        self._experts, self._seats = world.experts, RequestSeats(effort.followed, world.step)
        self.neighbours = Neighbours(world.layers, world.experts, effort.remembered, effort.followed, self.discount)
        self._study(world.profile.requests, effort.remembered, WARM_STEPS * warmed)
        self._next_search, self.revised = np.zeros((2, world.layers))
        self._next_search[effort.searches] = [*effort.searches[1:], world.layers]
        self._forecasts, self._next_layer = (
            [world.step.reader(name)] if name in effort.forecasts else [] for name in ("forecast.token", "forecast.1")
        )
        self.rates, (self.chance, self.value) = np.tile(rates, (len(HALF_LIVES), 1)), np.tile(rates, (2, 1))
        self._seen = np.minimum(world.profile.loads[0].sum() / world.top_k + 1, np.array(HALF_LIVES) / np.log(2))
        self._news, self._shares = np.zeros(len(HALF_LIVES)), np.zeros(world.experts)
        self.next_token, self._terms, self._used = np.tile(rates, (2, 1)), np.zeros((_CONSTANT, world.keys)), 0 * rates
        self._extremes = _WEIGHTS[len(self._forecasts)]
        self.weights = self._extremes[0].copy()

    def _study(self, requests: list[np.ndarray], tokens: int, unread: int) -> None:
        """Remember the last `tokens` that come before the `unread` ones."""
        left = sum(map(len, requests)) - unread
        for ids in requests if tokens else ():
            self.neighbours.remember(0, ids[max(left - tokens, 0) : max(left, 0)].astype(np.int16))
            self.neighbours.latest[0], left = -1, left - len(ids)

    @compiled
    def observe(self, fired: Fired) -> None:
        step, layer, layers, first = fired.step, fired.layer, len(self.revised), fired.layer * self._experts
        if layer == 0:
            self._begin_step(fired)
        self._count(fired)
        searches = self._next_search[layer] > 0
        self.revised[:], self.revised[layer] = searches, True
        if searches:
            self._search(fired)
            self._predict_rest(first + self._experts, np.float32(step.tokens - self._seats.count))
        self._predict(0 if searches else first, first + self._experts)
        for reader in self._next_layer[: int(step.decoding == step.tokens)]:  # forecasts say nothing of a prompt
            self._foresee(reader.chance(layer), (layer + 1) % layers)

    @compiled
    def _begin_step(self, fired: Fired) -> None:
        step, seats = fired.step, self._seats
        seats.follow(step, step.members)
        for seat in seats.seats[seats.count - seats.fresh : seats.count]:
            self.neighbours.latest[seat] = -1
        tokens = step.tokens / step.members
        for index, half_life in enumerate(HALF_LIVES):
            weight = min(tokens, 1 + half_life / np.log(2))  # a long prompt counts as far as a rate looks back
            self._seen[index] = self._seen[index] * 0.5 ** (tokens / half_life) + weight
            self._news[index] = weight / self._seen[index]
        self._searched, (few, many) = 0, (self._extremes[0].flat, self._extremes[1].flat)
        known = self.neighbours.known()
        confidence = (seats.count / step.members) ** 2 * known / (known + _PRIOR_TOKENS)
        for term in range(self.weights.size):
            self.weights.flat[term] = few[term] + confidence * (many[term] - few[term])

    @reordered
    def _count(self, fired: Fired) -> None:
        """Bring a layer's rates and forecast up to date."""
        step, first, shares = fired.step, fired.layer * self._experts, self._shares
        shares[:], each = 0, np.float32(1 / step.tokens)
        for token in range(step.tokens):
            for expert in step.ids[token, fired.layer]:
                shares[max(expert, 0)] += each * (expert >= 0)
        for index, news in enumerate(self._news):
            rates, terms, requests = self.rates[index, first:], self._terms[index, first:], np.float32(step.members)
            for e in range(len(shares)):
                rates[e] = max(rates[e] + news * (shares[e] - rates[e]), np.float32(1e-9))  # subnormals are slow
                term = _of_any(rates[e], requests) if requests > 1 else rates[e]
                terms[e] = np.sqrt(term) if index else term
        for reader in self._forecasts:
            terms, forecast = self._terms[_FORECAST, first:], reader.chance(fired.layer)
            for e in range(len(shares)):
                terms[e] = forecast[e]

    @reordered
    def _search(self, fired: Fired) -> None:
        """Take the neighbours' votes: on the next token, up to the next search's layer; and on the rest of this one."""
        step, seats, neighbours, run = fired.step, self._seats, self.neighbours, (fired.layer + 1) * self._experts
        later, used = self._terms[_VOTE, : self._next_search[fired.layer] * self._experts], self._used[run:]
        later[:], used[:] = 0, 0
        for index in range(seats.count):
            seat, member = seats.seats[index], seats.members[index]
            ids = step.ids[step.firsts[member] : step.firsts[member + 1]]
            neighbours.search(seat, ids[-1], self._searched, fired.layer + 1)
            neighbours.vote(later, 0, LATER)
            neighbours.vote(used, run, USED)
            if not len(used) and (step.decoding or step.requests[0] != PROFILE):  # else the tokens are not consecutive
                neighbours.remember(seat, ids)
        self._searched = fired.layer + 1

    @reordered
    def _predict_rest(self, first: int, others: np.float32) -> None:
        """For keys whose layers have yet to run. The step's `others`, which are not followed, are average tokens."""
        chance, value, used, rate = self.chance[first:], self.value[first:], self._used[first:], self.rates[1, first:]
        usual, after = self.next_token[CHANCE, first:], self.next_token[VALUE, first:]
        trust, one = np.float32(_TRUST * (self.neighbours.count > 0)), np.float32(1)
        own, discount = (one - trust) * (self._seats.count > 0), np.float32(self.discount)
        for key in range(len(chance)):
            chance[key] = max(own * usual[key] + trust * used[key], np.float32(0))
        for key in range(len(chance) if others else 0):
            chance[key] += (one - chance[key]) * _of_any(rate[key], others)
        for key in range(len(chance)):
            value[key] = chance[key] + (one - chance[key]) * discount * after[key]

    @reordered
    def _predict(self, first: int, last: int) -> None:
        """For keys whose layers have run."""
        terms = self._terms
        short, middle, long = terms[0, first:], terms[1, first:], terms[2, first:]
        vote, forecast = terms[_VOTE, first:], terms[_FORECAST, first:]
        for output, w in enumerate(self.weights):
            answers, current = self.next_token[output, first:last], (self.value if output else self.chance)[first:]
            for key in range(len(answers)):
                rates = w[0] * short[key] + w[1] * middle[key] + w[2] * long[key] + w[_CONSTANT]
                answers[key] = min(rates + w[_VOTE] * vote[key] + w[_FORECAST] * forecast[key], np.float32(1))
            for key in range(len(answers)):
                current[key] = answers[key]

    @reordered
    def _foresee(self, forecast: np.ndarray, layer: int) -> None:
        """A forecast of the next layer is calibrated, and better than any vote."""
        first, total, discount = layer * self._experts, np.float32(0), np.float32(self.discount)
        chance, value, after = self.chance[first:], self.value[first:], self.next_token[VALUE, first:]
        for e in range(len(forecast)):
            total += forecast[e]
        for e in range(len(forecast) if total else 0):
            chance[e], value[e] = forecast[e], forecast[e] + (np.float32(1) - forecast[e]) * discount * after[e]
        self.revised[layer] = True


@reordered
def _of_any(chance: np.float32, count: np.float32) -> np.float32:
    """1 − (1 − chance) ** count, by the first terms of a series."""
    one = np.float32(1)
    odds = chance / max(one - chance, np.float32(0.001))
    third = one + max(count - np.float32(2), np.float32(0)) * odds * np.float32(1 / 3)
    more = count * odds * (one + (count - one) * odds * np.float32(0.5) * third)
    return more / (one + more)
