"""The tokens of one forward pass, and what the trace says of them, for the engine and compiled policies.

A policy in Python needs none of this: `Fired`, in `view.py`, gives it what it may see.
"""

from typing import Annotated, Any, Literal

import numpy as np

from moesim.compiled import Bytes, Hook, Ids, Ints, Singles, Singles3, Struct, compiled
from moesim.errors import InputError
from moesim.trace.signal import BLOCK_TOKENS, STEP, Signal
from moesim.trace.trace import Trace

PROFILE = -1  # the request that the tokens which warm a cache belong to
_BLOCKS_KEPT = 256  # inflated, for each signal
Reading = Literal["chances", "ranks", "numbers"]  # what a reader needs of a signal that is not all from 0 to 1


class Step(Struct):
    """It holds the ids of every layer, so a kernel must not read past the router that has fired.

    The scheduler fills the same Step again for each pass. Decode tokens come first, then chunks of prompts.
    """

    number: int  # changes with each pass
    tokens: int
    decoding: int  # how many of the tokens are decode tokens
    members: int  # the requests that have tokens in it
    decoders: int  # how many of the members decode. Each has one token, or more under speculation
    rows: Ints  # [tokens] in the trace
    requests: Ints  # [tokens]
    firsts: Ints  # [members + 1] each request's first token
    done: Ints  # [members] each one's tokens before this step
    yields: Ints  # [members] each one's tokens that the step keeps; the rest are rejected drafts
    ids: Ids  # [tokens, layers, k] once they are fetched; a lossy policy changes them as each router fires
    vocabulary: Ints  # [the trace's tokens] in the model's vocabulary, or empty
    _member: Ints  # [requests + 1]; the last takes PROFILE
    _narrow: Annotated[np.ndarray, np.int8, 2]  # the trace's ids are in one of these two, which saves a copy
    _wide: Annotated[np.ndarray, np.int16, 2]

    def __init__(self, trace: Trace, requests: int, most_tokens: int) -> None:
        self.rows, self.requests, self.firsts, self.done, self.yields = np.zeros((5, most_tokens + 1), np.int64)
        self.ids = np.empty((most_tokens, *trace.ids.shape[1:]), np.int16)
        self._member = np.zeros(requests + 1, np.int64)
        self.all_requests = requests
        self._readers: dict[tuple[str, Reading], SignalReader] = {}
        self.play(trace)

    def play(self, trace: Trace) -> None:
        """From now on, `rows` are this trace's. A signal that it lacks says nothing."""
        self.trace, ids = trace, trace.ids.reshape(trace.tokens, -1)
        self._narrow, self._wide = (ids, ids[:0]) if ids.dtype == np.int8 else (ids[:0], ids)
        self.vocabulary = np.zeros(0) if trace.token_ids is None else trace.token_ids
        for wish, reader in self._readers.items():
            reader.play(self._signal(*wish))

    def _signal(self, name: str, reading: Reading) -> Signal:
        trace = self.trace
        signal = trace.signals.get(name) or Signal.encode([trace.tokens], trace.layers, trace.experts, STEP)
        if reading == "numbers" or signal.holds_chances:
            return signal
        if reading == "chances":
            raise InputError(
                f"A policy reads the signal '{name}' as probabilities, and it has values outside 0 to 1. "
                "Attach probabilities; or give it another name, and read it with `signal(name)` in your own policy."
            )
        return signal.ranks

    @compiled
    def clear(self) -> None:
        self.number += 1
        self.tokens = self.decoding = self.members = self.decoders = 0

    @compiled
    def add(self, request: int, tokens: int) -> np.ndarray:
        """Give a request some tokens. Return their `rows`, for the caller to fill."""
        first, self.tokens = self.tokens, self.tokens + tokens
        self.requests[first : self.tokens] = request
        self._member[request] = self.members
        self.members += 1
        self.firsts[self.members] = self.tokens
        return self.rows[first : self.tokens]

    @compiled
    def copy_of(self, other: Any) -> None:
        """Take the tokens of another stage's Step."""
        self.clear()
        self.decoding, self.decoders = other.decoding, other.decoders
        for member in range(other.members):
            first = other.firsts[member]
            self.done[member], self.yields[member] = other.done[member], other.yields[member]
            rows = self.add(other.requests[first], other.firsts[member + 1] - first)
            for index in range(len(rows)):
                rows[index] = other.rows[first + index]

    @compiled
    def member(self, request: int) -> int:
        """A request's place among this step's, or -1."""
        member = self._member[request]
        return member if member < self.members and self.requests[self.firsts[member]] == request else -1

    @compiled
    def fetch(self, first: int, last: int) -> None:
        """Bring some tokens' ids from the trace."""
        for token in range(first, last):
            if len(self._narrow):
                _copy(self._narrow[self.rows[token]], self.ids[token])
            else:
                _copy(self._wide[self.rows[token]], self.ids[token])

    def reader(self, name: str, reading: Reading = "chances") -> "SignalReader":
        """The one reader that all policies share."""
        if (name, reading) not in self._readers:
            signal, known = self._signal(name, reading), self.trace.signals.get(name)
            alike = reading != "chances" and (known is None or known.holds_chances)
            self._readers[name, reading] = self.reader(name) if alike else SignalReader(self, signal)
        return self._readers[name, reading]


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    flat = target.flat
    for index in range(len(source)):
        flat[index] = source[index]


class SignalReader(Struct):
    """One of the trace's signals, for the tokens of a Step. It is zero where the signal says nothing."""

    step: Step
    _number: int  # of the step that `_values` holds
    _values: Singles3  # [tokens, layers, experts]
    _chance: Singles
    _levels: Singles
    _starts: Ints
    _covered: Bytes  # [blocks]
    _place: Ints  # [blocks] in `_codes`, or -1
    _codes: Annotated[np.ndarray, np.uint8, 2]  # the tokens of some blocks
    _numbers: Annotated[np.ndarray, np.float32, 2]  # in their place, if the signal is not rounded
    _lacking: int  # the block to inflate, or -1 to make room for the step
    _provide: Hook

    def __init__(self, step: Step, signal: Signal) -> None:
        self.step, self._chance, self._provide = step, np.zeros(signal.experts), Hook(self._inflate)
        self.play(signal)

    def play(self, signal: Signal) -> None:
        self._signal, self._number, self._kept = signal, -1, list[int]()
        self._levels, self._starts, self._covered = signal.levels, signal.starts, np.diff(signal.offsets) > 0
        self._place = np.full(len(self._covered), -1)
        rows, width = min(len(self._covered), _BLOCKS_KEPT) * BLOCK_TOKENS, signal.layers * signal.experts
        self._codes = np.empty((rows if signal.step else 0, width), np.uint8)
        self._numbers = np.empty((0 if signal.step else rows, width), np.float32)

    @compiled
    def row(self, token: int, layer: int) -> np.ndarray:
        """`[experts]`."""
        if self._number != self.step.number:
            self.read()
        return self._values[token, layer]

    @compiled
    def chance(self, layer: int) -> np.ndarray:
        """`[experts]`: the chance that any of the step's tokens uses each expert. The next call overwrites it."""
        if self.step.tokens == 1:
            return self.row(0, layer)
        none, one = self._chance, np.float32(1)
        none[:] = one
        for token in range(self.step.tokens):
            row = self.row(token, layer)
            for expert in range(len(none)):
                none[expert] *= one - row[expert]
        for expert in range(len(none)):
            none[expert] = one - none[expert]
        return none

    @compiled
    def read(self) -> None:
        if len(self._values) < self.step.tokens:
            self._lacking = -1
            self._provide.run()
        self._number, levels = self.step.number, self._levels
        for token in range(self.step.tokens):
            row, values = self.step.rows[token], self._values[token].flat
            block = self._lacking = self._block_of(row)
            if not self._covered[block]:
                self._values[token][:] = 0
                continue
            if self._place[block] < 0:
                self._provide.run()
            place = self._place[block] + row - self._starts[block]
            if len(self._numbers):
                numbers = self._numbers[place]
                for index in range(len(numbers)):
                    values[index] = numbers[index]
                continue
            codes = self._codes[place]
            for index in range(len(codes)):
                values[index] = levels[codes[index]]

    @compiled
    def _block_of(self, row: int) -> int:
        low, high = 0, len(self._covered)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._starts[middle] <= row else (low, middle)
        return low

    def values(self) -> np.ndarray:
        """`[tokens, layers, experts]`, which the next step overwrites."""
        if self._number != self.step.number:
            self.read()
        return self._values[: self.step.tokens]

    def _inflate(self) -> None:
        signal, block, kept = self._signal, self._lacking, self._kept
        if block < 0:
            self._values = np.empty((self.step.tokens, signal.layers, signal.experts), np.float32)
            return
        place = len(kept) * BLOCK_TOKENS
        if len(kept) == _BLOCKS_KEPT:
            oldest = kept.pop(0)
            place, self._place[oldest] = self._place[oldest], -1
        codes, store = signal.inflate(block), self._codes if signal.step else self._numbers
        store[place : place + len(codes)], self._place[block] = codes.reshape(len(codes), -1), place
        kept.append(block)
