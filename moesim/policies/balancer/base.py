"""A balancer says which server takes a request. A split fleet has one for prefill, and another for decode."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moesim.policies.base import Policy
from moesim.policies.history import History


@dataclass(frozen=True)
class Request:
    """`routing` and `token_ids` give the last tokens of its prompt. How long its output will be is not known."""

    number: int
    prompt_tokens: int
    routing: Callable[[], np.ndarray | None]  # [tokens, layers, k] expert ids; None until the prompt has run
    token_ids: Callable[[], np.ndarray | None]  # [tokens], if the trace has them


@dataclass(frozen=True)
class Candidate:
    """A server, as it is now."""

    role: str
    gpus: int
    places: int  # for requests that run together
    requests: dict[int, Request]  # that it has been sent, and that have not left it
    cached: Callable[[Request], int]  # the tokens of a prompt that its prefix cache has
    copies: Callable[[], np.ndarray]  # [layers, experts] that are in its GPUs' memory

    @property
    def load(self) -> float:
        """For each GPU: requests; or, if it only prefills, their prompts' tokens."""
        if self.role == "prefill":
            return sum(request.prompt_tokens for request in self.requests.values()) / self.gpus
        return len(self.requests) / self.gpus


class Balancer(Policy):
    """Write `choose`, to send each request to a server."""

    kind = "balancer"

    profile: History

    def choose(self, request: Request, servers: list[Candidate]) -> int:
        """An index in `servers`, which are the same until one fails. It is asked only if there are several."""
        raise NotImplementedError
