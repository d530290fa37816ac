"""A prefetch policy names experts. The engine copies them, one at a time, while no demand load waits."""

from collections.abc import Iterable

import numpy as np

from moesim.compiled import Hook, Ints, Ints2, Struct, compiled
from moesim.errors import InputError
from moesim.policies.base import Usage
from moesim.policies.view import Fired, GpuPolicy, World
from moesim.system.spec import Count


class Prefetch(GpuPolicy):
    """Write `predict`. It pays `costs.forecast` in each layer, unless you set `predicts = False`.

    With `chunks` above one, a copy is cut into that many parts. Between two of them it makes way for demand loads, and
    it is cancelled if its router shows it to be wrong, as in ProMoE (Song et al., 2024). Each part pays the link's
    latency.
    """

    kind = "prefetch"
    predicts = True
    fetches = True  # False only for `none`, which is never asked

    chunks: Count = 1

    def predict(self, fired: Fired) -> list[int]:
        """The keys to have resident, most urgent first. They replace whatever is still queued.

        Name resident ones too: no prefetch evicts an expert of this list.
        """
        return fired.answer[: self._kernel.predict(fired)].tolist() if self._kernel else []

    def predict_hook(self, fired: Fired) -> Hook:
        """How the engine calls `predict`."""
        if not self.fetches:
            return Hook()
        if hasattr(type(self), "guess") and not self._overrides(Prefetch, "predict"):
            raise InputError(f"prefetch `{self.name}` has a `guess`, but is not a subclass of `Lookahead`.")
        if self._overrides(Prefetch, "predict") or self._kernel is None:
            return Hook(lambda: self._give(fired, self.predict(fired)))
        return Hook(self._kernel.predict, Fired)

    def _give(self, fired: Fired, answer: list[int]) -> int:
        """Scores or a mask would otherwise be cast, and pass for experts 0 and 1."""
        values = list(answer) if isinstance(answer, Iterable) else [None]
        if values and not (type(values[0]) is int or isinstance(values[0], np.integer)):
            raise InputError(f"prefetch `{self.name}` must return a list of whole numbers, not {answer!s:.60}.")
        return fired.give(values)


class Lookahead(Prefetch):
    """A prefetcher for one layer at a time. Write `guess`; each guess stays queued until its layer runs."""

    distance: Count = 1  # layers from the one that has fired to the one that is guessed

    def usage(self) -> Usage:
        return Usage(8 * self.world.experts, 8 * self.world.experts)

    def guess(self, fired: Fired) -> list[int]:
        """Expert ids (not keys) for layer `fired.layer + distance`, likeliest first.

        Past the last layer, it wraps round to the first layers of the next token.
        """
        if self._kernel is None:
            raise InputError(f"prefetch `{self.name}` needs a method `guess(self, fired)`.")
        return fired.answer[: self._kernel.guess(fired)].tolist()

    def predict(self, fired: Fired) -> list[int]:
        count = self._guesses(fired).predict(fired)
        return fired.answer[:count].tolist()

    def predict_hook(self, fired: Fired) -> Hook:
        if self.fetches and not self._overrides(Lookahead, "predict"):
            return Hook(self._guesses(fired).predict, Fired)
        return super().predict_hook(fired)

    def _guesses(self, fired: Fired) -> "Guesses":
        if "_queued" not in vars(self):
            in_python = self._kernel is None or self._overrides(Lookahead, "guess")
            guess = Hook(lambda: self._checked_guess(fired)) if in_python else Hook(self._kernel.guess, Fired)
            self._queued = Guesses(guess, self.distance, self.world)
        return self._queued

    def _checked_guess(self, fired: Fired) -> int:
        count, experts = self._give(fired, self.guess(fired)), self.world.experts
        if (highest := max(fired.answer[:count].tolist(), default=0)) >= experts:
            raise InputError(
                f"prefetch `{self.name}` guessed expert {highest}, and a layer has 0 to {experts - 1}. "
                "`guess` returns expert ids, not keys."
            )
        return count


class Guesses(Struct):
    """Turns a Lookahead's guesses into a prefetcher's list of keys, the nearest layer's first."""

    _guess: Hook
    _distance: int
    _layers: int
    _keys: Ints2  # a ring of the guesses whose layers have yet to run
    _counts: Ints
    _next: int

    def __init__(self, guess: Hook, distance: int, world: World) -> None:
        self._guess, self._distance, self._layers = guess, distance, world.layers
        self._counts = np.zeros(min(distance, world.layers))
        self._keys = np.zeros((len(self._counts), world.experts))

    @compiled
    def predict(self, fired: Fired) -> int:
        (kept, experts), guessed, count = self._keys.shape, self._guess.call(fired), 0
        first, keys = (fired.layer + self._distance) % self._layers * experts, self._keys[self._next]
        for expert in fired.answer[:guessed]:
            if 0 <= expert < experts and count < experts:
                keys[count], count = first + expert, count + 1
        self._counts[self._next], self._next, count = count, (self._next + 1) % kept, 0
        for index in range(self._next - kept, self._next):  # a negative index wraps
            for key in self._keys[index, : self._counts[index]]:
                fired.answer[count], count = key, count + 1
        return count
