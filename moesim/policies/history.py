"""Routing that a policy may learn from: the profile requests, or the steps before a rebalance."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from moesim.trace import statistics
from moesim.trace.trace import CHUNK_TOKENS, Trace

WARM_CHUNK, WARM_STEPS = 1024, 64  # the tokens that warm a cache: at once, then one at a time
_MOST_DRAWN = 2048  # tokens


@dataclass(frozen=True)
class History:
    """Some of a trace's tokens, as runs of consecutive ones. It may be empty."""

    _trace: Trace
    _runs: list[np.ndarray]  # the rows of each run
    _loads: np.ndarray | None = None  # a load table that stands in for counting them

    @classmethod
    def profile(cls, trace: Trace, loads: np.ndarray | None = None) -> "History":
        """The decode tokens of each profile request, since decode is what policies serve; else its prompt."""
        first, last = trace.bounds[:-1][trace.profile], trace.bounds[1:][trace.profile]
        decode = first + trace.prompt_tokens[trace.profile]
        first = decode if (decode < last).any() else first
        return cls(trace, [np.arange(a, b) for a, b in zip(first, last, strict=True) if a < b], loads)

    def __bool__(self) -> bool:
        return bool(self._runs) or self._loads is not None

    @property
    def is_table(self) -> bool:
        """Whether the scenario gave a load table to learn from, in place of tokens."""
        return self._loads is not None

    @property
    def count(self) -> int:
        """Of runs."""
        return len(self._runs)

    @property
    def tokens(self) -> int:
        return len(self._rows)

    @property
    def log_variance(self) -> np.ndarray:
        """`[tokens]`, or empty if the trace lacks the routers' variance."""
        known = self._trace.log_variance
        return np.zeros(0) if known is None else known[self._rows]

    def shares_variance(self, trace: Trace) -> bool:
        """Whether both have the routers' variance, from one posterior."""
        return trace.log_variance is not None and self._trace.log_variance is trace.log_variance

    def rewritten(self, rewrite: Callable[[Trace], Trace], layers: slice = slice(None)) -> "History":
        """The same tokens of a trace that has been rewritten, and that keeps those `layers`."""
        return History(rewrite(self._trace), self._runs, None if self._loads is None else self._loads[layers])

    def runs(self) -> list["History"]:
        """Each run on its own."""
        return [History(self._trace, [rows]) for rows in self._runs]

    @cached_property
    def requests(self) -> list[np.ndarray]:
        """The expert ids of each run, `[tokens, layers, k]`."""
        return [self._trace.ids[rows] for rows in self._runs]

    @cached_property
    def token_ids(self) -> list[np.ndarray] | None:
        """Each run's tokens in the model's vocabulary, if the trace has them."""
        known = self._trace.token_ids
        return None if known is None else [known[rows] for rows in self._runs]

    @cached_property
    def fitted(self) -> dict[Hashable, Any]:
        """Where a policy may keep what it has fitted to these tokens, for other GPUs and runs."""
        return {}

    def sample(self, tokens: int) -> np.ndarray:
        """The expert ids of at most that many tokens, evenly spaced: `[tokens, layers, k]`."""
        return self._trace.ids[self._rows[:: max(1, -(-len(self._rows) // tokens))]]

    def draw(self, tokens: int, rng: np.random.Generator) -> np.ndarray:
        """As `sample`, but a load table's tokens are drawn. It does not say which experts go together, so none do."""
        if not self.is_table:
            return self.sample(tokens)
        top_k, odds = self._trace.top_k, self.rates / (1 - self.rates + 1e-9)
        # Pareto sampling: taking the k smallest gives each expert very nearly its own rate.
        draws = (rng.logistic(size=(min(tokens, _MOST_DRAWN), len(layer))) - np.log(layer) for layer in odds)
        return np.stack([each.argpartition(top_k - 1, axis=1)[:, :top_k].astype(np.int16) for each in draws], axis=1)

    @cached_property
    def replay(self) -> tuple[Trace, np.ndarray, np.ndarray]:
        """What warms a cache: a trace, a sample of its earlier rows, and the last rows. A table's tokens are drawn."""
        trace, rows = self._trace, self._rows
        if self._loads is not None and not len(rows):
            rng, rows = np.random.default_rng(0), np.arange(WARM_CHUNK + WARM_STEPS)
            ids = [
                (rng.exponential(size=(len(rows), trace.experts)) / (loads + 1e-9)).argsort()[:, : trace.top_k].copy()
                for loads in self._loads
            ]
            trace = Trace.from_requests([np.stack(ids, axis=1)], trace.experts)
        earlier = rows[:-WARM_STEPS]
        return trace, earlier[:: max(1, -(-len(earlier) // WARM_CHUNK))], rows[-WARM_STEPS:]

    @cached_property
    def loads(self) -> np.ndarray:
        """`[layers, experts]`: the tokens that each expert received."""
        if self._loads is not None:
            return self._loads
        ids, experts = self._trace.ids, self._trace.experts
        chunks = np.split(self._rows, range(CHUNK_TOKENS, self.tokens, CHUNK_TOKENS))
        return np.asarray(sum(statistics.loads(ids[rows], experts) for rows in chunks))

    @cached_property
    def rates(self) -> np.ndarray:
        """`[layers, experts]`: the chance that a token uses each expert; uniform where nothing is known."""
        smoothed = self.loads + 0.5
        return np.minimum(self._trace.top_k * smoothed / smoothed.sum(axis=1, keepdims=True), 1.0)

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *self._runs])
