from functools import cached_property

import numpy as np
from pydantic import NonNegativeFloat

from moesim.policies.balancer.base import Candidate, Request
from moesim.policies.balancer.least_loaded import LeastLoaded
from moesim.trace.statistics import loads

# These are tuned on the profile requests of the shipped Granite trace.
_RIDGE, _UNEXPLAINED = 3.0, 0.3  # how a prompt's preference is shrunk toward those of the profile's outputs
_BY_TOKENS = 5.0  # scales a mean over like profile requests up to the size of one request's preference
_CACHED = 0.15  # what an expert in the cache now says of the steps to come, against one that the batch always uses
_IN_TURN = 0.3  # of a request's price: the server whose turn it is has the oldest requests, which end soonest
_SATURATED = 0.01  # the share of a token's experts that its batch would not read anyway
_MOST_EXAMPLES = 64  # profile requests


class ExpertAffinity(LeastLoaded):
    """Sends a request to the server whose batch and caches already have the experts that it will favour.

    A request's *preference* is how far its use of each expert departs from the usual. It is predicted from the prompt's
    routing, if that has run, and else from the profile requests that share its rarer tokens. Like requests
    read fewer experts in a step, and miss fewer. So each server is scored by the share of the request's reads that its
    other requests and resident experts would save, less `price` for each request that it has.

    No server goes past its fair share by more than `slack`, rounded up to a whole request, or takes a second request
    while another is idle. It is `least-loaded` for prefill servers, where nothing is known of a request, and where
    batches are so large that they read every expert.
    """

    name = "expert-affinity"

    slack: NonNegativeFloat = 0.15
    price: NonNegativeFloat = 0.01

    def start(self) -> None:
        self._seen, self._total = 0, np.zeros(self.profile.rates.size, np.float32)
        self._uses: dict[int, np.ndarray] = {}  # of the requests under way

    def choose(self, request: Request, servers: list[Candidate]) -> int:
        usual_choice, rates = super().choose(request, servers), self.profile.rates.ravel()
        counts, gpus, places = np.array([(len(each.requests), each.gpus, each.places) for each in servers]).T
        fair = (counts.sum() + 1) * gpus / gpus.sum()
        unread = (1 - rates) ** max(fair.mean() - 1, 0)  # [layers * experts] by the rest of a batch
        if servers[0].role == "prefill" or rates @ unread < _SATURATED * rates.sum() or not request.prompt_tokens:
            return usual_choice
        if (use := self._use(request)) is None:
            return usual_choice
        self._uses = {each: self._uses[each] for server in servers for each in server.requests if each in self._uses}
        self._uses[request.number], self._seen, self._total = use, self._seen + 1, self._total + use
        usual = self._total / self._seen
        demand = self._predicted(use - usual) * unread / (rates @ unread)
        scores = np.array([demand @ self._supply(each, usual) for each in servers]) - self.price * (counts - fair)
        scores[usual_choice] += _IN_TURN * self.price
        allowed = counts < np.minimum(np.ceil(fair * (1 + self.slack)) if counts.all() else 1, places)
        if allowed.any() and demand.any():
            self._last = int(np.where(allowed, scores, -np.inf).argmax())
        return self._last

    def _supply(self, server: Candidate, usual: np.ndarray) -> np.ndarray:
        """`[layers * experts]`: how much more than usual each is read or held there."""
        preferences = (self._uses[each] - usual for each in server.requests if each in self._uses)
        return self._predicted(sum(preferences, 0 * usual)) + _CACHED * (server.copies().ravel() > 0)

    def _use(self, request: Request) -> np.ndarray | None:
        """`[layers * experts]`: the share of its prompt's tokens that went to each, up to what all prompts share."""
        if (ids := request.routing()) is not None:
            return self._rates(ids)
        if (tokens := request.token_ids()) is None or not self._vocabularies:
            return None
        has = np.array([np.isin(np.unique(tokens), each) for each in self._vocabularies])
        likeness = has @ np.maximum(has.sum(axis=0), 1) ** -0.5
        return _BY_TOKENS * likeness @ self._preferences / max(likeness.sum(), 1)

    def _predicted(self, preference: np.ndarray) -> np.ndarray:
        """That of the output. What the profile's outputs prefer counts in full, and the rest as mostly noise."""
        return _UNEXPLAINED * preference + (self._preferences @ preference) @ self._shrunk

    def _rates(self, ids: np.ndarray) -> np.ndarray:
        return loads(ids, self.profile.rates.shape[1]).ravel().astype(np.float32) / len(ids)

    @cached_property
    def _vocabularies(self) -> list[np.ndarray]:
        return [np.unique(each) for each in (self.profile.token_ids or [])[:_MOST_EXAMPLES]]

    @cached_property
    def _preferences(self) -> np.ndarray:
        """`[profile requests, layers * experts]`."""
        rates = np.array([self._rates(ids) for ids in self.profile.requests[:_MOST_EXAMPLES]] or [0 * self._total])
        return rates - rates.mean(axis=0)

    @cached_property
    def _shrunk(self) -> np.ndarray:
        products = self._preferences @ self._preferences.T
        ridge = _RIDGE * products.diagonal().mean() + 1e-9
        return np.linalg.solve(products + ridge * np.eye(len(products), dtype=np.float32), self._preferences)
