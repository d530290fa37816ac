"""A batching policy says which of the admitted requests take part in the next step. The others keep their KV cache."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from moesim.policies.base import Policy
from moesim.policies.cluster import Cluster
from moesim.policies.view import World


@dataclass(frozen=True)
class Ready:
    """The requests that could run, and the step that has just ended. Before the first, that has no tokens."""

    now: float
    decoding: list[int]
    prompts: dict[int, int]  # the requests that are still in their prompts, with the tokens left of each
    room: int  # the most tokens that a step can take
    seconds: float  # that the last step took
    owners: np.ndarray  # [tokens] the request of each of its tokens
    ids: np.ndarray  # [tokens, layers, k] and their experts
    decoded: int  # that many of its tokens were decode tokens, and they come first

    @property
    def requests(self) -> list[int]:
        return [*self.decoding, *self.prompts]


class Batching(Policy):
    """Write `choose`, to have some requests sit a step out."""

    kind = "batching"

    cluster: Cluster
    worlds: list[World]  # one for each GPU that offloads

    @property
    def holds_back(self) -> bool:
        """Whether a request may ever sit a step out. If not, the engine never asks."""
        return self._overrides(Batching, "choose")

    def choose(self, ready: Ready) -> Iterable[int]:
        """At least one of `ready.requests`. It is asked before each step."""
        return ready.requests
