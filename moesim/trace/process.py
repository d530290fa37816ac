"""The random process behind synthetic routing: each token takes the top k of noisy scores, as a router does.

An expert's score is its bias, which sets the skew, plus noise of unit variance. The noise is a sum of terms that
last for a token, a word, a phrase, a passage and the request, which gives temporal reuse. Part of each
term is the layer's own, and part is content: a point on a circle that every layer sees. That gives cross-layer
affinity, and experts that are often chosen together.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

from moesim.compiled import allocating
from moesim.errors import InputError
from moesim.files import write_text
from moesim.trace.statistics import loads, positions
from moesim.trace.trace import MAX_EXPERTS, check_shape, id_dtype

PERSISTENCE = (0.16, 0.5, 0.94, 1.0)  # the chance that each lasting term carries over to the next token
_NOISE = 2**16  # a term is a slice of one table of this many normal numbers, which is far quicker than drawing it
_RAREST = 1e-5
_CORRECTIONS = 3
_ARRAYS = ("rates", "lasting", "content")


@dataclass(frozen=True, eq=False)
class Statistics:
    """What synthetic routing takes from real routing."""

    source: str  # in words, for the provenance
    rates: np.ndarray  # [layers, experts] the share of tokens that choose each expert
    lasting: np.ndarray  # [layers, terms] each lasting term's share of the variance
    content: np.ndarray  # [layers] the content's share of each term
    spread: float = 0  # nine in ten of such statistics' errors in hit rate on unseen routing were within it; 0: unknown

    @property
    def top_k(self) -> int:
        return max(1, round(self.rates.sum(axis=1).mean()))

    def resized(self, layers: int, experts: int, top_k: int, rng: np.random.Generator) -> Self:
        """For another shape. A layer takes after the one at the same relative depth."""
        like = np.rint(np.linspace(0, len(self.rates) - 1, layers)).astype(int)
        rates = self.rates[like]
        if rates.shape[1] != experts:
            # One expert of 32 that is always chosen would become eight of 256 that leave the rest idle.
            low, middle, high = np.quantile(probits(rates), (0.25, 0.5, 0.75), axis=1, keepdims=True)
            reach = np.maximum(2 * (high - low), 1)
            biases = probits(rates).clip(middle - reach, middle + reach)
            rates = ndtr(np.quantile(biases, (np.arange(experts) + 0.5) / experts, axis=1, method="hazen").T)
        if rates.shape != self.rates.shape:  # it is another model, whose popular experts are others
            rates = rng.permuted(rates, axis=1)
        return replace(
            self, rates=rates_of(probits(rates), top_k), lasting=self.lasting[like], content=self.content[like]
        )

    def scaled(self, locality: float) -> Self:
        """With the variance of the biases, and of the terms that outlast a word, multiplied by e to this power."""
        gain = np.exp(locality)
        total = 1 + (gain - 1) * self.lasting[:, 1:].sum(axis=1, keepdims=True)
        lasting = self.lasting * np.append(1, np.full(len(PERSISTENCE) - 1, gain)) / total
        return replace(self, rates=rates_of(centred(self.rates) * np.sqrt(gain / total), self.top_k), lasting=lasting)

    def save(self, path: Path) -> None:
        numbers = {name: np.round(getattr(self, name), 5).tolist() for name in (*_ARRAYS, "spread")}
        write_text(path, json.dumps({"source": self.source} | numbers, separators=(",", ":")) + "\n")

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        damaged = InputError("these fitted statistics are damaged. Fit them again with `--save-statistics`.")
        try:
            rates, lasting, content = (np.array(document[name], float) for name in _ARRAYS)
            spread = np.array(float(document.get("spread", 0)))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise damaged from error
        layers = rates.shape[:1]
        if (rates.ndim, lasting.shape, content.shape) != (2, (*layers, len(PERSISTENCE)), layers):
            raise damaged
        if not all(
            ((each >= 0) & (each <= 1)).all() for each in (rates, lasting, lasting.sum(axis=1), content, spread)
        ):
            raise damaged
        check_shape(1, len(rates), 1, rates.shape[1])
        return cls(str(document.get("source", "")), rates, lasting, content, float(spread))


@dataclass
class Process:
    """Draws routing with the given statistics, which must have the model's shape."""

    statistics: Statistics
    top_k: int
    rng: np.random.Generator
    groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        layers, experts = self.statistics.rates.shape
        self._noise = self.rng.standard_normal(_NOISE + experts, np.float32)
        self._directions = _circle(np.array([self._even(experts) for _ in range(layers)]), axis=1)
        self._correction = np.zeros((layers, experts))
        for _ in range(_CORRECTIONS):
            self._correct_skew()

    def draw(self, lengths: np.ndarray) -> np.ndarray:
        """`[tokens, layers, k]` for requests of these lengths."""
        statistics, opens = self.statistics, positions(lengths) == 0
        layers, experts = statistics.rates.shape
        biases = (probits(statistics.rates) + self._correction).clip(-20, 20).astype(np.float32)
        scales = np.sqrt(np.column_stack([statistics.lasting, (1 - statistics.lasting.sum(axis=1)).clip(min=0)]))
        # All layers renew a term together, so some tokens are like the last throughout, as real ones are.
        renewed = np.column_stack([opens | (self._even(len(opens)) >= chance) for chance in (*PERSISTENCE, 0)])
        content = self._content(renewed)
        ids = np.empty((layers, len(opens), self.top_k), id_dtype(experts))
        for layer, share in enumerate(statistics.content):
            own, seen = (np.float32(np.sqrt(part) * scales[layer]) for part in (1 - share, share))
            terms = (biases[layer], own, self._noise, np.tensordot(seen, content, 1), self._directions[layer])
            _choose(ids[layer], renewed, *terms, self.groups, self.top_groups, self.rng)
        return np.ascontiguousarray(ids.transpose(1, 0, 2))

    def _correct_skew(self) -> None:
        """Move the biases towards those that give the wanted rates, since the k-th score is not a fixed threshold.

        Experts that a trial chooses too seldom to judge share one correction with others of like popularity.
        """
        wanted = self.statistics.rates
        tokens = int(np.clip(2**22 // wanted.size, 256, 16_384))
        got = loads(self.draw(np.ones(tokens, int)), wanted.shape[1]) / tokens
        biases = probits(wanted).ravel()
        bins = np.unique(np.rint(4 * biases), return_inverse=True)[1]
        count = np.bincount(bins)
        centre, target, actual = (np.bincount(bins, each.ravel()) / count for each in (biases, wanted, got))
        common = np.interp(biases, centre, _gap(target, actual, count * tokens)).reshape(wanted.shape)
        trust = wanted * tokens / (wanted * tokens + 300)
        self._correction += trust * _gap(wanted, got, tokens) + (1 - trust) * common

    def _content(self, renewed: np.ndarray) -> np.ndarray:
        """`[terms, tokens, 2]`: points on a circle, which turn by a random angle whenever their term is renewed."""
        turns = np.zeros(renewed.T.shape)
        for term, renewals in zip(turns, renewed.T, strict=True):
            term[renewals] = self._even(int(renewals.sum()))
        return _circle(np.cumsum(turns, axis=1), axis=2) * np.float32(np.sqrt(2))

    def _even(self, count: int) -> np.ndarray:
        """Uniform numbers that are evenly spread, in random order, so that even a short trace is typical."""
        return (self.rng.permutation(count) + self.rng.random()) / count


def _circle(turns: np.ndarray, axis: int) -> np.ndarray:
    return np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], axis).astype(np.float32)


def probits(rates: np.ndarray) -> np.ndarray:
    return ndtri(rates.clip(_RAREST, 1 - _RAREST))


def centred(rates: np.ndarray) -> np.ndarray:
    """`[layers, experts]`: the biases, less each layer's median."""
    biases = probits(rates)
    return biases - np.median(biases, axis=1, keepdims=True)


def rates_of(biases: np.ndarray, top_k: int) -> np.ndarray:
    """`[layers, experts]`: how often each score passes the threshold that k pass on average."""
    low, high = np.full((len(biases), 1), -12.0), np.full((len(biases), 1), 12.0)
    for _ in range(24):
        middle = (low + high) / 2
        over = ndtr(biases + middle).sum(axis=1, keepdims=True) > top_k
        low, high = np.where(over, low, middle), np.where(over, middle, high)
    return ndtr(biases + low)


def _gap(wanted: np.ndarray, got: np.ndarray, trials: np.ndarray | int) -> np.ndarray:
    prior = 2 / trials  # steadies rates near 0 and 1
    return ndtri((wanted + prior) / (1 + 2 * prior)) - ndtri((got + prior) / (1 + 2 * prior))


@allocating
def _choose(
    chosen: np.ndarray,  # [tokens, k], to fill
    renewed: np.ndarray,  # [tokens, terms]
    biases: np.ndarray,  # [experts]
    scales: np.ndarray,  # [terms] of the layer's own part
    noise: np.ndarray,
    content: np.ndarray,  # [tokens, 2]
    directions: np.ndarray,  # [2, experts]
    groups: int,
    top_groups: int,
    rng: np.random.Generator,
) -> None:
    # Slices and signed offsets would keep these loops from compiling to vector instructions.
    experts, out = len(biases), np.int32(-(2**31))
    scores, starts = np.empty(experts, np.float32), np.zeros(len(scales), np.uint32)
    keys, entered = np.empty(experts, np.int32), np.full(groups, -1, np.int32)  # the last token to enter each group
    group_of = (np.arange(experts) * groups // experts).astype(np.uint32)
    for token in range(len(chosen)):
        x, y = content[token, 0], content[token, 1]
        for expert in range(experts):
            scores[expert] = biases[expert] + x * directions[0, expert] + y * directions[1, expert]
        for term in range(len(scales)):
            if renewed[token, term]:
                starts[term] = rng.random() * _NOISE
            scale, start = scales[term], starts[term]
            for expert in range(experts):
                scores[expert] += scale * noise[start + np.uint64(expert)]
        for expert in range(experts):  # a score with its expert in the low bits, so that one maximum finds both
            keys[expert] = np.int32(scores[expert] * np.float32(2**25)) & -MAX_EXPERTS | expert
        open_groups = top_groups
        for slot in range(chosen.shape[1]):
            best = out
            for other in range(experts):
                best = max(best, keys[other])
            chosen[token, slot] = expert = int(best) & (MAX_EXPERTS - 1)
            keys[expert] = out
            if top_groups < groups and entered[group_of[expert]] != token:  # groups rank by their best expert
                entered[group_of[expert]] = token
                open_groups -= 1
                if open_groups == 0:
                    for other in range(experts):
                        keys[other] = keys[other] if entered[group_of[other]] == token else out
