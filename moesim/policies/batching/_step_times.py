"""What the steps that have ended say a step takes, and so whether prompts should wait for each other."""

from collections import deque
from typing import SupportsFloat

import numpy as np

from moesim.policies.batching.base import Ready
from moesim.policies.view import ABSENT, World
from moesim.trace.statistics import loads

MARGIN = 0.1  # the share of the time that must be at stake before any request is made to wait
_FADE = 0.8  # of what has been measured, at each new measurement


class StepTimes:
    """Times are seconds."""

    def __init__(self, worlds: list[World]) -> None:
        world, self._worlds = worlds[0], worlds
        self.fixed = world.layers * (world.shared_seconds + world.launch_seconds)  # of a step, whatever its tokens
        self.run = float(np.mean(world.expert_seconds)) / len(worlds)  # of each expert that it uses
        self._copy = float(np.mean(world.copy_seconds))
        self._means: dict[str, float] = {}
        self._absent: np.ndarray | None = None  # [layers, experts] as the last step began
        self._prompts: set[int] = set()
        self._last_prompt = 0  # the step at which one came
        self._prompt_steps: deque[tuple[int, float]] = deque(maxlen=32)  # their tokens, and the seconds that they added

    @property
    def known(self) -> bool:
        """Whether a decode step has been measured."""
        return "seconds" in self._means

    @property
    def miss(self) -> float:
        """The time of one miss. It is measured, so it allows for prefetching, the CPU and other GPUs' links."""
        return min(self._means["stall"] / self._means["misses"], self._copy) if self._means["misses"] else self._copy

    def learn(self, ready: Ready, step: int) -> None:
        if self._absent is not None and len(ready.owners):
            self._measure(ready, self._absent)
        held = np.max([world.held for world in self._worlds], axis=0)
        self._absent = held.reshape(self._worlds[0].layers, -1) == ABSENT
        if arrived := len(ready.prompts.keys() - self._prompts):
            if self._last_prompt:
                self._note("gap", (step - self._last_prompt) / arrived)
            self._last_prompt = step
        self._prompts = set(ready.prompts)

    def skip(self) -> None:
        """In place of `learn`. The coming step is not measured."""
        self._absent = None

    def prompts_should_wait(self, ready: Ready, patience: int) -> bool:
        """Whether to hold the waiting prompts until one more comes.

        It is the rule of the economic lot size. Prompts that run together share the cost of loading the experts, and
        each that waits leaves a place in the decode batch idle.
        """
        means, count = self._means, len(ready.prompts)
        if not (count and ready.decoding and "gap" in means and self._prompt_steps):
            return False
        under_way = not ready.prompts.keys().isdisjoint(ready.owners[ready.decoded :].tolist())
        fits = sum(ready.prompts.values()) * (count + 1) / count + len(ready.decoding) <= ready.room
        if under_way or not fits or means["gap"] > patience:
            return False
        shared = self._shared_prompt_seconds()
        idle_place = (means["seconds"] - self.miss * means["lone misses"]) / len(ready.decoding)
        matters = shared > MARGIN * (shared + means["gap"] * means["seconds"])
        return matters and idle_place * means["gap"] * count * (count + 1) / 2 < shared

    def _measure(self, ready: Ready, absent: np.ndarray) -> None:
        """What a decode step takes, how much of that one token less would save, and what prompts add."""
        tokens = loads(ready.ids, absent.shape[1])
        missed = tokens[absent]
        if ready.decoded < len(ready.owners):
            if self.known:
                self._prompt_steps.append((len(ready.owners) - ready.decoded, ready.seconds - self._means["seconds"]))
            self._note("prompt misses", np.count_nonzero(missed))
            return
        self._note("seconds", ready.seconds)
        self._note("stall", max(ready.seconds - self.fixed - self.run * np.count_nonzero(tokens), 0.0))
        self._note("misses", np.count_nonzero(missed))
        self._note("lone misses", np.count_nonzero(missed == 1))

    def _note(self, name: str, value: SupportsFloat) -> None:
        self._means[name] = _FADE * self._means.get(name, float(value)) + (1 - _FADE) * float(value)

    def _shared_prompt_seconds(self) -> float:
        """What prompts add to a step however few their tokens, and so can share. It is at most their copies' time."""
        tokens, seconds = np.array(self._prompt_steps).T
        fixed = seconds.mean()
        if len(tokens) > 2 and tokens.std() > 0.2 * tokens.mean():
            fixed = min(fixed, fixed - tokens.mean() * np.cov(tokens, seconds, bias=True)[0, 1] / tokens.var())
        return min(fixed, (self._means["prompt misses"] - self._means["misses"]) * self._copy / len(self._worlds))
