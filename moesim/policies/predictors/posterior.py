"""The predictor that the `posterior` cache and prefetcher share. It gives two numbers for every expert:

- its *chance*: that the expert is used when its layer next runs;
- its *value*: the expected `discount ** n`, where its layer runs n times before the one that uses it. That is 1 for
  an expert that is sure to be used next, and near 0 for one that will wait long.

There are three sources of evidence: each expert's recent rates of use (`rates.py`), the votes of the past tokens that
were routed most like this one (`neighbours.py`), and the trace's forecasts. `effort.py` decides which of them pay.

A layer that this token has run is next run by the next token. Its chances and values are weighted sums of all three.
The rates are the prior, and the weights move to the votes as more tokens are remembered. A layer that this token has
yet to run mostly takes its chances from what the neighbours used there, or from a forecast of that layer.

`Predictor.observe` is the whole algorithm. Loops run over slices in float32, so that they compile to vector code.
"""

import numpy as np

from moesim.compiled import Bytes, Ints, Singles, Singles2, Singles3, Struct, compiled, reordered
from moesim.policies.history import WARM_STEPS
from moesim.policies.predictors.effort import Effort
from moesim.policies.predictors.neighbours import LATER, USED, Neighbours
from moesim.policies.predictors.rates import LONG, MIDDLE, SHORT, Rates, chance_of_any
from moesim.policies.predictors.seats import RequestSeats
from moesim.policies.step import PROFILE, SignalReader, Step
from moesim.policies.view import Fired, World

CHANCE, VALUE = 0, 1
_VOTE, _FORECAST, _CONSTANT = 3, 4, 5  # the weights' columns after SHORT, MIDDLE and LONG
# Each pair of rows gives CHANCE and VALUE. They are rounded from regressions on the profile requests of eleven real
# traces. Learning them again in each run gains under 2%.
_WEIGHTS_FROM_IDS = (
    [[0.45, -0.1, 0.1, 0, 0, 0], [0.3, 0.35, 0.35, 0, 0, 0.02]],  # with no token remembered
    [[0.2, 0, -0.35, 1, 0, 0.03], [0.08, 0.25, -0.2, 0.9, 0, 0.03]],  # with many
)
_WEIGHTS_WITH_FORECAST = (
    [[0, 0, 0, 0, 1, 0], [-0.05, 0.45, 0.15, 0, 0.45, 0.02]],
    [[-0.05, 0, -0.1, 0.3, 0.85, 0], [-0.1, 0.3, -0.15, 0.6, 0.4, 0.02]],
)
_PRIOR_TOKENS = 150  # with this many remembered, the weights are halfway
_TRUST = 0.85  # in what the neighbours used, for the rest of a token. The same regressions give 0.73 to 0.95


class Predictor(Struct):
    # What the policies read.
    discount: float
    chance: Singles  # [keys]
    value: Singles  # [keys]
    next_token: Singles2  # [CHANCE and VALUE, keys] as of each layer's last run, whatever the rest of this token does
    revised: Bytes  # [layers] whether the last `observe` changed its values

    # The evidence.
    rates: Rates
    neighbours: Neighbours
    _seats: RequestSeats  # of the requests whose neighbours are found
    _next_search: Ints  # [layers] 0 where there is no search; else the layer of the next, or the number of layers
    _searched: int  # layers of this step that the neighbours were matched on
    _later_votes: Singles  # [keys] how soon the neighbours' next tokens used each
    _used_votes: Singles  # [keys] whether the neighbours themselves did
    _token_forecast: list[SignalReader]  # one, or none
    _layer_forecast: list[SignalReader]  # likewise
    _forecast: Singles  # [keys] the last that `_token_forecast` said

    weight_range: Singles3  # [no token remembered and many, CHANCE and VALUE, columns]
    _weights: Singles2  # [CHANCE and VALUE, columns] for this step
    _experts: int

    def __init__(self, world: World, effort: Effort, warmed: bool) -> None:
        """If it is `warmed`, the engine will show it the profile's last tokens."""
        self.discount, self._experts = _discount(world), world.experts
        usual = world.profile.rates.ravel()
        (self.chance, self.value), self.next_token = np.tile(usual, (2, 1)), np.tile(usual, (2, 1))
        self.revised, self._next_search = np.zeros((2, world.layers))
        self._next_search[effort.searches] = [*effort.searches[1:], world.layers]

        self.rates, self._seats = Rates(world), RequestSeats(effort.followed, world.step)
        self.neighbours = Neighbours(world.layers, world.experts, effort.remembered, effort.followed, self.discount)
        if effort.remembered:
            self._remember_profile(world.profile.requests, effort.remembered, unread=WARM_STEPS * warmed)
        self._token_forecast, self._layer_forecast = (
            [world.step.reader(name)] if name in effort.forecasts else [] for name in ("forecast.token", "forecast.1")
        )
        self._later_votes, self._used_votes, self._forecast = np.zeros((3, world.keys))
        self.weight_range = np.array(_WEIGHTS_WITH_FORECAST if self._token_forecast else _WEIGHTS_FROM_IDS)
        self._weights = self.weight_range[0].copy()

    def _remember_profile(self, requests: list[np.ndarray], tokens: int, unread: int) -> None:
        """The last `tokens` that come before the `unread` ones."""
        left = sum(map(len, requests)) - unread
        for ids in requests:
            self.neighbours.remember(0, ids[max(left - tokens, 0) : max(left, 0)].astype(np.int16))
            self.neighbours.new_request(0)
            left -= len(ids)

    @compiled
    def observe(self, fired: Fired) -> None:
        """Take in the layer whose router has fired, and revise the chances and values that it bears on."""
        step, layer = fired.step, fired.layer
        first, end = layer * self._experts, (layer + 1) * self._experts  # of its keys
        if layer == 0:
            self._begin_step(step)
        self.rates.count(step, layer)
        self._read_token_forecast(layer)
        if self._next_search[layer]:
            self._ask_neighbours(step, layer)
            self._predict_rest_of_token(end, np.float32(step.tokens - self._seats.count))
            self._predict_next_token(0, end)
            self.revised[:] = True
        else:
            self._predict_next_token(first, end)
            self.revised[:], self.revised[layer] = False, True
        if len(self._layer_forecast) and step.decoding == step.tokens:  # forecasts say nothing of a prompt
            self._adopt_forecast(self._layer_forecast[0].chance(layer), (layer + 1) % len(self.revised))

    @compiled
    def _begin_step(self, step: Step) -> None:
        """Follow the step's requests, and weigh the votes by how many are followed and how much is remembered."""
        seats, known = self._seats, self.neighbours.known()
        seats.follow(step, step.members)
        for seat in seats.seats[seats.count - seats.fresh : seats.count]:
            self.neighbours.new_request(seat)
        self.rates.begin_step(step)
        self._searched = 0
        confidence = (seats.count / step.members) ** 2 * known / (known + _PRIOR_TOKENS)
        few, many = self.weight_range[0].flat, self.weight_range[1].flat
        for index in range(self._weights.size):
            self._weights.flat[index] = few[index] + confidence * (many[index] - few[index])

    @compiled
    def _read_token_forecast(self, layer: int) -> None:
        for reader in self._token_forecast:
            kept, forecast = self._forecast[layer * self._experts :], reader.chance(layer)
            for e in range(len(forecast)):
                kept[e] = forecast[e]

    @reordered
    def _ask_neighbours(self, step: Step, layer: int) -> None:
        """Take their votes on the rest of this token, and on the next token as far as the next search's layer.

        After the last layer, the step's own tokens are remembered.
        """
        seats, neighbours, end = self._seats, self.neighbours, (layer + 1) * self._experts
        later, used = self._later_votes[: self._next_search[layer] * self._experts], self._used_votes[end:]
        later[:], used[:] = 0, 0
        consecutive = step.decoding or step.requests[0] != PROFILE  # a cache is first warmed on scattered tokens
        for index in range(seats.count):
            seat, member = seats.seats[index], seats.members[index]
            ids = step.ids[step.firsts[member] : step.firsts[member + 1]]
            neighbours.search(seat, ids[-1], self._searched, layer + 1)
            neighbours.vote(later, 0, LATER)
            neighbours.vote(used, end, USED)
            if end == len(self.value) and consecutive:
                neighbours.remember(seat, ids)
        self._searched = layer + 1

    @reordered
    def _predict_rest_of_token(self, first: int, others: np.float32) -> None:
        """For the keys from `first` on. The step's `others`, the tokens that are not followed, count as average."""
        chance, value, used = self.chance[first:], self.value[first:], self._used_votes[first:]
        expected, value_after = self.next_token[CHANCE, first:], self.next_token[VALUE, first:]
        one, discount = np.float32(1), np.float32(self.discount)
        trust = np.float32(_TRUST * (self.neighbours.count > 0))
        rest = (one - trust) * (self._seats.count > 0)
        for key in range(len(chance)):
            chance[key] = max(rest * expected[key] + trust * used[key], np.float32(0))
        if others:
            rates = self.rates.per_token[MIDDLE, first:]
            for key in range(len(chance)):
                chance[key] += (one - chance[key]) * chance_of_any(rates[key], others)
        for key in range(len(chance)):
            value[key] = chance[key] + (one - chance[key]) * discount * value_after[key]

    @reordered
    def _predict_next_token(self, first: int, end: int) -> None:
        """For the keys from `first` to `end`, whose layers have run."""
        rates, vote, forecast = self.rates.features, self._later_votes[first:], self._forecast[first:]
        short, middle, long = rates[SHORT, first:], rates[MIDDLE, first:], rates[LONG, first:]
        for row, w in enumerate(self._weights):
            predicted = self.next_token[row, first:end]
            for key in range(len(predicted)):
                prior = w[SHORT] * short[key] + w[MIDDLE] * middle[key] + w[LONG] * long[key] + w[_CONSTANT]
                predicted[key] = min(prior + w[_VOTE] * vote[key] + w[_FORECAST] * forecast[key], np.float32(1))
            current = (self.chance if row == CHANCE else self.value)[first:]
            for key in range(len(predicted)):
                current[key] = predicted[key]

    @reordered
    def _adopt_forecast(self, forecast: np.ndarray, layer: int) -> None:
        """A forecast of the next layer is calibrated, and better than any vote. One of all zeros says nothing."""
        first, total, one, discount = layer * self._experts, np.float32(0), np.float32(1), np.float32(self.discount)
        chance, value, value_after = self.chance[first:], self.value[first:], self.next_token[VALUE, first:]
        for e in range(len(forecast)):
            total += forecast[e]
        if total:
            for e in range(len(forecast)):
                chance[e], value[e] = forecast[e], forecast[e] + (one - forecast[e]) * discount * value_after[e]
        self.revised[layer] = True


def _discount(world: World) -> float:
    """The more tokens' experts the cache holds, the longer an expert can stay, and the further ahead its uses count."""
    used_by_a_token = world.top_k * world.layers * world.placed.mean()
    return np.clip(1 - 0.5 * np.sqrt(used_by_a_token / max(world.slots, 1)), 0.4, 0.9)
