"""How far each request has got, and when. A request is at one server at a time, so all servers write here."""

import numpy as np

from moesim.compiled import Floats, Ints, Struct, compiled
from moesim.engine.requests import Requests
from moesim.policies.step import Step


class Progress(Struct):
    unfinished: int
    ended_at: float  # of the request that finished last

    # Each of these is [requests].
    position: Ints  # of the next token, from the start of the prompt
    decodes_from: Ints
    length: Ints
    group: Ints  # the attention group that has it, on its latest server
    arrived_at: Floats  # this and the next two are NaN until it happens
    first_token_at: Floats
    last_token_at: Floats
    accesses: Floats  # this and the next since the warm-up: even shares of those of its steps
    misses: Floats

    tokens: int  # decode tokens since the warm-up. Each array has a place for all
    token_seconds: Floats
    token_ends: Floats
    token_requests: Ints

    def __init__(self, requests: Requests, prefilled: bool) -> None:
        self.requests, self.unfinished = requests, len(requests)
        self.position = requests.prompt * (prefilled | (np.arange(len(requests)) < requests.under_way))
        self.decodes_from, self.length = requests.prompt.copy(), requests.prompt + requests.decode
        self.group = np.zeros(len(requests), np.int64)
        self.arrived_at, self.first_token_at, self.last_token_at = np.full((3, len(requests)), np.nan)
        self.accesses, self.misses = np.zeros((2, len(requests)))
        self.token_seconds, self.token_ends = np.empty((2, int(requests.decode.sum())))
        self.token_requests = np.empty(len(self.token_ends), np.int64)

    @compiled
    def begin(self, step: Step, now: float) -> None:
        for first in step.firsts[: step.decoders]:
            if np.isnan(self.last_token_at[step.requests[first]]):  # its prompt came as KV cache
                self.last_token_at[step.requests[first]] = now

    def restart(self) -> None:
        """Forget the warm-up."""
        self.tokens = 0
        self.accesses.fill(0)
        self.misses.fill(0)

    @compiled
    def emit(self, step: Step, now: float, accesses: int, misses: int) -> None:
        """A step has ended, and its requests have advanced. Tokens that come together share the wait for them."""
        for member in range(step.members):
            request = step.requests[step.firsts[member]]
            self.accesses[request] += accesses / step.members
            self.misses[request] += misses / step.members
            for _ in range(step.yields[member] if member < step.decoders else 0):
                self.token_seconds[self.tokens] = (now - self.last_token_at[request]) / step.yields[member]
                self.token_ends[self.tokens], self.token_requests[self.tokens] = now, request
                self.tokens += 1
            if member < step.decoders:
                self.last_token_at[request] = now
            # A request that has only rebuilt a lost KV cache has had its first token.
            if np.isnan(self.first_token_at[request]) and self.position[request] >= self.decodes_from[request]:
                self.first_token_at[request] = self.last_token_at[request] = now
